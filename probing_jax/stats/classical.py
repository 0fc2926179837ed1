"""The Wilcoxon signed-rank test and the paired t-test, which take their pairs as independent."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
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
    """Tests a - b against zero.

    Scores of layers, folds or seeds over the same examples are not independent, and this test then rejects far too
    often. `Result.compare` does not.

    Args:
        a, b: [pairs], or any one shape. Pairs with a NaN are left out.
        test: "wilcoxon" for the signed-rank test, or "t".
        alternative: "two-sided", "greater" (whether `a` is larger) or "less".

    Returns:
        The `statistic`, `pvalue`, `effect_size`, mean `difference` and number of pairs `n`.

    >>> import probing_jax
    >>> probing_jax.stats.paired([0.9, 0.8, 0.7, 0.9], [0.8, 0.6, 0.4, 0.5], alternative="greater").pvalue
    0.0625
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
        statistic, greater, less = _signed_ranks(differences, alternative == "two-sided")
    else:
        statistic = effect_size * np.sqrt(n)
        greater, less = stdtr(n - 1, -statistic), stdtr(n - 1, statistic)
    pvalue = {"greater": greater, "less": less, "two-sided": min(2 * min(greater, less), 1)}[alternative]
    return PairedTest(float(statistic), float(pvalue), effect_size, n, float(differences.mean()))


def _signed_ranks(differences: np.ndarray, two_sided: bool) -> tuple[float, float, float]:
    """The statistic and both one-sided p-values of `scipy.stats.wilcoxon`, which is slow to import and with ties."""
    signed = differences[differences != 0]
    ranks = pd.Series(np.abs(signed)).rank().to_numpy()
    positive = ranks[signed > 0].sum()
    statistic = min(positive, ranks.sum() - positive) if two_sided else positive
    untied = len(set(ranks)) == len(differences)
    if len(differences) > (50 if untied else 13):
        z = (positive - ranks.sum() / 2) / np.sqrt(ranks @ ranks / 4)
        return statistic, ndtr(-z), ndtr(z)
    chances = np.ones(1)  # Of each sum of ranks under random signs, in halves, since tied ranks are averaged.
    for rank in (2 * ranks).astype(int):
        chances = (np.pad(chances, (0, rank)) + np.pad(chances, (rank, 0))) / 2
    return statistic, chances[int(2 * positive) :].sum(), chances[: int(2 * positive) + 1].sum()
