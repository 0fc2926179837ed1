"""How one probe's scores do on new labelled examples, with 95% intervals over their groups.

Each interval is Clopper and Pearson's, for as many independent examples as would give the estimate its variance (Korn
and Graubard). Without groups, that of a rate is the exact binomial one.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy
from jaxtyping import Float, Int

from probing_jax.data.dataset import Dataset
from probing_jax.data.label_values import is_flag, is_yes, label_value
from probing_jax.errors import InputError
from probing_jax.probes.thresholds import effective_count
from probing_jax.support.phrases import listed

_ALPHA = 0.05
# Near 1, an AUROC's variance is often underestimated. It is taken to be at least this share of that of a rate in each
# class, as it is for normal scores.
_LEAST_VARIANCE = 0.25
_UNKNOWN = (np.nan, np.nan, np.nan)

_Groups = Int[np.ndarray, " examples"]


def label_matrix(
    labels: Any, task: str, label_names: Sequence[str], classes: Sequence[Any]
) -> Float[np.ndarray, "examples labels"]:
    """Labels in a probe's own terms: indices of its classes, or numbers; NaN where unknown. One class is enough."""
    if isinstance(labels, Dataset):
        cells = labels.targets.values
        if labels.classes:
            cells = np.array([*labels.classes, None])[np.nan_to_num(cells, nan=-1).astype(int)]
        labels = pd.DataFrame(cells, columns=list(labels.label_names))
    if isinstance(labels, pd.DataFrame) and not set(label_names).isdisjoint(map(str, labels)):
        labels = labels.rename(columns=str).reindex(columns=list(label_names))
    elif isinstance(labels, pd.DataFrame) and labels.shape[1] > 1 and not isinstance(labels.columns, pd.RangeIndex):
        raise InputError(f"The labels are {listed(map(str, labels))}, but the probe's are {listed(label_names)}.")
    cells = np.asarray(labels.detach().cpu() if hasattr(labels, "detach") else labels, object)
    cells = cells[:, None] if cells.ndim == 1 else cells
    if cells.shape[1:] != (len(label_names),):
        raise InputError(f"Give a column of labels for each of {listed(label_names)}, not shape {list(cells.shape)}.")
    return np.stack([_codes(column, task, classes) for column in cells.T], axis=1)


def measures(
    scores: Float[np.ndarray, "examples outputs"],
    labels: Float[np.ndarray, "examples labels"],
    groups: _Groups,
    task: str,
    thresholds: Float[np.ndarray, " outputs"],
) -> Iterator[dict[str, float]]:
    """For each output. A class is judged against the rest, and its alarm is that it scores highest."""
    alarms = scores > thresholds
    if task == "multiclass":
        alarms = scores.argmax(1)[:, None] == np.arange(scores.shape[1])
        labels = np.where(np.isnan(labels), np.nan, labels == np.arange(scores.shape[1]))
    for score, y, alarm, threshold in zip(scores.T, labels.T, alarms.T, thresholds, strict=True):
        known = np.isfinite(score + y)
        row: dict[str, float] = {"examples": len(score), "labelled": int(known.sum())}
        if task == "regression":
            errors = pd.Series(score[known] - y[known])
            variance = pd.Series(y[known]).var(ddof=0) or np.nan
            yield row | {"r2": 1 - (errors**2).mean() / variance, "mae": errors.abs().mean()}
            continue
        positive, negative = known & (y == 1), known & (y == 0)
        row["positives"] = int(positive.sum())
        row |= _columns("auroc", _auroc(score[known], y[known] == 1, groups[known]))
        row |= (
            {"alarm_rate": alarm.mean()}
            if task == "multiclass"
            else {"threshold": threshold, "alarm_rate": alarm.mean()}
        )
        row |= _columns("fpr", _rate(alarm[negative], groups[negative]))
        yield row | _columns("recall", _rate(alarm[positive], groups[positive]))


