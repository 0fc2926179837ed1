"""The second moments of one set of training rows, factored once for every closed-form probe, label and penalty."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from probing_jax.solvers.features import Dense, Scaling
from probing_jax.solvers.ops import in_turn


class Moments(NamedTuple):
    """Holds a copy of the rows and the eigendecomposition of X'X or of XX', whichever is smaller."""

    x: Array  # [rows, width], standardised; zero where `mask` is
    mask: Array
    scale: Scaling
    values: Array
    vectors: Array

    def ridge(self, targets: Array, alpha: Array) -> Array:
        """(X'X + alpha I)^-1 X' targets, as [width, outputs], for centred targets [rows, outputs]."""
        x = self.x

        def inverse(right: Array) -> Array:
            return self.vectors @ (self.vectors.T @ right / (self.values + alpha)[:, None])

        # A second solve, on the residual, wins back the digits that a float32 eigendecomposition loses.
        if x.shape[1] <= len(x):
            w = inverse(x.T @ targets)
            return w + inverse(x.T @ (targets - x @ w) - alpha * w)
        dual = inverse(targets)
        return x.T @ (dual + inverse(targets - x @ (x.T @ dual) - alpha * dual))


def moments(x: Array, mask: Array) -> Moments:
    """Of the rows under the mask. The compiler drops the eigendecomposition where no probe reads it."""
    scale = Dense(x).scaling(mask)
    x = scale(x) * mask[:, None]
    values, vectors = in_turn(jnp.linalg.eigh)(x.T @ x if x.shape[1] <= len(x) else x @ x.T)
    return Moments(x, mask, scale, jnp.maximum(values, 0), vectors)
