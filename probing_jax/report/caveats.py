"""What weakens a run's answer. Where no probe beats chance, that comes first, with its likely causes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from probing_jax.controls.registry import of_evaluation
from probing_jax.data.dataset import Dataset
from probing_jax.report.sentences import ROUTINE, worded
from probing_jax.report.words import dataset_names, sources, titles
from probing_jax.scores.records import Evaluation, Run
from probing_jax.solvers.endings import Ending
from probing_jax.stats.comparison import failed_to_fit, not_converged
from probing_jax.stats.comparison_table import probe_pairs, reference_probe
from probing_jax.stats.estimates import has_scores, ranking_metric, varies
from probing_jax.stats.places import decoding_probe, is_reversed
from probing_jax.support.findings import Finding, as_finding

FEW_EXAMPLES, FEW_GROUPS, FEW_OF_A_CLASS = 200, 30, 20
SMALLEST_GAP = 0.5  # Between the logit differences of the two prompts that are patched.


def caveats(run: Run) -> list[str]:
    """The `findings` as sentences."""
    return list(dict.fromkeys(map(worded, findings(run))))


def findings(run: Run) -> list[Finding]:
    at_chance = [e for e in run.real if not decoding_probe(e) and not is_reversed(e)]
    probes = dict.fromkeys(probe for e in run.real for probe in e.probes)
    unconverged = {probe: not_converged([e for e in run.real if probe in e.probes], probe) for probe in probes}

    def causes(e: Evaluation) -> list[Finding]:
        found = [*map(as_finding, e.notes), *_small_data(e), *_unscored(e)]
        return found + ([*_rare_classes(e), *_of_controls(run, e)] if e in at_chance else [])

    of_each = {e: [*_unfitted(e), *_of_controls(run, e), *causes(e)] for e in run.real}
    placed = {each: replace(each, where=tuple(who)) for each, who in sources(of_each, titles(run.real)).items()}
    likely = [placed[cause] for e in at_chance for cause in causes(e)]
    likely += [
        each for e in at_chance for probe in e.probes if not_converged([e], probe) for each in unconverged[probe]
    ]
    found = [_at_chance(run, at_chance, len(set(likely))), *likely] if at_chance else []
    found += _reversals(run)
    found += [Finding("skipped", {"name": failure.name, "reason": failure.reason}) for failure in run.failures]
    found += (finding for finding in map(as_finding, run.notes) if finding.kind not in ROUTINE)
    found += _of_patching(run)
    found += [each for own in unconverged.values() for each in own]
    return list(dict.fromkeys([*found, *placed.values()]))


def columns_taken(datasets: Mapping[str, object]) -> dict[str, str]:
    """Settings that say how each table was read, since a wrong guess ends at chance."""
    tables = {name: data for name, data in datasets.items() if isinstance(data, Dataset) and data.notes}
    return {f"columns of {name}": " ".join(data.notes) for name, data in tables.items()}


def _at_chance(run: Run, evaluations: Sequence[Evaluation], causes: int) -> Finding:
    classes = {tuple(e.classes) for e in evaluations}
    columns = (run.settings.get(f"columns of {e.eval}") for e in evaluations)
    facts = {
        "count": len(evaluations),
        "evaluations": len(run.real),
        "labels": list(dict.fromkeys(name for e in evaluations for name in e.label_names)),
        "classes": list(*classes) if len(classes) == 1 else [],
        "columns": list(dict.fromkeys(filter(None, columns))),
        "causes": causes,
    }
    return Finding("at_chance", facts)


def _rare_classes(e: Evaluation) -> list[Finding]:
    counts: dict[str, int] = {}
    if e.task == "multilabel":
        counts = dict(zip(e.label_names, np.minimum((e.labels == 1).sum(0), (e.labels == 0).sum(0)), strict=True))
    elif e.task not in ("regression", "tree"):
        values, sizes = np.unique(e.labels[~np.isnan(e.labels)].astype(int), return_counts=True)
        counts = {e.classes[k] if e.classes else str(k): size for k, size in zip(values, sizes, strict=True)}
    rare = [name for name, count in counts.items() if count < FEW_OF_A_CLASS]
    return [Finding("rare_class", {"least": FEW_OF_A_CLASS, "classes": rare})] if rare else []


def _small_data(e: Evaluation) -> Iterator[Finding]:
    groups = len(np.unique(e.groups))
    if len(e.rows) < FEW_EXAMPLES:
        yield Finding("few_examples", {"count": len(e.rows)})
    if groups < FEW_GROUPS and groups < len(e.rows):
        yield Finding("few_groups", {"count": groups})
    if ranking_metric(e) == "accuracy":
        yield Finding("one_class_folds")


def _unfitted(e: Evaluation) -> list[Finding]:
    return [finding for pair in probe_pairs(e) for finding in failed_to_fit([e], *pair)]


def _of_patching(run: Run) -> Iterator[Finding]:
    for grid in run.patching:
        if (gap := grid.clean - grid.corrupted) < SMALLEST_GAP:
            yield Finding("patching", {"model": grid.model, "gap": gap})
        if grid.warning:
            yield Finding("note", {"text": grid.warning}, (grid.model,))


def _reversals(run: Run) -> Iterator[Finding]:
    """A finding names its datasets itself, and so needs a place only among several models."""
    names = dataset_names(run.real)
    several = len({e.title for e in run.real}) > 1
    for e in filter(is_reversed, run.real):
        facts = {"train": names[e.train], "eval": names[e.eval], "probe": reference_probe(e)}
        yield Finding("reversed", facts, (e.title,) if several else ())


def _of_controls(run: Run, e: Evaluation) -> list[Finding]:
    return [finding for control in of_evaluation(run, e) for finding in control.findings(run, e, decoding_probe(e))]


def _unscored(e: Evaluation) -> Iterator[Finding]:
    held_out = [e.labels[e.folds == fold] for fold in e.fold_ids]
    one_class_suffices = ranking_metric(e) == "accuracy"
    # [folds, labels]: whether the labels allow a score.
    possible = np.array([~np.isnan(y).all(axis=0) if one_class_suffices else varies(y) for y in held_out])
    for probe in e.probes:
        possible &= (e.per_fit(probe, "ended") != Ending.ONE_CLASS).any(axis=(0, 1))
    folds = dict(zip(e.label_names, possible.sum(axis=0), strict=True))
    if never := [name for name, count in folds.items() if not count]:
        yield Finding("never_scored", {"labels": never})
    if partly := [name for name, count in folds.items() if 0 < count < len(e.fold_ids)]:
        yield Finding("partly_scored", {"labels": partly})
    for probe, scores in e.probes.items():
        if count := int((possible & ~has_scores(e, probe)).sum()):
            yield Finding("diverged", {"probe": probe, "count": count, "certain": bool(scores.ended.any())})
