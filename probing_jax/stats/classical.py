"""The Wilcoxon signed-rank test and the paired t-test, which take their pairs as independent.

They give the results of `scipy.stats`, which takes longer to import than a run's other statistics take to compute.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy.special import ndtr, stdtr

from probing_jax.errors import InputError

TESTS = ("wilcoxon", "t")
ALTERNATIVES = ("two-sided", "greater", "less")


@dataclass(frozen=True)
class PairedTest:
    """`effect_size` is Cohen's d, the mean `difference` over the differences' SD; `n` counts the complete pairs."""

    statistic: float
    pvalue: float
    effect_size: float
    n: int
    difference: float


def paired(a: ArrayLike, b: ArrayLike, test: str = "wilcoxon", alternative: str = "two-sided") -> PairedTest:
    """Tests a - b against zero; "greater" asks whether `a` is larger. Pairs with a NaN are left out.

    Scores of layers, folds or seeds over the same examples are not independent, and this test then rejects far too
    often. `Result.compare` does not.
    """
    if test not in TESTS:
        raise InputError(f"Unknown test {test!r}. Choose from {', '.join(TESTS)}.")
    if alternative not in ALTERNATIVES:
        raise InputError(f"Unknown alternative {alternative!r}. Choose from {', '.join(ALTERNATIVES)}.")
    try:
        first, second = np.asarray(a, np.float64), np.asarray(b, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"a and b must be arrays of numbers: {error}.") from None
    if first.shape != second.shape:
        raise InputError(f"a has shape {first.shape} and b has {second.shape}. Give one value of each per pair.")
    if np.isinf(first).any() or np.isinf(second).any():
        raise InputError("a or b holds an infinite value. Replace it with NaN to leave its pair out.")
    differences = (first - second).ravel()
    differences = differences[~np.isnan(differences)]
    n = len(differences)
    if n < 2:
        raise InputError(f"A paired test needs at least two complete pairs, and a and b have {n}.")
    if not differences.any():
        return PairedTest(statistic=0.0, pvalue=1.0, effect_size=0.0, n=n, difference=0.0)
    with np.errstate(divide="ignore"):
        effect_size = float(differences.mean() / differences.std(ddof=1))
    if test == "wilcoxon":
        statistic, greater, less = _signed_ranks(differences, alternative)
    else:
        statistic = effect_size * np.sqrt(n)
        greater, less = stdtr(n - 1, -statistic), stdtr(n - 1, statistic)
    pvalue = {"greater": greater, "less": less, "two-sided": min(2 * greater, 2 * less, 1)}[alternative]
    return PairedTest(float(statistic), float(pvalue), effect_size, n, float(differences.mean()))


def _signed_ranks(differences: Float[np.ndarray, " pairs"], alternative: str) -> tuple[float, float, float]:
    """The statistic, and the chances of positive ranks that sum to at least and to at most those seen."""
    moved = differences[differences != 0]
    _, tie, counts = np.unique(np.abs(moved), return_inverse=True, return_counts=True)
    ranks = (2 * np.cumsum(counts) - counts + 1)[tie]  # Doubled, so that the mean rank of ties is whole.
    seen, total = ranks[moved > 0].sum(), ranks.sum()
    statistic = (min(seen, total - seen) if alternative == "two-sided" else seen) / 2
    if len(differences) > (50 if len(counts) == len(differences) else 13):
        z = (2 * seen - total) / np.linalg.norm(ranks)
        return statistic, ndtr(-z), ndtr(z)
    chances = np.ones(1)
    for rank in ranks:
        chances = (np.pad(chances, (0, rank)) + np.pad(chances, (rank, 0))) / 2
    return statistic, chances[seen:].sum(), chances[: seen + 1].sum()
