"""From differences to intervals, p-values and verdicts that hold for all of them at once."""

from functools import lru_cache

import numpy as np
from scipy.special import ndtr, ndtri, stdtr

from probing_jax.stats.influence import Estimate

ALPHA = 0.05
MARGIN = 0.01
ROUNDING = 1e-12
# A handful of groups can agree exactly by luck, which gives an interval of no width.
FEWEST_FOR_EQUIVALENCE = 20
_DRAWS = 4000
_MOST_DRAWN = 128  # More places are heads, which correlate too little to repay an eigendecomposition.


def judge(
    d: Estimate, margin: float = MARGIN, *, lower_is_better: bool = False, unit: float = 1, tests: int = 1
) -> dict[str, np.ndarray]:
    """Columns of a table, corrected for the layers of `d` and for `tests` such estimates in all."""
    rounding = ROUNDING * unit
    size = np.where(np.abs(d.value) < rounding, 0, np.abs(d.value))
    uncorrected = 2 * stdtr(d.freedom, -size / np.maximum(d.error, rounding))
    # Groups that all show the same difference have no spread, but may still agree in sign by luck.
    uncorrected[(d.error < rounding) & (size > 0)] = 0.5 ** (d.influence.shape[1] - 1)
    pvalue, alpha = _correct(d, uncorrected, d.error > rounding)
    low, high = d.interval(alpha / tests)
    gain = -d.value if lower_is_better else d.value
    significant = ((low > 0) | (high < 0)) & (uncorrected < ALPHA / tests)
    verdict = np.select(
        [
            significant & (gain > margin),
            significant & (gain < -margin),
            (low >= -margin) & (high <= margin) & (d.influence.shape[1] >= FEWEST_FOR_EQUIVALENCE),
        ],
        ["better", "worse", "equivalent"],
        "inconclusive",
    )
    pvalues = {"pvalue": np.minimum(tests * pvalue, 1), "pvalue_uncorrected": uncorrected}
    return {"difference": d.value, "low": low, "high": high, **pvalues, "verdict": verdict}


def sits_on_margin(difference: float, low: float, high: float, margin: float) -> bool:
    """Whether a real difference is within a standard error of the margin, or a tenth of it changes the verdict."""
    far = max(abs(low), abs(high))
    real = low * high > 0 and abs(abs(difference) - margin) < max((high - low) / 4, margin / 10)
    return bool(real or (abs(difference) < margin and abs(far - margin) < margin / 10))


def _correct(d: Estimate, pvalues: np.ndarray, live: np.ndarray) -> tuple[np.ndarray, float]:
    """Family-wise p-values, and the level for simultaneous intervals, from the largest statistic over the layers.

    Reweighting the groups at random moves the layers together, as a normal vector with their influences' correlation.
    Far in the tail, where the draws run out, Bonferroni's bound takes over.
    """
    count = max(int(live.sum()), 1)
    if not 1 < count <= _MOST_DRAWN:
        return count * pvalues, ALPHA / count
    scaled = np.hstack([d.influence, d.repeats, np.diag(d.choice)])[live] / d.error[live, None]
    variances, axes = np.linalg.eigh(scaled @ scaled.T)
    root = (axes * np.sqrt(np.maximum(variances, 0))) @ axes.T
    largest = np.sort(np.abs(root @ _normal_draws(count).T).max(axis=0))
    exceeded = (_DRAWS + 1 - np.searchsorted(largest, -ndtri(pvalues / 2))) / (_DRAWS + 1)
    alpha = 2 * ndtr(-largest[_DRAWS - int(ALPHA * _DRAWS)])
    return np.clip(exceeded, pvalues, count * pvalues), float(np.clip(alpha, ALPHA / count, ALPHA))


@lru_cache(4)
def _normal_draws(count: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((_DRAWS, count))
