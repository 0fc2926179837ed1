"""How many labels does it take? The linear probes again, on a few examples of each class."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import ClassVar

import numpy as np
import pandas as pd

from probing_jax.activations.layers import Place
from probing_jax.controls.base import Control, Job, learning_curve, linear_probes
from probing_jax.data.dataset import Rows
from probing_jax.probes.base import Probe
from probing_jax.probes.logistic import Logistic
from probing_jax.probes.row_space import RowSpaceLogistic
from probing_jax.probes.trainable import Trainable
from probing_jax.scores import metrics
from probing_jax.scores.charts import GREY, Chart, Style
from probing_jax.scores.readout import evaluation
from probing_jax.scores.records import PER_FIT, Evaluation, Run
from probing_jax.scores.tables import ENDED, origin_columns, results_table, stacked
from probing_jax.stats.choice import choose
from probing_jax.stats.comparison_table import reference_probe
from probing_jax.stats.estimates import chance, default_metric
from probing_jax.stats.phrases import METRICS
from probing_jax.stats.selection import best_layer
from probing_jax.support.findings import Finding
from probing_jax.support.phrases import listing
from probing_jax.train.outcomes import LayerOutcome
from probing_jax.train.plan import Fit, Plan

_SHOTS = "examples of each class"
_METRICS = metrics.metrics_of("binary")


class FewShot(Control):
    name = "few_shot"
    flag = "shots"
    roles = ("few_shot",)
    question = "How many labels does it take?"
    sentences: ClassVar = {
        "short_of_shots": (
            "Some classes of {dataset} have fewer than {shots} training examples in a fold, and give all that they "
            "have: {classes}."
        ),
        "few_shot_unconverged": "{count:,} of {fits:,} fits on a few examples did not converge (few_shot.csv).",
    }

    def obstacle(self, plan: Plan) -> str | None:
        if plan.train.task not in ("binary", "multiclass"):
            return (
                f"draws examples of each class, and a {plan.train.task} task has none. Choose one label with classes."
            )
        if not linear_probes(plan):
            return "fits linear probes, and none was chosen. Add one to probes (--probes), such as logistic."
        return None

    def cautions(self, plan: Plan) -> Iterator[Finding]:
        fewest = np.min([_class_sizes(plan, fit) for fit in plan.splits], axis=0)
        if shots := [each for each in plan.shots if each > fewest.min()]:
            names = plan.train.classes or range(len(fewest))
            short = [f"{names[i]} ({fewest[i]})" for i in np.argsort(fewest, kind="stable") if fewest[i] < shots[-1]]
            yield Finding("short_of_shots", {"dataset": plan.train.name, "shots": shots[-1], "classes": short})

    def plan(self, real: Plan) -> Plan | None:
        """The fits go by fold, draw and size. A draw's smaller sets lie within its larger ones."""
        fits = []
        for split, draw in product(real.splits, range(real.draws)):
            rows = np.random.default_rng([split.seed, split.fold % 2**32, draw, 5]).permutation(split.train)
            ranks = pd.Series(rows).groupby(real.targets[0, rows, 0]).cumcount().to_numpy()  # NaN without a label.
            drawn = (np.sort(rows[ranks < shots]) for shots in real.shots)
            fits += [replace(split, role=self.name, train=each, validation=each[:0]) for each in drawn]
        most = max(len(fit.train) for fit in fits)
        probes = {name: _for_few_rows(probe, most) for name, probe in linear_probes(real).items()}
        return replace(real, probes=probes, fits=fits, keeps_scores=False) if probes else None

    def run(self, job: Job) -> Run:
        """Only the metrics of a layer are kept, since its scores are `draws * len(shots)` times a sweep's."""
        if not (plan := self.plan(job.plan)):
            return Run()
        outcomes = job.fit(plan, job.x, self.name, partial(_measured, plan, job))
        splits, draws, shots = zip(*product(job.plan.splits, range(plan.draws), plan.shots), strict=True)
        short = [(_class_sizes(plan, fit) < each).sum() for fit, each in zip(plan.fits, shots, strict=True)]
        fits = {"fold": [fit.fold for fit in splits], "shots": shots, "draw": draws, "short": short}
        fits["trained_on"] = [len(fit.train) for fit in plan.fits]
        evaluations = []
        for number, view in enumerate(plan.views):
            e = evaluation(plan, view, job.origin, {}, job.x.places, plan.seeds[:1], self.name)
            table = pd.concat(
                pd.DataFrame({"place": place, "probe": name, "label": label, **fits, **each[name][f"{number} {i}"]})
                for name in plan.probes
                for place, each in enumerate(outcomes)
                for i, label in enumerate(e.label_names)
            )
            evaluations.append(replace(e, table={str(name): values.to_numpy() for name, values in table.items()}))
        return Run(evaluations=evaluations)

    def answer_each(self, run: Run, e: Evaluation) -> Iterator[str]:
        points = _curves(run, e)
        probe = reference_probe(e) if reference_probe(e) in set(points["series"]) else points["series"].iloc[0]
        best, own = best_layer(e, probe), points[points["series"] == probe]
        scores = [f"{value:.3f} with {shots}" for shots, value in zip(own[_SHOTS], own["value"], strict=True)]
        where = f" at its best {'head' if e.heads else 'layer'}" * (len(e.layers) > 1)
        yield (
            f"The {probe} probe's {METRICS[best.metric]}{where} is {listing(scores, 8)} of each class, and "
            f"{best.score:.3f} with all. Draws of {own[_SHOTS].iloc[-1]} range from {own['low'].iloc[-1]:.3f} to "
            f"{own['high'].iloc[-1]:.3f}."
        )

    def findings(self, run: Run, e: Evaluation, probe: str) -> Iterator[Finding]:
        table = _kept(run, e)
        exact = table[table["penalty"].notna()]  # The others take a set number of steps.
        if count := int((~exact["converged"]).sum()):
            yield Finding("few_shot_unconverged", {"count": count, "fits": len(exact)})

    def tables(self) -> dict[str, Callable[[Run], pd.DataFrame]]:
        return {"few_shot": lambda run: stacked(_table(run, e) for e in run.real if run.control(e, self.name))}

    def charts(self) -> dict[str, Callable[[Run], Iterator[Chart]]]:
        return {"few_shot": _charts}


