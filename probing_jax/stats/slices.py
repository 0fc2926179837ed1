"""Scores within the values of a column: who is failed, and where one probe gains on another.

Each probe is at its best layers, and the folds are pooled, since a slice may lie in few of them.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri

from probing_jax.data.task_names import SEVERAL_OUTPUTS
from probing_jax.scores import metrics
from probing_jax.scores.records import Evaluation, ProbeScores, remembered
from probing_jax.scores.tables import class_names, held_out
from probing_jax.stats.comparison_table import Row, reference_probe
from probing_jax.stats.estimates import default_metric, difference, estimate, unit, varies
from probing_jax.stats.influence import Estimate, summed
from probing_jax.stats.selection import at_best_layers, bounded
from probing_jax.stats.verdicts import ALPHA, MARGIN, judge

_MOST_VALUES, _MOST_NUMBERS = 100, 20
_GAP = {"difference": "gap", "pvalue": "pvalue", "pvalue_uncorrected": "pvalue_uncorrected", "verdict": "verdict"}
_GAIN = {"difference": "gain", **{name: f"gain_{name}" for name in ("low", "high", "pvalue", "verdict")}}


class _Slice(NamedTuple):
    """`rest` and `whole` are what it is tested against, if anything."""

    column: str
    value: object
    part: Evaluation
    metric: str
    rest: Evaluation | None = None
    whole: Evaluation | None = None


def has_slices(e: Evaluation) -> bool:
    return bool(e.sliced) or e.task == "multiclass" or len(e.label_names) > 1


@remembered
def slices(e: Evaluation) -> pd.DataFrame:
    """By the columns that the run was asked to slice by, and then by label."""
    return slices_by(e, {name: e.columns[name] for name in e.sliced}, by_label=True)


def slices_by(e: Evaluation, columns: Mapping[str, np.ndarray], by_label: bool = False) -> pd.DataFrame:
    """A row for each probe, column and value. Gaps and gains are each corrected for their number."""
    if len(parts := e.by_metric()) > 1:
        return pd.concat([slices_by(part, columns, by_label) for part in parts.values()], ignore_index=True)
    pooled, reference = _pooled(e), reference_probe(e)
    found = [each for name, values in columns.items() for each in _by_column(pooled, name, values)]
    gaps = sum(each.rest is not None for each in found)
    found += _by_label(pooled) if by_label else ()
    rows = [
        {
            **_scores(each, probe),
            **_gap(each, probe, gaps),
            **(_gain(each, probe, reference, len(found)) if probe != reference else {}),
        }
        for probe in e.probes
        for each in found
    ]
    return pd.DataFrame(rows)


def _pooled(e: Evaluation) -> Evaluation:
    """One fold. A label is dropped from an example that a fit gave no score, unless the probe has none at all."""
    best, labels = at_best_layers(e), e.labels.astype(np.float64)
    for scores in best.probes.values():
        lost = ~np.isfinite(scores.logits).all(axis=(0, 1))
        lost = lost.any(axis=1, keepdims=True) if e.task in SEVERAL_OUTPUTS else lost
        labels[lost & ~lost.all(axis=0)] = np.nan
    return replace(best, labels=labels)


def _part(e: Evaluation, rows: np.ndarray, labels: np.ndarray | slice = slice(None)) -> Evaluation:
    rows = rows & ~np.isnan(e.labels[:, labels]).all(axis=1)
    outputs = slice(None) if e.task in SEVERAL_OUTPUTS else labels
    probes = {
        name: ProbeScores(
            logits=s.logits[:, :, rows][..., outputs], linear=s.linear, calibrated=s.calibrated, metric=s.metric
        )
        for name, s in e.probes.items()
    }
    return Evaluation(
        task=e.task,
        label_names=np.asarray(e.label_names)[labels].tolist(),
        layers=[0],
        seeds=e.seeds,
        rows=e.rows[rows],
        labels=e.labels[rows][:, labels],
        groups=e.groups[rows],
        folds=np.zeros(rows.sum(), int),
        probes=probes,
    )


def _metric(part: Evaluation, whole: Evaluation) -> str:
    """Average precision is no option, since it moves with a slice's share of each class."""
    if part.task == "tree":
        return default_metric(whole)
    ranked, plain = ("r2", "mae") if part.task == "regression" else ("auroc", "accuracy")
    many_classes = whole.task == "multiclass" and default_metric(whole) == "accuracy"
    return ranked if varies(part.labels).any() and not many_classes else plain


def _by_column(e: Evaluation, name: str, values: np.ndarray) -> Iterator[_Slice]:
    codes, names = _coded(pd.Series(values))
    for code, value in enumerate(names):
        inside = codes == code
        if not len((part := _part(e, inside)).rows):
            continue
        # The rest has the slice's classes and labels, lest a class that is hard everywhere pass for a hard slice.
        peers = np.isin(e.labels[:, 0], part.labels) if e.task in ("binary", "multiclass") else np.ones_like(inside)
        peers |= not (peers & ~inside).any()
        varied = varies(part.labels)
        labels = varied if varied.any() else ~varied
        rest, whole = (_part(e, rows, labels) for rows in (peers & ~inside, peers))
        yield _Slice(name, value, part, _metric(part, e), *((rest, whole) if len(rest.rows) else ()))


