"""A probe's score at each layer, with how it would move if whole groups of examples were resampled.

The score is the mean over seeds and folds, then over labels. Resampling groups moves it, to first order, by the sum of
their examples' influences, so the bootstrap's covariance has a closed form and costs one sort of the scores. Layers,
seeds and labels add into the same group's influence and cannot pose as more evidence. The spread between
seeds, and between their splits, is added to that. Memory: [layers, examples].
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import ndtri

from probing_jax.data.task_names import SEVERAL_OUTPUTS
from probing_jax.errors import InputError
from probing_jax.scores import metrics
from probing_jax.scores.records import Evaluation, remembered
from probing_jax.scores.tables import held_out
from probing_jax.solvers.parsing import WORD_SCORES, word_weights
from probing_jax.stats.influence import Estimate, on_shared_groups, summed

# A probe shows skill when it beats chance by three standard errors, with the variance doubled as in `_widened`.
SKILL = 3 * np.sqrt(2)
IN_UNITS = ("mse", "mae")
MANY_CLASSES = 6  # From here on most classes are easy to rule out, and AUROC is near 1 for good and poor probes alike.


class Side(NamedTuple):
    """One probe of one evaluation, which is what a comparison has two of."""

    e: Evaluation
    probe: str


@remembered
def default_metric(e: Evaluation, probe: str = "") -> str:
    """The one metric of a run's table, verdict and figures.

    With many classes it is accuracy. If one of them holds most of the examples, accuracy would only show that, and it
    is average precision. For trees it is that of the `probe`, by default of the first.
    """
    metric = ranking_metric(e, probe)
    if metric != "auroc" or e.task != "multiclass":
        return metric
    sizes = np.unique(e.labels[~np.isnan(e.labels)], return_counts=True)[1]
    if len(sizes) < MANY_CLASSES:
        return metric
    return "average_precision" if 2 * sizes.max() > sizes.sum() else "accuracy"


@remembered
def ranking_metric(e: Evaluation, probe: str = "") -> str:
    """AUROC where there is one. It ignores scale and threshold, so calibration cannot pose as non-linearity."""
    if e.task == "tree":
        return e.probes.get(probe, next(iter(e.probes.values()))).metric
    if e.task == "regression":
        return "r2"
    return "auroc" if any(varies(e.labels[e.folds == fold]).any() for fold in e.fold_ids) else "accuracy"


def varies(labels: np.ndarray) -> np.ndarray:
    """[labels]: whether each column of [examples, labels] holds two values."""
    return np.fmax.reduce(labels) > np.fmin.reduce(labels)


@remembered
def chance(e: Evaluation, metric: str | None = None) -> float:
    """The score of a probe that knows nothing, by default in the run's metric. NaN for a metric that has none."""
    metric = metric or default_metric(e)
    if metric == "accuracy":
        known = [y[~np.isnan(y)] for y in e.labels.T]
        values = [np.unique(y, return_counts=True)[1].max() / len(y) for y in known if len(y)]
    elif metric == "average_precision":
        folds = [y[~np.isnan(y)] for fold in e.fold_ids for y in e.labels[e.folds == fold].T]
        values = [_random_precision(y, e.task) for y in folds if len(set(y)) > 1]
    elif metric in ("uuas", "root_accuracy"):
        places = (own for each in e.probes.values() if each.metric == metric for own in each.logits[0])
        scored = next((own for own in places if np.isfinite(own).all()), None)
        values = [] if scored is None else [word_weights(metric, scored) @ scored[:, WORD_SCORES.index("chance")]]
    else:
        return {"auroc": 0.5, "r2": 0.0, "spearman": 0.0}.get(metric, np.nan)
    return float(np.mean(values)) if values else np.nan


def _random_precision(y: np.ndarray, task: str) -> float:
    """The expected average precision of a random order. With few positives it is well above their share."""
    n = len(y)
    positives = y.sum() if task != "multiclass" else n / len(set(y))
    harmonic = np.sum(1 / np.arange(1, n + 1))
    return float((positives - 1 + harmonic * (n - positives) / n) / (n - 1))


def check_request(e: Evaluation, probe: str, metric: str | None = None) -> None:
    if probe not in e.probes:
        raise InputError(f"There is no probe {probe!r} in this result. It has {', '.join(map(repr, e.probes))}.")
    if metric is not None and metric not in metrics.metrics_of(e.task):
        raise InputError(
            f"A {e.task} task has no metric {metric!r}. Choose from {', '.join(metrics.metrics_of(e.task))}."
        )
    if metric in ("uuas", "root_accuracy") and metric != (own := e.probes[probe].metric):
        raise InputError(f"The {probe} probe has no {metric}. Its metrics are {own} and spearman.")
    if metric == "log_loss" and not e.probes[probe].calibrated:
        raise InputError(
            f"The {probe} probe's scores are not logits, so they have no log_loss. Choose auroc or accuracy instead."
        )
    if metric and (shortage := too_few_negatives(e, metric)):
        raise InputError(f"{shortage} Add examples, use fewer folds, or choose another metric.")


