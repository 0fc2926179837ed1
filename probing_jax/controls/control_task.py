"""Does the probe memorise? Hewitt and Liang's control task gives each word type a random label."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np
import pandas as pd

from probing_jax.controls.base import Control, Look, unbeaten
from probing_jax.scores.records import Evaluation, Run
from probing_jax.stats.choice import choose
from probing_jax.stats.comparison import Comparison, compare_pairs
from probing_jax.stats.estimates import Side
from probing_jax.stats.phrases import METRICS, with_interval
from probing_jax.stats.selection import at_choice, best
from probing_jax.support.findings import Finding
from probing_jax.train.plan import Plan

_DRAWS = 100


class ControlTask(Control):
    name = "control_task"
    roles = ("control_task",)
    question = "Could the probe be memorising?"
    caption = "The control task's labels can only be memorised."
    selectivity = True
    sentences: ClassVar = {
        "memorised": "The {probe} probe does not clearly beat its control task, so it may only have memorised.",
        "types_do_not_recur": (
            "No held-out example of {dataset} shares its word or control_column with a training row, so the control "
            "task is at chance for any probe, and its selectivity says nothing."
        ),
    }

    def obstacle(self, plan: Plan) -> str | None:
        types = word_types(plan)
        if types is not None and len(set(types)) > 1:
            return None
        return (
            "draws a label for each word type, or for each value of control_column (--control_column). "
            f"{plan.train.name} has no words, and no such column with several values. Name one, or remove the control."
        )

    def cautions(self, plan: Plan) -> Iterator[Finding]:
        types, split = np.asarray(word_types(plan)), plan.splits[0]
        if set(types[split.train]).isdisjoint(types[split.test[split.test < len(types)]]):
            yield Finding("types_do_not_recur", {"dataset": plan.train.name})

    def plan(self, real: Plan) -> Plan:
        labels = labels_by_type(np.asarray(word_types(real)), real.train.targets.values, real.seeds[0])
        return real.refitted("control_task", labels)

    def answer_each(self, run: Run, e: Evaluation) -> Iterator[str]:
        for probe in e.probes:
            if (c := selectivity(run, e, probe)) and not np.isnan(c.difference):
                yield (
                    f"The {probe} probe's selectivity is {with_interval(c.difference, c.interval)}: its "
                    f"{METRICS[c.metric]} is {c.scores[0]:.3f}, and {c.scores[1]:.3f} on the control task, which can "
                    "only be memorised."
                )

    def findings(self, run: Run, e: Evaluation, probe: str) -> Iterator[Finding]:
        if unbeaten(selectivity(run, e, probe)):
            yield Finding("memorised", {"probe": probe})

    def look(self, role: str, probe: str) -> Look:
        return Look(f"{probe}, control task", (0, (4, 2)), "s")


def word_types(plan: Plan) -> np.ndarray | None:
    """What a label is drawn for."""
    if plan.control_column:
        return plan.train.columns.get(plan.control_column)
    return None if plan.train.words is None else np.array(plan.train.words, object)


def labels_by_type(types: np.ndarray, labels: np.ndarray, seed: int) -> np.ndarray:
    """A type's examples all get one label, drawn from the labels' own distribution."""
    ids, known = pd.factorize(types, use_na_sentinel=False)[0], ~np.isnan(labels)
    rng = np.random.default_rng([seed, 4])
    for _ in range(_DRAWS):  # A few types may all draw one class, which leaves nothing to fit.
        drawn = rng.choice(np.flatnonzero(known.any(1)), ids.max() + 1)
        if (np.fmax.reduce(labels[drawn]) > np.fmin.reduce(labels[drawn])).all():
            break
    return np.where(known, labels[drawn[ids]], np.nan)


def selectivity(run: Run, e: Evaluation, probe: str) -> Comparison | None:
    """Accuracy (or r2) minus that on the control task, at the layers that the real task chose."""
    if not (probe and (control := run.control(e, "control_task"))):
        return None
    pair = best(Side(e, probe)), at_choice(Side(control, probe), choose(e, probe))
    return compare_pairs([pair], "real labels", "control task", "r2" if e.task == "regression" else "accuracy")
