"""Long tables from a run's records."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from probing_jax.data.task_names import SEVERAL_OUTPUTS
from probing_jax.scores import metrics
from probing_jax.scores.records import PER_FIT, VARIANTS, Evaluation, Run, remembered
from probing_jax.solvers.endings import Ending

FIT = ["experiment", "model", "layer", "probe", "train", "eval", "label", "fold", "seed"]
OPTIONAL = [*VARIANTS, "head"]  # Columns that a table has only where they apply.
ENDED = np.array([ending.name.lower() if ending else "" for ending in sorted(Ending)], object)
_UNFITTED = {
    Ending.DIVERGED: "no scores: the fit diverged",
    Ending.ONE_CLASS: "no scores: the label is too rare to train on",
}


class Fold(NamedTuple):
    """A fold's labelled examples, with the scores of the `seeds` that share it as `metrics` takes them."""

    seeds: slice
    position: int
    rows: np.ndarray
    y: np.ndarray
    scores: np.ndarray


def held_out(e: Evaluation, probe: str, label: int) -> Iterator[Fold]:
    logits = e.probes[probe].logits
    scores = logits if e.task in SEVERAL_OUTPUTS else np.ascontiguousarray(logits[..., label])
    y = e.labels[:, label].astype(np.float64)
    for seeds in e.seeds_by_split:
        for position, fold in enumerate(e.fold_ids):
            rows = np.flatnonzero((e.seed_folds[seeds][0] == fold) & ~np.isnan(y))
            yield Fold(seeds, position, rows, y[rows], scores[seeds].take(rows, axis=2))


def origin_columns(e: Evaluation) -> dict[str, str]:
    """The columns that say which evaluation a row is about."""
    return {"experiment": e.experiment, "model": e.model, **e.variant, "train": e.train, "eval": e.eval}


def by_evaluation(evaluations: Iterable[Evaluation], table: Callable[[Evaluation], pd.DataFrame]) -> pd.DataFrame:
    """Each evaluation's table, after the columns that say whose it is."""
    parts = [beside(origin_columns(e), table(e)) for e in evaluations]
    return stacked([part for part in parts if len(part)] or parts[:1])


def class_names(e: Evaluation) -> np.ndarray:
    """By index; the indices themselves where the classes have no names."""
    count = next(iter(e.probes.values())).logits.shape[-1] if e.task == "multiclass" else 2
    return np.array(e.classes, object) if e.classes else np.arange(count)


