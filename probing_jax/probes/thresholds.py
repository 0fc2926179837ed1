"""The score above which a probe raises an alarm, at a chosen rate of false alarms.

A new negative exceeds the k-th highest of n independent ones at a rate that is Beta(k, n + 1 - k), whatever their
distribution. Negatives that come in groups, such as the replies to one prompt, count as fewer independent ones.
"""

import math
import numbers
import warnings

import numpy as np
import scipy
from jaxtyping import Float, Int

from probing_jax.errors import InputError

_ENOUGH = 10  # Negatives at or above a threshold. With fewer, its true rate may be off by more than a half.


def threshold_at(
    negatives: Float[np.ndarray, " negatives"],
    fpr: float,
    what: str,
    confidence: float | None = None,
    groups: Int[np.ndarray, " negatives"] | None = None,
) -> float:
    """The lowest score at which the true rate is at most `fpr`: on average, or else with this `confidence`."""
    if not isinstance(fpr, numbers.Real) or not 0 < fpr < 1:
        raise InputError(f"fpr is a share of the negatives between 0 and 1, such as 0.01 for 1%, not {fpr!r}.")
    if confidence is not None and (not isinstance(confidence, numbers.Real) or not 0 < confidence < 1):
        raise InputError(f"confidence lies between 0 and 1, such as 0.95, and not at {confidence!r}.")
    known = np.isfinite(negatives)
    scores = negatives[known]
    groups = np.arange(len(scores)) if groups is None else groups[known]
    if confidence is None:
        rank, independent = _rank_on_average(scores, groups, fpr, what)
    else:
        rank, independent = _rank_with_confidence(groups, fpr, confidence, what)
    above = int((rank - 1) * len(scores) / independent + 1e-9)
    return float(np.sort(scores)[-1 - above])


def effective_count(values: Float[np.ndarray, " examples"], groups: np.ndarray, unseen: float = 0.0) -> float:
    """How many independent examples would give the mean of these values its variance (their design effect).

    `unseen` allows for a further group whose members all deviate alike, by the root of this.
    """
    fewest, deviations = _fewest_independent(groups), values - values.mean()
    sums = np.bincount(np.unique(groups, return_inverse=True)[1], deviations)
    if len(sums) < 2 or not deviations.any():
        return fewest
    size = len(values) / fewest
    between = np.square(sums).sum() * len(sums) / (len(sums) - 1) + unseen * size**2
    effect = between / (np.square(deviations).sum() + unseen * size)
    return max(len(values) / max(float(effect), 1), fewest)


def _fewest_independent(groups: np.ndarray) -> float:
    """If each group's members were copies of one example (Kish's effective sample size)."""
    return len(groups) ** 2 / max(int(np.square(np.unique(groups, return_counts=True)[1]).sum()), 1)


def _rank_on_average(scores: np.ndarray, groups: np.ndarray, fpr: float, what: str) -> tuple[int, float]:
    advised = math.ceil(_ENOUGH / fpr)
    if fpr * (len(scores) + 1) + 1e-9 < 1:
        raise InputError(
            f"There are too few negatives for a false-positive rate of {fpr:g}: {len(scores):,} {what}, where it takes "
            f"{math.ceil(1 / fpr) - 1:,}, and {advised:,} to be steady. Raise fpr, or add negatives."
        )
    independent = effective_count(scipy.stats.rankdata(scores), groups)
    rank = int(np.clip(fpr * (independent + 1) + 1e-9, 1, independent))
    if rank < _ENOUGH:
        low, high = scipy.special.betaincinv(rank, independent + 1 - rank, [0.025, 0.975])
        warnings.warn(
            f"There are too few negatives for a steady threshold at a false-positive rate of {fpr:g}: with "
            f"{_counted(groups, independent, what)}, its true rate may be anything from {low:.2g} to {high:.2g}. Use "
            f"{advised:,} or more.",
            stacklevel=4,
        )
    return rank, independent


def _rank_with_confidence(groups: np.ndarray, fpr: float, confidence: float, what: str) -> tuple[int, float]:
    """A bound cannot rest on an estimate of how alike a group's members are, so it assumes the worst."""
    independent = _fewest_independent(groups)
    ranks = np.arange(1, int(independent) + 1)
    if not (rank := int((scipy.special.betainc(ranks, independent + 1 - ranks, fpr) >= confidence).sum())):
        needed = math.ceil(math.log1p(-confidence) / math.log1p(-fpr))
        raise InputError(
            f"There are too few negatives to keep the false-positive rate below {fpr:g} with a confidence of "
            f"{confidence:g}: {_counted(groups, independent, what)}, where it takes {needed:,} independent ones. Add "
            "negatives from new groups, raise fpr, or lower the confidence."
        )
    return rank, independent


def _counted(groups: np.ndarray, independent: float, what: str) -> str:
    grouped = f" in {len(np.unique(groups)):,} groups, which count as {int(independent):,}"
    return f"{len(groups):,} {what}" + grouped * (independent < len(groups))
