"""Why pick one layer? Probes that read all of them, each tested against the best single layer."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from probing_jax.activations.layers import Activations
from probing_jax.controls.base import Control, Job, Look, clearly_above_chance, linear_probes
from probing_jax.scores.charts import Chart, Curves, HeatMaps, Scale, style
from probing_jax.scores.readout import read_evaluations
from probing_jax.scores.records import BASELINE_LAYER, Evaluation, Run
from probing_jax.scores.tables import by_evaluation, results_table, stacked
from probing_jax.stats.comparison import Comparison, evidence
from probing_jax.stats.comparison_table import reference_probe
from probing_jax.stats.estimates import Side
from probing_jax.stats.phrases import METRICS, place_name
from probing_jax.stats.selection import best
from probing_jax.stats.sides import at_best
from probing_jax.support.findings import Finding
from probing_jax.support.progress import progress_bar
from probing_jax.train import all_layers
from probing_jax.train.all_layers import Combined, Layer, affine, half_of, sides
from probing_jax.train.outcomes import LayerOutcome
from probing_jax.train.plan import Plan

METHODS = ("stack", "mix")
_FEWEST_GROUPS = 2  # In a half, which has an inner split of its own.


class AllLayers(Control):
    name = "all_layers"
    flag = "all_layers"
    roles = METHODS
    question = "Do all layers together beat the best one?"
    caption = "A stack or a mix reads all layers, and so is a level line."
    sentences: ClassVar = {"all_layers_skipped": "No {method} of layers was fitted, since {reason}."}

    def obstacle(self, plan: Plan) -> str | None:
        if plan.task.kind not in ("binary", "multiclass", "regression"):
            return f"combines scores of classes or numbers, which a {plan.task.kind} task lacks. Remove it."
        if not linear_probes(plan):
            return "combines linear probes, and none was chosen. Add one to probes (--probes), such as logistic."
        halves = {seed: sides(plan, seed) for seed in plan.seeds}
        rows = (fit.train[halves[fit.seed][fit.train] == side] for fit in plan.fits for side in (True, False))
        if min(len(np.unique(plan.train.together[each])) for each in rows) < _FEWEST_GROUPS:
            return (
                f"halves each fold's training rows, and {plan.train.name} has too few groups for {_FEWEST_GROUPS} in "
                "each half. Add examples, or group them more finely."
            )
        return None

    def count_fits(self, real: Plan, places: int) -> int:
        each = {"stack": 2 * places, "mix": 3 * all_layers.MOST_ROUNDS}
        return len(real.fits) * len(linear_probes(real)) * sum(each[method] for method in real.all_layers)

    def run(self, job: Job) -> Run:
        """Their weights join the checkpoints of the real probes, as two more layers."""
        plan = replace(job.plan, probes=linear_probes(job.plan))
        evaluations: list[Evaluation] = []
        notes, saved = [], {}
        for method in plan.all_layers if plan.probes else ():
            if reason := _hindrance(method, job.x):
                notes.append(Finding("all_layers_skipped", {"method": method, "reason": reason}))
                continue
            if job.store.has(method):
                outcome = job.store.load(method, list(plan.probes))
            else:
                job.store.save(method, outcome := (_stacks if method == "stack" else _mixes)(plan, job))
            evaluations += _evaluations(plan, method, outcome, job)
            saved[method] = list(plan.probes)
        job.store.annotate(all_layers=saved)
        return Run(evaluations=evaluations, notes=notes)

    def rivals(self, run: Run, e: Evaluation) -> dict[str, Side]:
        return {
            own.control + f" of {probe}" * (probe != reference_probe(e)): Side(own, probe)
            for own in _combined(run, e)
            for probe in own.probes
        }

    def comparisons(self, run: Run, e: Evaluation) -> Iterator[Comparison]:
        for name, side in self.rivals(run, e).items():
            yield at_best([(side, Side(e, side.probe))], name, side.probe)

    def answer_each(self, run: Run, e: Evaluation) -> Iterator[str]:
        for side, c in zip(self.rivals(run, e).values(), self.comparisons(run, e), strict=True):
            may_gain = c.verdict == "inconclusive" and not c.interval[1] <= c.margin
            opening = "Yes." if c.verdict == "better" else "Not clearly." if may_gain else "No."
            text = (
                f"{opening} The {side.probe} probe's {METRICS[c.metric]}, for the "
                f"{side.e.control} and for the best {'head' if e.heads else 'layer'}, is {evidence(c)}."
            )
            if clearly_above_chance(side):
                weights = side.e.table[side.probe]
                heaviest = place_name(*e.places[weights.argmax()])
                text += f" The weights' centre of gravity is layer {weights @ e.layers:.1f}, and {heaviest} has most"
                text += f" ({weights.max():.0%})."
            yield text

    def look(self, role: str, probe: str) -> Look:
        return Look(f"{probe}, {role}", (0, (6, 2)) if role == "stack" else (0, (4, 1, 1, 1, 1, 1)), "*")

    def tables(self) -> dict[str, Callable[[Run], pd.DataFrame]]:
        return {"all_layers": _all_layers_table, "layer_weights": _weights_table}

    def charts(self) -> dict[str, Callable[[Run], Iterator[Chart]]]:
        return {"layer_weights": _weight_charts}


def _hindrance(method: str, x: Activations) -> str:
    """What only the activations show. A study may hold other models or sites, so it does not end the run."""
    if len(x.places) == 1:
        return "only one layer was probed"
    if method == "mix" and x.heads:
        return "heads share no features that could be added up. A stack reads them all"
    if method == "mix" and x.is_padded:
        return "the layers differ in width, and cannot be added up. A stack reads them all"
    return ""


def _stacks(plan: Plan, job: Job) -> LayerOutcome:
    def kernels(_: object, outcome: LayerOutcome) -> LayerOutcome:
        return {
            name: {"kernels": affine(probe, outcome[name])[0], "ended": outcome[name]["ended"]}
            for name, probe in plan.probes.items()
        }

    halves = {seed: sides(plan, seed) for seed in plan.seeds}
    fitted = []
    for number, side in enumerate((True, False), 1):
        fits = [half_of(plan, fit, halves[fit.seed] == side) for fit in plan.fits]
        fitted.append(job.fit(replace(plan, fits=fits), job.x, f"stack_half_{number}", kernels))
    names = list(job.plan.probes)
    real = (job.store.load_places(layer, names, job.x.heads) for layer in job.x.layers)
    fitted.append([kernels(None, outcome) for each in real for outcome in each])

    def combine(name: str, index: int, layers: list[Layer]) -> Combined:
        three = [[each[name]["kernels"][index] for each in place] for place in zip(*fitted, strict=True)]
        fit = plan.fits[index]
        return all_layers.stack(plan, fit, halves[fit.seed], layers, three)

    return {name: all_layers.outcome_of(plan, p, partial(combine, name), job.x) for name, p in plan.probes.items()}


def _mixes(plan: Plan, job: Job) -> LayerOutcome:
    halves = {seed: sides(plan, seed) for seed in plan.seeds}

    def combine(name: str, index: int, layers: list[Layer]) -> Combined:
        fit = plan.fits[index]
        pooled = replace(plan.probes[name], pooling="mean")  # The layers are pooled before they are mixed.
        mixed = all_layers.mix(replace(plan, probes={name: pooled}), fit, halves[fit.seed], layers, job.compute)
        bar.update()
        return mixed

    hidden = None if job.compute.progress is None else not job.compute.progress
    with progress_bar(
        f"Fitting {plan.train.name} (mix)", len(plan.fits) * len(plan.probes), "fit", disable=hidden
    ) as bar:
        return {name: all_layers.outcome_of(plan, p, partial(combine, name), job.x) for name, p in plan.probes.items()}


def _evaluations(plan: Plan, method: str, outcome: LayerOutcome, job: Job) -> Iterator[Evaluation]:
    weights = {name: each["shares"][plan.with_role("real")].mean(0) for name, each in outcome.items()}
    width = len(next(iter(outcome.values()))["centre"][0])
    for e in read_evaluations(plan, [outcome], job.x.only(BASELINE_LAYER), job.origin):
        probes = {
            name: replace(each, calibrated=each.calibrated or method == "stack") for name, each in e.probes.items()
        }
        yield replace(e, control=method, probes=probes, table=weights, width=width, texts=None, notes=())


def _combined(run: Run, e: Evaluation) -> list[Evaluation]:
    return [own for method in METHODS if (own := run.control(e, method))]


def _all_layers_table(run: Run) -> pd.DataFrame:
    parts = []
    for e in run.real:
        for probe in found[0].probes if (found := _combined(run, e)) else ():
            for own in (best(Side(e, probe)).e, *found):
                table = results_table([replace(own, probes={probe: own.probes[probe]})])
                parts.append(table.assign(layer=own.control or "best_layer", slot=""))
    return stacked(parts).rename(columns={"layer": "method"})


def _weights_table(run: Run) -> pd.DataFrame:
    """The means over folds, seeds and labels. Those of a method and probe add up to one."""
    return by_evaluation([e for e in run.real if e.train == e.eval and _combined(run, e)], partial(_weights_of, run))


def _weights_of(run: Run, e: Evaluation) -> pd.DataFrame:
    return stacked(
        pd.DataFrame({"method": own.control, "probe": probe, **e.place_columns(), "weight": weights})
        for own in _combined(run, e)
        for probe, weights in own.table.items()
    )


def _weight_charts(run: Run) -> Iterator[Chart]:
    caption = (
        "Each layer's share of the weight, as a mean over folds. Layers that say the same divide theirs by chance."
    )
    for e in (e for e in run.real if e.train == e.eval and _combined(run, e)):
        weights, subject = _weights_of(run, e), f"{e.title}, {e.train}"
        centres = (weights["layer"] * weights["weight"]).groupby([weights["method"], weights["probe"]]).transform("sum")
        names = weights["probe"] + ", " + weights["method"] + centres.map(" (centre of gravity {:.1f})".format)
        numbers = weights.assign(value=weights["weight"], centre_of_gravity=centres)
        about: dict[str, Any] = {"x": "layer", "caption": caption}
        if e.heads:
            scales = dict.fromkeys(names, Scale("weight"))
            title = f"weights of the heads\n{subject}"
            yield HeatMaps(title=title, numbers=numbers.assign(panel=names), y="head", scales=scales, **about)
        else:
            styles = {name: style(position) for position, name in enumerate(names.unique())}
            numbers = numbers.assign(panel=subject, series=names)
            yield Curves(title="weights of the layers", numbers=numbers, y="weight", styles=styles, **about)