def stacked(parts: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """One table, in which the `OPTIONAL` columns are empty for the parts that lack them."""
    parts = list(parts)
    table = pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()
    table = table.fillna({name: "" for name in VARIANTS if name in table})
    return table.astype({"head": "Int64"}) if "head" in table and table["head"].hasnans else table


def beside(ours: Mapping[str, object], columns: Mapping[str, np.ndarray] | pd.DataFrame) -> pd.DataFrame:
    """Our columns and then the source's, of which one that has a name of ours is called "source_" and that name."""
    table = {**ours, **{"source_" * (name in ours) + name: values for name, values in columns.items()}}
    return pd.DataFrame(table, columns.index if isinstance(columns, pd.DataFrame) else None)


def with_optional(names: Sequence[str], table: pd.DataFrame) -> list[str]:
    """The columns to group or join by: these, and the `OPTIONAL` ones that the table has."""
    return [*names, *(name for name in OPTIONAL if name in table)]


def results_table(evaluations: Sequence[Evaluation]) -> pd.DataFrame:
    """One row per fit, evaluation set and label. `note` says why a metric is missing."""
    parts = [_probe_table(evaluation, probe) for evaluation in evaluations for probe in evaluation.probes]
    return stacked(parts or [pd.DataFrame(columns=[*FIT, *metrics.CLASSIFICATION, "converged"])])


@remembered
def _probe_table(e: Evaluation, probe: str) -> pd.DataFrame:
    ended = e.per_fit(probe, "ended")
    shape = ended.shape
    names = metrics.metrics_of(e.task)
    values = {name: np.full(shape, np.nan) for name in (*metrics.CLASSIFICATION, *names, "prevalence")}
    n, note = np.zeros(shape, int), np.full(shape, "", object)
    for label in range(len(e.label_names)):
        for seeds, fold, _, y, scores in held_out(e, probe, label):
            cell = np.s_[seeds, :, fold, label]
            measured = metrics.measure(e.task, y, scores, names, e.probes[probe].calibrated)
            for name in names:
                values[name][cell] = measured[name]
            n[cell], note[cell] = len(y), _why_missing(e.task, y, measured, ended[cell])
            if len(y) and e.task in ("binary", "multilabel"):
                values["prevalence"][cell] = y.mean()

    def flat(array: np.ndarray) -> np.ndarray:
        return array.transpose(1, 3, 2, 0).ravel()

    seed, layer, folds, labels = (flat(np.asarray(index)) for index in np.indices(shape))
    columns = {
        "experiment": e.experiment,
        "model": e.model,
        **e.variant,
        **e.place_columns(layer),
        "probe": probe,
        "train": e.train,
        "eval": e.eval,
        "label": np.asarray(e.label_names, object)[labels],
        "fold": e.fold_ids[folds],
        "seed": np.asarray(e.seeds)[seed],
        **{name: flat(array) for name, array in values.items() if name not in metrics.RECALLS},
        "n": flat(n),
        **{item: flat(e.per_fit(probe, item)) for item in PER_FIT if item != "ended"},
        "family": e.family,
        "slot": np.array([e.slots.get(number, "") for number in e.layers], object)[layer],
        "note": flat(note),
        "ended": ENDED[flat(ended)],
        **{name: flat(array) for name, array in values.items() if name in metrics.RECALLS},
    }
    return pd.DataFrame(columns)


def _why_missing(task: str, y: np.ndarray, measured: dict[str, np.ndarray], ended: np.ndarray) -> np.ndarray | str:
    if not len(y):
        return "too rare to score: no labelled example in this fold"
    if task == "tree":
        return np.where(ended == Ending.DIVERGED, _UNFITTED[Ending.DIVERGED], "")
    unfitted = np.isnan(measured["mse" if task == "regression" else "accuracy"])
    otherwise: np.ndarray | str = ""
    if np.ptp(y) == 0:
        otherwise = "too rare to score: this fold holds one " + ("value" if task == "regression" else "class")
    elif task != "regression":
        otherwise = np.where(np.isnan(measured["pr_auc"]), "constant scores have no trapezoid area", "")
    unrecorded = "no scores: the fit diverged, or the label is too rare to train on"
    why = np.select([ended == ending for ending in _UNFITTED], list(_UNFITTED.values()), unrecorded)
    return np.where(unfitted, why, otherwise)


def features_table(e: Evaluation) -> pd.DataFrame:
    """What sparse probes read, the most agreed first. With several seeds, `folds` is their mean."""
    parts, names = [], class_names(e) if e.task == "multiclass" else np.asarray(e.label_names, object)
    for probe, scores in e.probes.items():
        if scores.support is None or scores.directions is None:
            continue
        place, output, feature = index = np.nonzero(scores.support)
        fits, weight = scores.support[index], scores.directions[index]
        folds = fits / len(e.seeds) if (fits % len(e.seeds)).any() else fits // len(e.seeds)
        columns = {"probe": probe, **e.place_columns(place), "label": names[output], "feature": feature}
        table = pd.DataFrame({**columns, "folds": folds, "share": folds / len(e.fold_ids), "weight": weight})
        parts.append(table.take(np.lexsort((-np.abs(weight), -fits, output, place))))
    return stacked(parts)


def records_table(records: Sequence[object]) -> pd.DataFrame:
    rows = [{k: v for k, v in vars(record).items() if k not in OPTIONAL or v not in (None, "")} for record in records]
    return stacked([pd.DataFrame(rows)])


def patching_table(run: Run) -> pd.DataFrame:
    rows = [
        (p.model, layer, position, p.tokens[position], value, p.clean, p.corrupted)
        for p in run.patching
        for (layer, position), value in np.ndenumerate(p.grid)
    ]
    return pd.DataFrame(rows, columns=["model", "layer", "position", "token", "logit_diff", "clean", "corrupted"])