def too_few_negatives(e: Evaluation, metric: str) -> str:
    """A sentence if no fold can show the false-positive rate at which this metric measures recall, or nothing."""
    if metric not in metrics.RECALLS:
        return ""
    rate, folds = metrics.RECALLS[metric], [e.labels[e.folds == fold] for fold in e.fold_ids]
    if e.task == "multiclass":
        counts = [np.unique(y[~np.isnan(y)], return_counts=True)[1] for y in folds]
        most = max(each.sum() - each.max(initial=0) for each in counts)
    else:
        most = max((y == 0).sum(axis=0).max() for y in folds)
    if metrics.false_positives(rate, most):
        return ""
    return f"Recall at {100 * rate:g}% false positives needs {1 / rate:,.0f} negatives in a fold. The most is {most:,}."


def spread(labels: Float[np.ndarray, "examples labels"], power: int) -> Float[np.ndarray, " labels"]:
    """Each target's variance (power 2) or mean absolute deviation (power 1); zero where it has no known value."""
    known = [y[~np.isnan(y)].astype(np.float64) for y in labels.T]
    return np.array([np.mean(np.abs(y - y.mean()) ** power) if len(y) else 0.0 for y in known])


def unit(e: Evaluation, metric: str) -> float:
    """For a metric in the targets' units, the error of guessing their mean. The other metrics have no units."""
    return float(spread(e.labels, 2 if metric == "mse" else 1).mean()) or 1.0 if metric in IN_UNITS else 1.0


@remembered
def estimate(e: Evaluation, probe: str, metric: str) -> Estimate:
    return _widened(_cached(e, probe, metric)[0], Side(e, probe))


def scores_of_fits(e: Evaluation, probe: str) -> Float[np.ndarray, "seeds layers folds labels"]:
    """In the run's metric."""
    return _cached(e, probe, default_metric(e, probe))[1]


@remembered
def has_scores(e: Evaluation, probe: str) -> Bool[np.ndarray, "seeds layers folds labels"]:
    """The fits that gave scores. One that diverged, or had one class to train on, gave none for any example."""
    firsts = np.stack([np.unique(folds, return_index=True)[1] for folds in e.seed_folds])
    finite = np.isfinite(np.take_along_axis(e.probes[probe].logits, firsts[:, None, :, None], axis=2))
    return np.asarray(finite.all(axis=-1, keepdims=True)) if e.task in SEVERAL_OUTPUTS else finite


def difference(e: Evaluation, a: str, b: str, metric: str) -> Estimate:
    """Probe `a` minus probe `b`."""
    return contrast(Side(e, a), Side(e, b), metric)[2]


def contrast(a: Side, b: Side, metric: str) -> tuple[np.ndarray, np.ndarray, Estimate]:
    """Both sides' scores [layers], and their difference. With the same folds, over the fits that both have scored."""
    (first, fits_a), (second, fits_b) = _cached(*a, metric), _cached(*b, metric)
    scored_a, scored_b = ~np.isnan(fits_a), ~np.isnan(fits_b)
    if scored_a.shape == scored_b.shape and (scored_a != scored_b).any() and np.array_equal(a.e.folds, b.e.folds):
        first, second = (_measure(*side, metric, scored_a & scored_b)[0] for side in (a, b))
    first, second = on_shared_groups([a.e, b.e], [first, second])
    return first.value, second.value, _widened(first - second, a, b)


def _widened(raw: Estimate, *sides: Side) -> Estimate:
    """Adds the variance that cross-validation hides, which is up to as much again.

    A probe scores example i in part by its chance likeness to each training example j, and the fold that holds out j
    counts the same likeness again. Held-out scores show each pair once. Where no side shows skill, that is all there
    is to the scores, and the variance doubles.
    """
    if all(len(side.e.fold_ids) == 1 for side in sides):
        return raw
    skilled, signal = (np.broadcast_arrays(*each) for each in zip(*(_skill(*side) for side in sides), strict=True))
    factor = np.where(np.any(skilled, axis=0), 2 - np.square(signal).mean(axis=0), 2)
    return replace(raw, influence=raw.influence * np.sqrt(factor)[:, None])