def _for_few_rows(probe: Probe, rows: int) -> Probe:
    """No rows can be spared for an inner split."""
    if isinstance(probe, Trainable):
        return replace(probe, patience=0, validate=False)
    if type(probe) is not Logistic or probe.l1_ratio:
        return probe
    shared = {name: getattr(probe, name) for name in ("pooling", "scaling", "C", "class_weight", "max_steps")}
    return RowSpaceLogistic(rows=rows, **shared)


def _class_sizes(plan: Plan, fit: Fit) -> np.ndarray:
    y = plan.targets[0, fit.train, 0]
    return np.bincount(y[~np.isnan(y)].astype(int), minlength=max(plan.task.classes, 2))


def _measured(plan: Plan, job: Job, place: Place, outcome: LayerOutcome) -> LayerOutcome:
    """For each probe, the columns [fits] of each view and label.

    "chosen" is the run's metric on the "chosen_n" examples for which the sweep chose this place, without them.
    """
    kept: LayerOutcome = {name: {"ended": each["ended"]} for name, each in outcome.items()}
    for (name, each), (number, e) in product(outcome.items(), enumerate(job.real)):
        start = sum(map(len, plan.datasets[: plan.views[number].dataset]))
        rows, metric = start + plan.views[number].rows, default_metric(e)
        is_chosen = choose(e, name).by_example[0] == e.places.index(place)
        for i, labels in enumerate(e.labels.T):
            measure = partial(_metrics, plan, each["logits"], e.probes[name].calibrated)
            chosen = measure(rows[is_chosen], labels[is_chosen], [metric])
            table = measure(rows, labels, _METRICS).assign(chosen=chosen[metric], chosen_n=chosen["n"])
            columns = {str(column): values.to_numpy() for column, values in table.items()}
            kept[name][f"{number} {i}"] = columns | {item: each[item][:, 0] for item in PER_FIT}
    return kept


