"""Which layer or head each held-out example is scored at. No example has a say in its own.

A probe with an inner split chooses on that. For the others, the held-out scores of the other folds will not do: those
probes were trained on this fold, and so share its luck. On 30 layers of noise, their choice scores an AUROC of 0.57.
They therefore only rule out layers that are clearly worse. Among the rest, each fifth of a fold takes the layer that is
best on the other four fifths, which neither trained the probe nor are scored with this choice.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import stdtrit

from probing_jax.data.task_names import SEVERAL_OUTPUTS
from probing_jax.scores import metrics
from probing_jax.scores.records import Evaluation, remembered
from probing_jax.stats.estimates import default_metric, estimate, scores_of_fits, spread
from probing_jax.stats.influence import Estimate
from probing_jax.stats.verdicts import ALPHA, ROUNDING

_PARTS = 5


@dataclass(frozen=True)
class Choice:
    """Positions on the layers axis. `best` is the one to use from now on, and `by_fold` each fold's commonest."""

    best: int
    by_fold: Int[np.ndarray, "seeds folds"]
    by_example: Int[np.ndarray, "seeds examples"]
    chosen_on: str


@remembered
def choose(e: Evaluation, probe: str) -> Choice:
    if len(e.layers) == 1:
        return _for_each_fold(e, 0, np.zeros(1, int), "only layer")
    if np.isfinite(inner := _inner_loss(e, probe)).any():
        losses = _total(inner)
        # Seeds with splits of their own must not choose together: one's training rows are another's test rows.
        losses = losses.sum(axis=0, keepdims=True) if e.split_folds is None else losses
        return _for_each_fold(e, int(losses.sum(axis=(0, 2)).argmin()), losses.argmin(axis=1), "inner split")
    if e.source is not None and probe in e.source.probes:
        best = choose(e.source, probe).best
        return _for_each_fold(e, best, np.array([best]), "training dataset")
    return _on_other_rows(e, probe)


def not_clearly_below(
    values: Float[np.ndarray, " layers"], score: Estimate, top: int, slack: float = 1
) -> Bool[np.ndarray, " layers"]:
    """Whether each value is not significantly below that at `top`, by the errors of `score`.

    The test is one-sided, and corrected for every rival that could have come out on top. `slack` widens it.
    """
    errors = (score - score.at(top)).error
    reach = slack * stdtrit(max(score.df, 1), 1 - ALPHA / max(len(values) - 1, 1)) * errors
    return ~(values + reach < values[top] - ROUNDING) & ~np.isnan(values)


def _for_each_fold(e: Evaluation, best: int, picks: Int[np.ndarray, "*seeds #folds"], chosen_on: str) -> Choice:
    by_fold = np.broadcast_to(picks, (len(e.seeds), len(e.fold_ids)))
    by_example = np.take_along_axis(by_fold, np.searchsorted(e.fold_ids, e.seed_folds), axis=1)
    return Choice(best, by_fold, by_example, chosen_on)


def _on_other_rows(e: Evaluation, probe: str) -> Choice:
    scores = scores_of_fits(e, probe)
    by_fold = np.zeros((len(e.seeds), len(e.fold_ids)), int)
    by_example = np.zeros((len(e.seeds), len(e.rows)), int)
    for seeds in e.seeds_by_split:
        for fold, fold_id in enumerate(e.fold_ids):
            rows = np.flatnonzero(e.seed_folds[seeds][0] == fold_id)
            candidates = _candidates(e, probe, np.delete(scores[seeds], fold, axis=2))
            logits = e.probes[probe].logits[seeds][:, candidates[:, None], rows]
            picks = candidates[_cross_fitted(e, probe, rows, logits)]
            by_example[seeds, rows] = picks
            by_fold[seeds, fold] = np.bincount(picks).argmax()
    return Choice(int(_total(-scores).sum(axis=(0, 2)).argmin()), by_fold, by_example, "other held-out rows")


def _candidates(e: Evaluation, probe: str, others: Float[np.ndarray, "seeds layers folds labels"]) -> np.ndarray:
    """The positions that the other folds do not rule out, from the middle outwards, which is how ties are broken."""
    kept = np.arange(len(e.layers))
    if np.isfinite(others).any():
        known = np.isfinite(others)
        counts = known.sum(axis=(0, 2, 3))
        means = np.where(known, others, 0).sum(axis=(0, 2, 3)) / np.where(counts, counts, np.nan)
        score = estimate(e, probe, default_metric(e, probe))
        kept = kept[not_clearly_below(means, score, int(np.nanargmax(means)))]
    return kept[np.argsort(np.abs(np.arange(len(kept)) - len(kept) // 2), kind="stable")]


def _cross_fitted(
    e: Evaluation, probe: str, rows: np.ndarray, logits: Float[np.ndarray, "seeds candidates rows outputs"]
) -> Int[np.ndarray, " rows"]:
    """For each row of a fold, the candidate that is best on the parts of the fold that do not hold its group."""
    picks = np.zeros(len(rows), int)
    if logits.shape[1] == 1:
        return picks
    metric = default_metric(e, probe)
    parts = np.unique(e.groups[rows], return_inverse=True)[1] % _PARTS
    for part in np.unique(parts):
        by_label = []
        for label, y in enumerate(e.labels[rows].T.astype(np.float64)):
            others = (parts != part) & ~np.isnan(y)
            scores = (logits if e.task in SEVERAL_OUTPUTS else logits[..., label]).compress(others, axis=2)
            by_label.append(metrics.measure(e.task, y[others], scores, [metric], e.probes[probe].calibrated)[metric])
        losses = _total(-np.stack(by_label, axis=-1)).sum(axis=0)
        picks[parts == part] = losses.round(9).argmin()
    return picks


def _total(loss: Float[np.ndarray, "seeds layers *folds labels"]) -> Float[np.ndarray, "seeds layers *folds"]:
    """Over labels. A fit that failed counts as worse than any, so that failing on a hard label is no advantage."""
    known = np.isfinite(loss)
    worst = np.where(known, loss, -np.inf).max(axis=1, keepdims=True)
    return np.where(known.any(axis=1, keepdims=True), np.where(known, loss, worst + 1), 0).sum(axis=-1)


def _inner_loss(e: Evaluation, probe: str) -> Float[np.ndarray, "seeds layers folds labels"]:
    """Without units, so that every target has the same say. Probes that take steps already give it so."""
    loss = e.per_fit(probe, "inner_loss").astype(np.float64)
    if e.task != "regression" or e.probes[probe].steps.any():
        return loss
    # Of a hold-out's training rows no labels are kept, so the scored ones stand in.
    training = [e.labels[e.folds != fold] for fold in e.fold_ids] if len(e.fold_ids) > 1 else [e.labels]
    variance = np.stack([spread(labels, 2) for labels in training])
    return loss / np.where(variance > 0, variance, np.inf)