def _codes(cells: np.ndarray, task: str, classes: Sequence[Any]) -> Float[np.ndarray, " examples"]:
    """Labels are matched to classes by name. Yes and no, or a class's index, serve where they name no other class."""
    values = list(map(label_value, cells))
    found: set[Any] = set(values) - {None}
    own = {label_value(name): i for i, name in enumerate(classes)}
    code: dict[Any, Any]
    if task == "regression":
        code = {value: value for value in found if isinstance(value, float)}
    elif task == "multiclass":
        code = {float(i): i for i in range(len(classes))} if found.isdisjoint(own) and 0 not in own else own
    elif own and all(map(is_flag, own)) and sum(map(is_yes, own)) == 1:
        meaning = {is_yes(name): i for name, i in own.items()}
        code = {value: meaning[is_yes(value)] for value in found if is_flag(value)}
    elif found.isdisjoint(own) and all(map(is_flag, found)):
        code = {value: is_yes(value) for value in found}
    elif own and classes[0] == f"not {classes[1]}" and label_value(classes[1]) in found:
        # One class was set against all others. Where it is absent, the labels may only be written otherwise.
        code = dict.fromkeys(found, 0) | own
    else:
        code = own
    if strange := [str(cell) for cell, value in zip(cells, values, strict=True) if value in found - code.keys()][:1]:
        wanted = "numbers" if task == "regression" else listed(map(str, classes or ("0", "1")))
        raise InputError(f"The labels hold {listed(strange)}, but the probe's are {wanted}. Write them alike.")
    return np.array([code.get(value, np.nan) for value in values], float)


def _rate(alarms: np.ndarray, groups: _Groups) -> tuple[float, float, float]:
    if not len(alarms):
        return _UNKNOWN
    # A few alarms do not show whether they come in whole groups, so half such a group is assumed.
    count = effective_count(alarms.astype(float), groups, unseen=0.5)
    return _with_interval(alarms.mean(), count * _shrinkage(groups) if 0 < alarms.mean() < 1 else count)


def _auroc(scores: np.ndarray, is_positive: np.ndarray, groups: _Groups) -> tuple[float, float, float]:
    """Its variance is DeLong's, with each group's placements summed (Obuchowski)."""
    if is_positive.all() or not is_positive.any():
        return _UNKNOWN
    ranks, influence, least = scipy.stats.rankdata(scores), np.zeros(len(scores)), 0.0
    for own in (~is_positive, is_positive):
        below = (ranks[own] - scipy.stats.rankdata(scores[own])) / (~own).sum()  # The share of the other class.
        placements = below if own is is_positive else 1 - below
        influence[own] = (placements - (auroc := placements.mean())) / own.sum()
        least += _LEAST_VARIANCE / effective_count(placements, groups[own])
    sums = np.bincount(np.unique(groups, return_inverse=True)[1], influence)
    variance = np.square(sums).sum() * len(sums) / max(len(sums) - 1, 1)
    relative = variance / (auroc * (1 - auroc)) if 0 < auroc < 1 else 0
    return _with_interval(auroc, _shrinkage(groups) / max(relative, least))


def _shrinkage(groups: _Groups) -> float:
    """A variance from few groups is itself uncertain."""
    freedom = np.maximum([len(groups) - 1, len(np.unique(groups)) - 1], 1)
    of_examples, of_groups = scipy.special.stdtrit(freedom, 1 - _ALPHA / 2)
    return (of_examples / of_groups) ** 2


def _with_interval(rate: float, count: float) -> tuple[float, float, float]:
    hits = rate * count
    low = scipy.special.betaincinv(hits, count - hits + 1, _ALPHA / 2) if rate > 0 else 0.0
    high = scipy.special.betaincinv(hits + 1, count - hits, 1 - _ALPHA / 2) if rate < 1 else 1.0
    return rate, low, high


def _columns(name: str, values: tuple[float, float, float]) -> dict[str, float]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))
