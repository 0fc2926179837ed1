"""The eraser of Belrose et al., "LEACE: Perfect linear concept erasure in closed form"."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from probing_jax.solvers.moments import moments
from probing_jax.solvers.ops import in_turn


class Eraser(NamedTuple):
    """Maps x to `x - (x - mean) @ read @ write`."""

    mean: Array  # [width]
    read: Array  # [width, concepts]
    write: Array  # [concepts, width]

    def __call__(self, x: Array) -> Array:
        return x - (x - self.mean[None]) @ self.read @ self.write


def fit_eraser(x: Array, concepts: Array, mask: Array) -> Eraser:
    """The least change to the rows under the mask that leaves them uncorrelated with `concepts` [rows, concepts].

    With S the covariance of x and C its covariance with the centred concepts, LEACE subtracts
    C (C' S^-1 C)^-1 C' S^-1 (x - mean). S^-1 C is a least-squares fit, given a trace of ridge for singular S; the
    erasure is exact whatever that ridge is.
    """
    rows = moments(x, mask)
    concepts = concepts / jnp.maximum(jnp.linalg.norm(concepts, axis=0, keepdims=True), 1e-30)
    read = rows.ridge(concepts, 1e-6 * jnp.maximum(rows.values[-1], 1)) * rows.scale.inverse[:, None]
    covariance = concepts.T @ (x - rows.scale.mean[None])
    # One-hot classes are linearly dependent, hence the pseudo-inverse.
    return Eraser(rows.scale.mean, read, in_turn(partial(jnp.linalg.pinv, rtol=1e-4))(covariance @ read) @ covariance)
