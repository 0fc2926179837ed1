"""Standardising tokens. A few are attention sinks, with a hundred times the norm of the rest."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from probing_jax.solvers.features import Dense, Scaling
from probing_jax.solvers.preprocessing import preprocess
from probing_jax.solvers.ragged import Ragged
from probing_jax.solvers.streams import Key, bits, derive

FAR = 3.0  # The largest root mean square of a standardised token.
SAMPLE = 1024


class TokenScale(NamedTuple):
    mean: Float[Array, " width"]
    inverse: Float[Array, " width"]

    def __call__(self, x: Float[Array, "tokens width"]) -> Float[Array, "tokens width"]:
        z = Scaling(*self)(x)
        power = jnp.square(z) @ jnp.full(z.shape[1], 1 / z.shape[1], z.dtype)  # Quicker on a CPU than a mean.
        return z * (FAR / jnp.maximum(FAR, jnp.sqrt(power)))[:, None]


def token_scale(x: Ragged, rows: Int[Array, " rows"], key: Key) -> TokenScale:
    """From a sample of the tokens of a padded list of rows, without first tokens and far ones."""

    def below(limit: Array, draw: int) -> Array:
        return (bits(derive(key, draw), (SAMPLE,)) >> 1).astype(jnp.int32) % jnp.maximum(limit, 1)

    starts, lengths = x.spans(rows[below((rows < x.shape[0]).sum(dtype=jnp.int32), 0)])
    sample = x.values.take(starts + lengths - 1 - below(lengths - 1, 1))
    near = jnp.ones(SAMPLE, jnp.float32)
    for _ in range(2):
        distance = jnp.abs(sample - (near @ sample / near.sum())[None]).mean(1) + 1e-30
        near = (distance <= 4 * jnp.exp(jnp.log(distance).mean())).astype(jnp.float32)
    mean, inverse = preprocess(Dense(sample), near, "standardise").scale
    # A feature that is constant on the sample may yet mark the one token that matters.
    usual = jnp.nan_to_num(jnp.exp(jnp.log(inverse).mean(where=inverse > 0)), nan=1)
    return TokenScale(mean, jnp.where(inverse == 0, usual, inverse))
