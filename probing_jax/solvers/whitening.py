"""Partial whitening, which helps a network learn. It is linear, and so folds into the first layer afterwards."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from probing_jax.solvers.components import principal_components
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
    variances, directions, _, rest = principal_components(x, count, width if width <= NARROW else _LEADING)
    whitening = jnp.minimum(count / (16 * width), 1.5) ** 3.4 if width <= NARROW else 0
    power = _LOUD / (variances + _LOUD) + whitening / (variances + 1e-5)
    total = jnp.maximum((power * variances).sum() + rest, 1)
    return Whitening(directions.T, jnp.sqrt(power * width / total), jnp.sqrt(width / total) * (width > NARROW))