@remembered
def _skill(e: Evaluation, probe: str) -> tuple[np.ndarray, np.ndarray]:
    """[layers] each: whether the probe clearly beats chance, and the share c of its direction that is not noise.

    Each of d weights adds one squared standard error of noise to a fitted direction. A held-out separation of z
    standard errors then has z^2 (1 - c) = d c^2. Without a known width, c counts as 1.
    """
    metric = ranking_metric(e, probe)
    score = _cached(e, probe, metric)[0]
    gain = np.nan_to_num(score.value - chance(e, metric))
    if e.task == "tree":  # Its probes have far more weights than examples.
        return gain > SKILL * score.error, np.zeros_like(gain)
    # The separation, times the metric's slope in it.
    probit = ndtri(np.clip(0.5 + gain, 0.5, 1 - 1e-9))
    separation = 2 * gain if metric == "r2" else probit * np.exp(-(probit**2) / 2) / np.sqrt(2 * np.pi)
    weights = e.width * e.probes[probe].logits.shape[-1]
    ratio = weights * (np.nan_to_num(score.error) / np.maximum(separation, 1e-9)) ** 2
    return gain > SKILL * score.error, 2 / (1 + np.sqrt(1 + 4 * ratio))


@remembered
def _cached(e: Evaluation, probe: str, metric: str) -> tuple[Estimate, np.ndarray]:
    check_request(e, probe, metric)
    return _measure(e, probe, metric, np.ones(e.per_fit(probe, "converged").shape, bool))


def _measure(e: Evaluation, probe: str, metric: str, allowed: np.ndarray) -> tuple[Estimate, np.ndarray]:
    """The estimate over the `allowed` fits [seeds, layers, folds, labels], and the score of each, or NaN."""
    group = np.unique(e.groups, return_inverse=True)[1]
    groups, layers = group.max() + 1, len(e.layers)
    fits, calibrated = np.empty(allowed.shape), e.probes[probe].calibrated
    total, influence, leverages = np.zeros(layers), np.zeros((layers, len(group))), np.zeros(groups)
    seeds = len(e.seeds)
    repeats = np.zeros((layers, seeds if seeds > 1 else 0))
    for label in range(len(e.label_names)):
        values, folds = np.empty(allowed.shape[:-1]), []
        for sharing, fold, rows, y, scores in held_out(e, probe, label):
            values[sharing, :, fold], within = metrics.with_influence(e.task, y, scores, metric, calibrated)
            folds.append((np.s_[sharing, :, fold], rows, y, within))
        fits[..., label] = np.where(allowed[..., label], values, np.nan)
        used = ~np.isnan(fits[..., label])
        if not used.any():
            continue
        weights = used / np.maximum(used.sum(axis=(0, 2), keepdims=True), 1)
        values = np.where(used, values, 0)
        mean = (weights * values).sum(axis=(0, 2))
        total += mean
        if seeds > 1:
            repeats += (weights * (values - mean[:, None])).sum(axis=2).T * np.sqrt(seeds / (seeds - 1))
        own, shares = np.zeros_like(influence), np.zeros(len(group))
        for cell, rows, y, within in folds:
            if not used[cell].any():
                continue
            shares[rows] = share = _shares(e.task, metric, y)
            # Influences sum to zero within a fold. Without the fold's distance from the mean, a group that fills
            # its fold, or a label's only positive there, would seem to carry no uncertainty.
            between = (values[cell] - mean)[..., None] * share
            own[:, rows] += (weights[cell][..., None] * (within + between)).sum(axis=0)
        # A group pulls the mean towards itself and so understates its own deviation (Bell and McCaffrey's correction).
        leverage = np.bincount(group, shares / shares.sum(), groups)
        influence += own / np.sqrt(np.maximum(1 - leverage, 1e-3))[group]
        leverages += leverage**2
    count = (~np.isnan(fits)).any(axis=(0, 2)).sum(axis=-1)
    by_group, repeats = (each / np.maximum(count, 1)[:, None] for each in (summed(influence, group, groups), repeats))
    df = max(leverages.sum() ** 2 / (leverages**2).sum() - 1, 1) if np.count_nonzero(leverages) > 1 else 0
    value = np.divide(total, count, out=np.full(layers, np.nan), where=count > 0)
    choice = np.sqrt(e.probes[probe].choice_variance) * np.linalg.norm(by_group, axis=-1)
    return Estimate(value, by_group, float(df), repeats, choice), fits


def _shares(task: str, metric: str, y: np.ndarray) -> np.ndarray:
    """Each example's part in the uncertainty of its fold's score. That of a ranking lies with the rarer class."""
    if metric not in metrics.RANKING or task == "multiclass":
        return np.full(len(y), 1 / len(y))
    prevalence = y.mean()
    return np.where(y == 1, (1 - prevalence) / prevalence, prevalence / (1 - prevalence)) / len(y)
