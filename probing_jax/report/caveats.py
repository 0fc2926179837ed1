"""What weakens a run's answer, as sentences."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from probing_jax.report.summary import decoding_probe, training_notes
from probing_jax.report.words import BASELINES, METRICS, titles
from probing_jax.scores.records import Evaluation, ProbeScores, Run
from probing_jax.stats.comparison import compare
from probing_jax.stats.comparison_table import reference_probe
from probing_jax.stats.estimates import chance, default_metric, estimate, scored_fits, varies
from probing_jax.stats.selection import at_best_layers, best_layer
from probing_jax.support.phrases import listing

FEW_EXAMPLES, FEW_GROUPS = 200, 30


def caveats(run: Run) -> list[str]:
    found = [f"{failure.name} was skipped: {failure.reason}" for failure in run.failures]
    found += [*run.notes, *(f"{grid.model}: {grid.warning}" for grid in run.patching if grid.warning)]
    found += training_notes(run)
    where: dict[str, list[str]] = {}
    for e, title in titles(run.real).items():
        for text in dict.fromkeys((*_controls(run, e), *e.notes, *_data(e), *_unscored(e))):
            where.setdefault(text, []).append(title)
    for text, names in where.items():
        found.append(text if len(names) == len(run.real) else f"{text} [{listing((f'“{n}”' for n in names), 3)}]")
    return list(dict.fromkeys(filter(None, found)))


def _data(e: Evaluation) -> Iterator[str]:
    groups = len(np.unique(e.groups))
    if len(e.rows) < FEW_EXAMPLES:
        yield f"Only {len(e.rows)} examples were scored."
    if groups < FEW_GROUPS and groups < len(e.rows):
        yield f"The examples form only {groups} independent groups, so the intervals are rough."
    if default_metric(e) == "accuracy":
        yield "No fold holds two classes, so probes are compared on accuracy, which also reflects their calibration."
    if guessed := [probe for probe in e.probes if best_layer(e, probe).chosen_on == "test scores"]:
        yield f"With no inner split, the best layer of {listing(guessed)} was chosen on test scores: it is optimistic."


def _unscored(e: Evaluation) -> Iterator[str]:
    scored = np.array([scored_fits(e, probe) for probe in e.probes])
    # [folds, labels]: whether the labels allow a score. A hold-out's training rows are not known here.
    possible = np.array([varies(e.labels[e.folds == fold]) for fold in e.fold_ids])
    if len(e.fold_ids) > 1:
        possible &= np.array([varies(e.labels[e.folds != fold]) for fold in e.fold_ids])
    possible |= scored.any(axis=(0, 1, 2))
    folds = dict(zip(e.label_names, possible.sum(axis=0), strict=True))
    if never := [name for name, count in folds.items() if not count]:
        yield f"Too rare to score, and left out of the means: {listing(never)}."
    if partly := [name for name, count in folds.items() if 0 < count < len(e.fold_ids)]:
        yield f"Too rare to score in some folds: {listing(partly)}."
    cause = "diverged" if len(e.fold_ids) > 1 else "diverged or had one class to train on"
    for probe, own in zip(e.probes, scored, strict=True):
        if lost := int((possible & ~own).sum()):
            yield f"The means leave out {lost} {probe} fit{'s' * (lost > 1)} that {cause}."


def _controls(run: Run, e: Evaluation) -> Iterator[str]:
    metric, baseline, shuffled = default_metric(e), run.control(e, "baseline"), run.control(e, "shuffled")
    probe = decoding_probe(e) if baseline else None
    if baseline and probe and np.array_equal(baseline.rows, e.rows):
        best = at_best_layers(e)
        for name, scores in baseline.probes.items():
            logits = np.broadcast_to(scores.logits.mean(axis=0), best.probes[probe].logits.shape)
            rival = ProbeScores(logits=logits, linear=True)
            c = compare([replace(best, probes={"probe": best.probes[probe], "baseline": rival})], "probe", "baseline")
            if c.verdict != "better" and not np.isnan(c.difference):
                score = f" ({METRICS[metric]} {estimate(baseline, name, metric).value[0]:.3f})" * (len(run.real) == 1)
                how = "beats" if c.verdict == "worse" else "is not clearly beaten by"
                called = BASELINES.get(name, name)
                yield f"The {called} baseline{score}, which never sees the model, {how} the {probe} probe."
    if shuffled:
        # A strict level, since a run may hold hundreds of these checks.
        low = estimate(shuffled, reference_probe(shuffled), default_metric(shuffled)).mean().interval(0.001)[0]
        if low[0] > chance(shuffled):
            yield "A probe beats chance on shuffled labels. Look for related examples on both sides of a split."
