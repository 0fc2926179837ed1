"""The preprocessing that all probes of vectors share, worked out from a fit's training rows alone.

A probe trains on `shrink_i * (x_i - mean) * inverse`. It scores new rows without `shrink`, so the preprocessing folds
into its first layer, and a linear probe stays an affine map of raw activations.

Under "robust" scaling:

- A row's size is its largest cell, in robust units of each feature. An outlier is a row many times the usual size.
  It is shrunk towards the mean, and not dropped, since a rare class may consist of such rows.
- Features are then standardised. Without outliers or sparse features, that is scikit-learn's `StandardScaler`.
- Where most features are rarely active, as a sparse autoencoder's are, those share one scale. Their own standard
  deviations would make the rarest the loudest.
- With under 32 rows, some deviations are near zero by luck, so each is at least a share of the typical one.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from probing_jax.backend.linalg import top
from probing_jax.solvers.features import Features, Scaling
from probing_jax.solvers.fits import Task
from probing_jax.solvers.losses import known
from probing_jax.solvers.ops import column_sums

SCALINGS = ("robust", "standardise", "centre", "none")

_SAMPLE = 31  # Rows that give each feature a rough median and spread.
# An outlier's size is this many times that which this share of the rows exceeds. The second pair finds outliers that
# are common, as attention sinks are among words, and asks more of them: a first layer's rarer tokens lie far out too.
_FAR = ((8.0, 0.02), (32.0, 0.1))
# An outlier is shrunk to this share of the last of those sizes. Any larger, and a cluster of them bends a line.
_SHRUNK = 0.5
_ENOUGH = 32  # Rows.
_MASKS_AT_ONCE = 8  # They share each pass over a layer that is not whole.


class Preprocessing(NamedTuple):
    """Attributes:
    scale: standardises the features.
    shrink: one for an ordinary row, and less for an outlier. Rows outside the training set have one too.
    variance: the unit of a search for a penalty. It is one for rescaled features, and else a typical feature's
        variance, as a power of ten.
    """

    scale: Scaling
    shrink: Float[Array, "*masks examples"]
    variance: Float[Array, "*masks"]

    def rows(self, x: Features) -> Features:
        """The layer as a probe trains on it, for one mask."""
        return x.mapped(lambda x, shrink: self.scale(x) * shrink[:, None], self.shrink)

    def targets(self, task: Task, y: Float[Array, "labels examples"], mask: Float[Array, " examples"]) -> Array:
        """Regression targets are shrunk with their rows, so that a linear law still holds. Classes are unchanged."""
        if task.kind != "regression":
            return y
        weights = known(y) * (mask * self.shrink)[None]
        mean = (weights * jnp.nan_to_num(y)).sum(1, keepdims=True) / jnp.maximum(weights.sum(1, keepdims=True), 1e-30)
        return y + (1 - self.shrink)[None] * (mean - y)


def preprocess(x: Features, mask: Float[Array, "*masks examples"], scaling: str) -> Preprocessing:
    """Fits the preprocessing to the rows under each mask, in three passes over the layer.

    Args:
        x: the layer, [examples, width].
        mask: one on the training rows, and zero elsewhere.
        scaling: one of `SCALINGS`. Under "centre" and "none", every feature that varies keeps its units.

    Returns:
        A `Preprocessing` for each mask.
    """
    together = None if x.whole else _MASKS_AT_ONCE
    flat = lax.map(lambda one: _for_mask(x, one, scaling), mask.reshape(-1, x.shape[0]), batch_size=together)
    return jax.tree.map(lambda a: a.reshape((*mask.shape[:-1], *a.shape[1:])), flat)


def _for_mask(x: Features, mask: Float[Array, " examples"], scaling: str) -> Preprocessing:
    rough = _rough_statistics(x.take(_sampled_rows(mask)))
    shrink = _shrinkage(x, mask, rough) if scaling == "robust" else jnp.ones_like(mask)
    offset, deviation = _moments(x, mask, shrink, rough)
    inverse = Scaling.of(offset, deviation).inverse
    variance = jnp.float32(1)
    if scaling == "robust":
        typical = jnp.nan_to_num(jnp.exp(jnp.mean(jnp.log(deviation), where=inverse > 0)))
        doubt = jnp.clip((_ENOUGH - mask.sum()) / (0.75 * _ENOUGH), 0, 1)
        inverse = jnp.minimum(inverse, 1 / jnp.maximum(rough.least_scale, doubt * typical))
    elif scaling != "standardise":
        inverse = jnp.sign(inverse)
        decades = jnp.mean(2 * jnp.log10(deviation), where=inverse > 0)
        variance = 10 ** jnp.nan_to_num(jnp.round(decades))
    return Preprocessing(Scaling(rough.median + offset, inverse), shrink, variance)


class _Rough(NamedTuple):
    """What a sample of rows says of each feature."""

    median: Array
    inverse_spread: Array  # Zero for a feature that has no say in what an outlier is.
    least_scale: Array  # Zero, except for the rare features of a sparse layer.
    unit: Array  # In which it can be squared.


def _sampled_rows(mask: Array) -> Array:
    """Steps of the golden ratio cover the rows evenly, and fall in with no period, such as a text's length."""
    ranks = jnp.cumsum(mask > 0, dtype=jnp.int32)
    places = (np.arange(1, _SAMPLE + 1) * (5**0.5 - 1) / 2 % 1).astype(np.float32)
    wanted = (places * ranks[-1].astype(jnp.float32)).astype(jnp.int32)
    return (ranks[None] <= wanted[:, None]).sum(1, dtype=jnp.int32) % len(mask)