def _coded(values: pd.Series) -> tuple[np.ndarray, list[object]]:
    """Many numbers become quartiles, and the rarest of many names one slice. A missing value is a slice too."""
    if values.nunique() > {"f": _MOST_NUMBERS, "i": _MOST_VALUES}.get(values.dtype.kind, np.inf):
        values = pd.qcut(values, 4, duplicates="drop")
        values = values.cat.rename_categories(lambda bin: f"({bin.left:.15g}, {bin.right:.15g}]")
    elif values.nunique() > _MOST_VALUES:
        common = values.value_counts().index[:_MOST_VALUES]
        values = values.astype(object).where(values.isin(common) | values.isna(), "(other)")
    codes, names = pd.factorize(values.mask(values == ""), sort=values.dtype != object)
    return np.where(codes < 0, len(names), codes), [*names, "(missing)"]


def _by_label(e: Evaluation) -> Iterator[_Slice]:
    """Each of several labels, or each class of one."""
    parts = {}
    if len(e.label_names) > 1:
        everyone = np.ones(len(e.rows), bool)
        parts = {name: _part(e, everyone, np.array([i])) for i, name in enumerate(e.label_names)}
    elif e.task not in ("regression", "tree"):
        parts = {name: _part(e, e.labels[:, 0] == i) for i, name in enumerate(class_names(e))}
    return (_Slice("label", name, part, _metric(part, e)) for name, part in parts.items() if len(part.rows))


def _scores(s: _Slice, probe: str) -> Row:
    part = s.part
    names = [name for name in metrics.metrics_of(part.task) if name not in metrics.RECALLS]
    measured = [
        metrics.measure(part.task, fold.y, fold.scores, names, part.probes[probe].calibrated)
        for label in range(len(part.label_names))
        for fold in held_out(part, probe, label)
    ]
    row: Row = {"probe": probe, "column": s.column, "value": s.value}
    row |= {"n": len(part.rows), "groups": len(set(part.groups))}
    row |= {name: pd.Series([each[name].mean() for each in measured]).mean() for name in names}
    if "accuracy" in names:
        row["error_rate"] = 1 - row["accuracy"]
    if part.task in ("binary", "multilabel"):
        logits = part.probes[probe].logits[:, 0]
        called = np.where(np.isnan(logits), np.nan, logits > 0).mean(axis=0)
        row["false_positive_rate"] = pd.Series(called[part.labels == 0]).mean()
        row["false_negative_rate"] = 1 - pd.Series(called[part.labels == 1]).mean()
    score = _shown(estimate(part, probe, s.metric), s.metric)
    low, high = bounded(s.metric, *score.interval()) if part.task == "regression" else _wilson(score)
    metric = "error_rate" if s.metric == "accuracy" else s.metric
    return row | {"metric": metric, "score": score.value[0], "low": low[0], "high": high[0]}


def _shown(score: Estimate, metric: str) -> Estimate:
    """Accuracy is shown as the error rate."""
    return replace(score, value=1 - score.value) if metric == "accuracy" else score


def _wilson(rate: Estimate) -> tuple[np.ndarray, np.ndarray]:
    """For as many independent examples as give the rate its interval, or one per group where it has no spread."""
    p, z, half = rate.value, ndtri(1 - ALPHA / 2), rate.interval()[1] - rate.value
    n = np.divide(z**2 * p * (1 - p), half**2, np.full(1, rate.df + 1), where=(half > 1e-9) & (p * (1 - p) > 1e-9))
    reach = z * np.sqrt(np.maximum(p * (1 - p), 0) / n + (z / 2 / n) ** 2)
    low, high = ((p + z**2 / 2 / n + side * reach) / (1 + z**2 / n) for side in (-1, 1))
    return np.clip(low, 0, p), np.clip(high, p, 1)


def _gap(s: _Slice, probe: str, tests: int) -> Row:
    if s.rest is None or s.whole is None:
        return {"rest": np.nan, **dict.fromkeys(_GAP.values(), np.nan)}
    whole, groups, sides, shortfall = estimate(s.whole, probe, s.metric), np.unique(s.whole.groups), [], 0.0
    for part in (s.part, s.rest):
        x = estimate(part, probe, s.metric)
        # A small slice may have no errors, and so no spread, by luck. It gets at least that of the whole, to scale.
        shortfall += max(whole.error[0] ** 2 * (whole.df + 1) / (x.df + 1) - x.error[0] ** 2, 0)
        positions = np.searchsorted(groups, np.unique(part.groups))
        sides.append(_shown(replace(x, influence=summed(x.influence, positions, len(groups))), s.metric))
    gap = sides[0] - sides[1]
    gap = replace(gap, influence=np.c_[gap.influence, np.sqrt([shortfall])])
    scale = unit(s.whole, s.metric)
    row = judge(gap, MARGIN * scale, lower_is_better=s.metric in ("accuracy", "mae"), unit=scale, tests=tests)
    return {"rest": sides[1].value[0], **{name: row[column][0] for column, name in _GAP.items()}}


def _gain(s: _Slice, probe: str, reference: str, tests: int) -> Row:
    """Positive where `probe` is the better, whatever the metric."""
    order = (reference, probe) if s.metric == "mae" else (probe, reference)
    scale = unit(s.part, s.metric)
    row = judge(difference(s.part, *order, s.metric), MARGIN * scale, unit=scale, tests=tests)
    return {"versus": reference, **{name: row[column][0] for column, name in _GAIN.items()}}
