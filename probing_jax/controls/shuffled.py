"""Does the pipeline leak? The same probes on labels that are permuted within each fold."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from probing_jax.controls.base import Control, Look, clearly_above_chance
from probing_jax.scores.records import Evaluation, Run
from probing_jax.stats.comparison_table import reference_probe
from probing_jax.stats.estimates import Side, chance, default_metric, estimate
from probing_jax.stats.phrases import METRICS
from probing_jax.support.findings import Finding
from probing_jax.train.plan import Plan


class Shuffled(Control):
    name = "shuffled"
    roles = ("shuffled",)
    question = "What do shuffled labels show?"
    caption = "Shuffled labels score chance unless the splits leak."
    selectivity = True
    sentences: ClassVar = {
        "leak": "A probe beats chance on shuffled labels. Look for related examples on both sides of a split."
    }

    def plan(self, real: Plan) -> Plan:
        return real.refitted("shuffled", shuffled_labels(real))

    def answer_each(self, run: Run, e: Evaluation) -> Iterator[str]:
        if control := run.control(e, "shuffled"):
            metric = default_metric(control)
            means = [estimate(control, probe, metric).mean().value[0] for probe in control.probes]
            scores = [f"{mean:.3f}" for mean in sorted(filter(np.isfinite, means))] or ["missing"]
            yield (
                f"{METRICS[metric]} is {' to '.join(dict.fromkeys([scores[0], scores[-1]]))}, where chance is "
                f"{chance(control):.2f}. This checks for leaks, and not whether a probe memorises."
            )

    def findings(self, run: Run, e: Evaluation, probe: str) -> Iterator[Finding]:
        if (control := run.control(e, "shuffled")) and clearly_above_chance(Side(control, reference_probe(control))):
            yield Finding("leak")

    def look(self, role: str, probe: str) -> Look:
        return Look(f"{probe}, shuffled labels", (0, (1, 1)))


def shuffled_labels(plan: Plan) -> np.ndarray:
    """Those of the training set, permuted within each fold and within the rows that are never scored."""
    folds = np.full(len(plan.train), -1)
    folds[plan.views[0].rows] = plan.views[0].folds
    return plan.train.targets.values[shuffled_within(folds, plan.seeds[0])]


def shuffled_within(parts: np.ndarray, seed: int) -> np.ndarray:
    """A permutation that keeps every row in its part, so that folds stay stratified and no held-out label trains."""
    order = np.empty(len(parts), np.int64)
    draws = np.random.default_rng([seed, 2]).random(len(parts))
    order[np.argsort(parts, kind="stable")] = np.lexsort((draws, parts))
    return order