def _rough_statistics(sample: Float[Array, "sample width"]) -> _Rough:
    median = _order_statistic(sample, _SAMPLE // 2)
    distance = jnp.abs(sample - median[None])
    active = distance > 0

    # Rows that equal the median throughout are copies, as in a first layer, and say nothing about sparsity.
    activity = active.sum(0, dtype=jnp.float32) / jnp.maximum(active.any(1).sum(dtype=jnp.float32), 1)
    rare = activity < 0.25
    sparse_layer = (rare & (activity > 0)).sum() > (~rare).sum()
    active_size = 2 * jnp.exp(jnp.mean(jnp.log(distance), where=active & rare[None]))
    least_scale = jnp.where(sparse_layer & rare, active_size, 0)

    spread = jnp.maximum(_order_statistic(distance, 3 * _SAMPLE // 4), least_scale)
    inverse_spread = jnp.where(spread > 1e-25, 1 / spread, 0)
    return _Rough(median, inverse_spread, least_scale, _unit_for(jnp.where(spread > 0, spread, distance.max(0))))


def _unit_for(size: Float[Array, " width"]) -> Float[Array, " width"]:
    """Extreme features are squared in units of a power of two near their size, so that none overflows or vanishes."""
    unit = lax.bitcast_convert_type(lax.bitcast_convert_type(size, jnp.int32) & 0x7F800000, jnp.float32)
    return jnp.where((unit > 1e12) | ((unit > 0) & (unit < 1e-12)), unit, 1)


def _order_statistic(rows: Float[Array, "few width"], rank: int) -> Float[Array, " width"]:
    """`sort(rows, axis=0)[rank]`, by counting, which is quicker for a few rows on every platform."""
    below = (rows[:, None] <= rows[None]).sum(0, dtype=jnp.int32)
    return jnp.where(below > rank, rows, jnp.inf).min(0)


def _shrinkage(x: Features, mask: Float[Array, " examples"], rough: _Rough) -> Float[Array, " examples"]:
    size = x.rowwise(lambda x: (jnp.abs(x - rough.median[None]) * rough.inverse_spread[None]).max(1))
    factors, shares = np.array(_FAR, np.float32).T
    own = jnp.where(mask > 0, size, 0)
    largest = top(own, int(shares.max() * len(mask)) + 1)
    quantiles = own[largest[(shares * mask.sum()).astype(jnp.int32)]]
    limit = (factors * quantiles).min()
    return jnp.where((size > limit) & (limit > 0), _SHRUNK * quantiles[-1] / size, 1)


def _moments(x: Features, mask: Array, shrink: Array, rough: _Rough) -> tuple[Array, Array]:
    """The mean less the median, and the standard deviation, of the shrunk rows: each [width].

    Rows are shrunk towards their mean weighted by `shrink`, which is then their plain mean too. Sums about the median
    lose no digits to an offset.
    """
    weights = mask * shrink

    def weighted(x: Array, weights: Array, offset: Array) -> Array:
        return (x - rough.median[None] - offset[None]) * weights[:, None] * (1 / rough.unit)[None]

    sums = x.total(lambda x, weights: column_sums(weighted(x, weights, jnp.zeros(1, jnp.float32))), weights)
    offset = rough.unit * (sums / jnp.maximum(weights.sum(), 1e-30))
    squares = x.total(lambda x, weights: column_sums(jnp.square(weighted(x, weights, offset))), weights)
    return offset, rough.unit * jnp.sqrt(squares / jnp.maximum(mask.sum(), 1))
