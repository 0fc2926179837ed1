"""The preprocessing that all probes of vectors share, worked out from a fit's training rows alone.

A probe trains on `shrink_i * (x_i - mean) * inverse`. It scores new rows without `shrink`, so the preprocessing folds
into its first layer, and a linear probe stays an affine map of raw activations.

Under "robust" scaling:

- A row's size is its largest cell, in robust units of each feature. An outlier is a row many times the usual size.
  It is shrunk towards the mean, and not dropped, since a rare class may consist of such rows.
- Features are then standardised. Without outliers or sparse features, that is scikit-learn's `StandardScaler`.
- Where most features are rarely active, as a sparse autoencoder's are, those share one scale. Their own standard
  deviations would make the rarest the loudest.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from probing_jax.solvers.features import Features, Scaling, unit_for
from probing_jax.solvers.fits import Task
from probing_jax.solvers.losses import known
from probing_jax.solvers.ops import select

SCALINGS = ("robust", "standardise", "centre", "none")

_SAMPLE = 31  # Rows that give each feature a rough median and spread.
# An outlier's size is this many times this quantile of the rows' sizes. The second pair finds outliers that are
# common, as attention sinks are among words, and asks more of them: a first layer's rarer tokens lie far out too.
_FAR = ((8.0, 0.98), (32.0, 0.9))
# An outlier is shrunk to this share of the last of those quantiles. Any larger, and a cluster of them bends a line.
_SHRUNK = 0.5
_MOST_CANCELLED = 8.0  # Squares about another mask's median, as a multiple of those about the mean.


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
    """Fits the preprocessing to the rows under each mask, usually in two passes over the layer.

    Args:
        x: the layer, [examples, width].
        mask: one on the training rows, and zero elsewhere.
        scaling: one of `SCALINGS`. Under "centre" and "none", every feature that varies keeps its units.

    Returns:
        A `Preprocessing` for each mask.
    """
    masks = mask.reshape(-1, x.shape[0])
    with jax.default_matmul_precision("float32"):
        sample = x.take(jax.vmap(_sampled_rows)(masks).ravel()).reshape(len(masks), _SAMPLE, -1)
        rough = lax.map(_rough_statistics, sample)
        shrink = _shrinkage(x, masks, rough) if scaling == "robust" else jnp.ones_like(masks)
        offset, deviation = _moments(x, masks, shrink, rough)
    inverse = Scaling.of(offset, deviation).inverse
    variance = jnp.ones(len(masks), jnp.float32)
    if scaling == "robust":
        inverse = jnp.minimum(inverse, 1 / rough.least_scale)
    elif scaling != "standardise":
        inverse = jnp.sign(inverse)
        decades = jnp.mean(2 * jnp.log10(deviation), axis=1, where=inverse > 0)
        variance = 10 ** jnp.nan_to_num(jnp.round(decades))
    flat = Preprocessing(Scaling(rough.median + offset, inverse), shrink, variance)
    return jax.tree.map(lambda a: a.reshape((*mask.shape[:-1], *a.shape[1:])), flat)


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
    return jnp.searchsorted(ranks, wanted, side="right").astype(jnp.int32) % len(mask)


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
    return _Rough(median, inverse_spread, least_scale, unit_for(jnp.where(spread > 0, spread, distance.max(0))))


def _order_statistic(rows: Float[Array, "few width"], rank: int) -> Float[Array, " width"]:
    """`sort(rows, axis=0)[rank]`, by counting, which is quicker for a few rows on every platform."""
    below = (rows[:, None] <= rows[None]).sum(0, dtype=jnp.int32)
    return jnp.where(below > rank, rows, jnp.inf).min(0)


def _shrinkage(x: Features, masks: Float[Array, "masks examples"], rough: _Rough) -> Float[Array, "masks examples"]:
    def sizes(x: Array) -> Array:
        return lax.map(lambda one: (jnp.abs(x - one.median[None]) * one.inverse_spread[None]).max(1), rough).T

    size = x.rowwise(sizes).T
    factors, levels = np.array(_FAR, np.float32).T
    quantiles = jax.vmap(lambda level: jax.vmap(partial(_quantile, level))(size, masks))(levels)[..., None]
    limit = (factors[:, None, None] * quantiles).min(0)
    return jnp.where((size > limit) & (limit > 0), _SHRUNK * quantiles[-1] / size, 1)


def _quantile(level: Array, size: Float[Array, " examples"], mask: Float[Array, " examples"]) -> Array:
    """Of the sizes under the mask, to within 1%, by bisection. Positive floats are ordered as their bits are."""

    def with_bit(i: Array, bits: Array) -> Array:
        trial = bits | (jnp.int32(1 << 30) >> i)
        below = (mask * (size < lax.bitcast_convert_type(trial, jnp.float32))).sum()
        return jnp.where((below < level * mask.sum()) & (trial < 0x7F800000), trial, bits)

    return lax.bitcast_convert_type(lax.fori_loop(0, 15, with_bit, jnp.int32(0)), jnp.float32)


def _moments(x: Features, masks: Array, shrink: Array, rough: _Rough) -> tuple[Array, Array]:
    """The mean less the median, and the standard deviation, of the shrunk rows: each [masks, width].

    Rows are shrunk towards their mean weighted by `shrink`, which is then their plain mean too. Sums about a median
    lose no digits, and the first mask's nearly always serves all, in one pass. Any other mask gets a pass of its own.
    """
    weights = masks * shrink
    count = len(masks)

    def one_pass(state: tuple[Array, ...]) -> tuple[Array, ...]:
        pending, together, *found = state
        leader = pending.argmax()
        members = together | (jnp.arange(count) == leader)
        median, unit = rough.median[leader], rough.unit[leader]
        heaviest = (weights * members[:, None]).max(0)  # Applied before squaring, so that no outlier overflows.

        def sums(x: Array, heaviest: Array, shares: Array, weights: Array) -> tuple[Array, Array]:
            rows = (x - median[None]) * heaviest[:, None] * (1 / unit)[None]
            return jnp.hstack([shares, shares * weights]).T @ rows, jnp.square(shares).T @ jnp.square(rows)

        shares = jnp.where(members[:, None] & (weights > 0), weights / heaviest[None], 0)
        linear, squares = x.total(sums, heaviest, shares.T, weights.T)
        offset = linear[:count] / jnp.maximum(weights.sum(1, keepdims=True), 1e-30)
        spread = squares + offset * (offset * jnp.square(weights).sum(1, keepdims=True) - 2 * linear[count:])
        variance = jnp.maximum(spread, 0) / jnp.maximum(masks.sum(1, keepdims=True), 1)
        precise = (squares / _MOST_CANCELLED <= spread) & jnp.isfinite(spread) & (rough.unit == unit[None])
        served = members & (precise.all(1) | ~together)
        new = [unit[None] * offset + (median[None] - rough.median), unit[None] * jnp.sqrt(variance)]
        return pending & ~served, jnp.array(False), *select(served, new, found)

    zero = jnp.zeros_like(rough.median)
    start: tuple[Array, ...] = (jnp.ones(count, bool), jnp.array(count > 1), zero, zero)
    end = one_pass(start) if count == 1 else lax.while_loop(lambda state: state[0].any(), one_pass, start)
    return end[2], end[3]
