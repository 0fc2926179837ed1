"""Partial whitening, which helps a network learn. It is linear, and so folds into the first layer afterwards."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from probing_jax.backend.linalg import eigh
from probing_jax.solvers.features import Features
from probing_jax.solvers.ops import in_float32

NARROW = 128  # Up to this width every direction is rescaled, and beyond it the leading few.
_LEADING = 32
_LOUD = 15.0  # A direction with more variance than this many features is scaled down to about that.


class Whitening(NamedTuple):
    """Multiplies rows by `rest * I + directions @ diag(gains - rest) @ directions.T`."""

    directions: Float[Array, "width rank"]
    gains: Float[Array, " rank"]
    rest: Float[Array, ""]

    @in_float32
    def __call__(self, x: Float[Array, "rows width"]) -> Float[Array, "rows width"]:
        return self.rest * x + (x @ self.directions * (self.gains - self.rest)[None]) @ self.directions.T


@in_float32
def fit_whitening(x: Features, count: Array) -> Whitening:
    """Scales the top principal components down and, in a narrow layer, the weakest up.

    Full whitening loses where a concept lies in the top components, as it mostly does. So a component of variance v
    gets the squared gain `15 / (v + 15) + a / v`, where `a` grows with the rows that can tell a weak component from
    noise. The result has a mean variance of one.

    Args:
        x: [rows, width], standardised, and padded with zeros.
        count: the number of rows without that padding.
    """
    width = x.shape[1]
    if width <= NARROW:
        gram = x.total(lambda x: x.T @ x)
        squares, (variances, directions) = jnp.trace(gram), eigh(gram / count)
        whitening = jnp.minimum(count / (16 * width), 1.5) ** 3.4
    else:
        # Rows serve as the random test matrix, since they lie in the range that is sought.
        test = x.take(jnp.arange(_LEADING) * count.astype(jnp.int32) // _LEADING)
        sketch = x.total(lambda x: (test @ x.T) @ x) / count  # As rows, since a CPU is slow to transpose a left factor.
        squares = x.total(lambda x: jnp.ones(len(x), jnp.float32) @ jnp.square(x)).sum()
        lengths, rotation = eigh(sketch @ sketch.T)
        basis = sketch.T @ (rotation * jnp.where(lengths > 1e-6 * lengths[-1], lax.rsqrt(lengths), 0)[None])
        variances, rotation = eigh(x.mapped(lambda x: x @ basis).total(lambda z: z.T @ z) / count)
        directions, whitening = basis @ rotation, jnp.float32(0)
    variances = jnp.maximum(variances, 0)
    power = _LOUD / (variances + _LOUD) + whitening / (variances + 1e-5)
    total = jnp.maximum((power * variances).sum() + jnp.maximum(squares / count - variances.sum(), 0), 1)
    return Whitening(directions, jnp.sqrt(power * width / total), jnp.sqrt(width / total) * (width > NARROW))
