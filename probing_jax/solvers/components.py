"""The leading principal components of some rows."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from probing_jax.backend.linalg import eigh, orthonormal
from probing_jax.solvers.features import Dense, Features
from probing_jax.solvers.ops import column_sums


class Components(NamedTuple):
    variances: Float[Array, " rank"]  # Rising.
    directions: Float[Array, "rank width"]
    scores: Features  # [rows, rank]: the rows along them.
    rest: Float[Array, ""]  # The variance in all other directions together.


def principal_components(x: Features, count: Array, rank: int) -> Components:
    """Exactly if `rank` is the width, and otherwise by a randomised range finder (Halko, Martinsson and Tropp).

    Args:
        x: [rows, width], centred, and padded at the end with zeros.
        count: the number of rows without that padding.
        rank: how many to find, at most the width.
    """
    if rank == x.shape[1]:
        variances, directions = eigh(x.total(lambda x: x.T @ x) / count)
        return Components(jnp.maximum(variances, 0), directions.T, x.mapped(lambda x: x @ directions), jnp.float32(0))
    # Rows serve as the random test matrix, since they lie in the range that is sought.
    test = x.take((jnp.arange(rank, dtype=jnp.float32) * jnp.maximum(count // rank, 1)).astype(jnp.int32))
    basis = orthonormal(x.total(lambda x: Dense(x).accumulate(Dense(x).project(test))) / count)
    projected = x.mapped(lambda x: Dense(x).project(basis).T)
    variances, rotation = eigh(projected.total(lambda z: z.T @ z) / count)
    rest = x.total(lambda x: column_sums(jnp.square(x)).sum()) / count - variances.sum()
    scores = projected.mapped(lambda z: z @ rotation)
    return Components(jnp.maximum(variances, 0), rotation.T @ basis, scores, jnp.maximum(rest, 0))