def _metrics(
    plan: Plan, logits: np.ndarray, calibrated: bool, rows: Rows, labels: np.ndarray, names: Sequence[str]
) -> pd.DataFrame:
    """For each fit, on those of `rows` that it holds out."""
    y = np.full(len(plan.folds), np.nan)
    y[rows] = labels
    parts, per_fold = [], plan.draws * len(plan.shots)
    for first in range(0, len(plan.fits), per_fold):
        test = y[plan.fits[first].test]
        scored = np.flatnonzero(~np.isnan(test))
        scores = logits[first : first + per_fold].take(scored, axis=1)
        scores = scores if plan.task.kind == "multiclass" else scores[..., 0]
        part = pd.DataFrame(metrics.measure(plan.task.kind, test[scored], scores, names, calibrated))
        prevalence = test[scored].mean() if len(scored) and plan.task.kind == "binary" else np.nan
        parts.append(part.assign(n=len(scored), prevalence=prevalence))
    return pd.concat(parts, ignore_index=True)


def _kept(run: Run, e: Evaluation) -> pd.DataFrame:
    return pd.DataFrame(dict(own.table) if (own := run.control(e, "few_shot")) else None)


def _table(run: Run, e: Evaluation) -> pd.DataFrame:
    """With the columns of results.csv."""
    table = _kept(run, e)
    places = e.place_columns(table["place"].to_numpy())
    table = table.assign(**origin_columns(e), **places, seed=e.seeds[0], family=e.family, ended=ENDED[table["ended"]])
    table["slot"] = [e.slots.get(layer, "") for layer in places["layer"]]
    table["note"] = [f"{count} of the classes gave all that they have" * bool(count) for count in table["short"]]
    columns = list(results_table([e]).columns)
    after = columns.index("seed") + 1
    return table[[*columns[:after], "shots", "draw", "trained_on", *columns[after:]]]


def _curves(run: Run, e: Evaluation) -> pd.DataFrame:
    """Each probe's mean over draws, and their range, with every example at the layer that was chosen for it."""
    table = _kept(run, e).rename(columns={"probe": "series", "shots": _SHOTS})
    table["weight"] = table["chosen_n"] * table["chosen"].notna()
    table["total"] = table["weight"] * table["chosen"]
    folds = table.groupby(["series", _SHOTS, "draw", "fold"], sort=False)[["total", "weight"]].sum()
    draws = (folds["total"] / folds["weight"]).groupby(["series", _SHOTS, "draw"], sort=False).mean()
    return draws.groupby(["series", _SHOTS], sort=False).agg(value="mean", low="min", high="max").reset_index()


def _charts(run: Run) -> Iterator[Chart]:
    for e in (e for e in run.real if run.control(e, "few_shot")):
        points = _curves(run, e)
        levels = {f"{probe}, all examples": best_layer(e, probe).score for probe in points["series"].unique()}
        styles = dict.fromkeys(levels, Style(GREY, line="--"))
        levels["chance"] = chance(e)
        points = pd.concat([points, pd.DataFrame({"series": list(levels), "value": list(levels.values())})])
        caption = "Each example is scored at the layer that the sweep chose for it, with all other labels. " * (
            len(e.layers) > 1
        )
        yield learning_curve(
            points.assign(panel=f"{e.title}, {e.train}" + f" → {e.eval}" * (e.train != e.eval)),
            _SHOTS,
            METRICS[default_metric(e)],
            caption=caption + "Every draw is scored on all held-out examples.",
            interval="range of the draws",
            styles=styles,
        )
