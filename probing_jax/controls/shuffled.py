"""Does the pipeline leak? The same probes on labels that are permuted within each fold."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np
import pandas as pd

from probing_jax.controls.base import STRICT, Control, Look
from probing_jax.scores.records import Evaluation, Run
from probing_jax.stats.comparison_table import reference_probe
from probing_jax.stats.estimates import chance, default_metric, estimate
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

    def answer_all(self, run: Run, evaluations: Sequence[Evaluation]) -> Iterator[str]:
        controls = [control for e in evaluations if (control := run.control(e, "shuffled"))]
        if not controls:
            return
        metric = default_metric(controls[0])
        same = [e for e in controls if default_metric(e) == metric]
        scores = pd.Series([estimate(e, probe, metric).mean().value[0] for e in same for probe in e.probes])
        ends = dict.fromkeys(f"{score:.3f}" for score in scores.agg(["min", "max"]).dropna())
        yield (
            f"With the labels shuffled, {METRICS[metric]} is {' to '.join(ends) or 'missing'}, where chance is "
            f"{chance(same[0]):.2f}. This checks that held-out labels do not leak, and not whether a probe memorises."
        )

    def findings(self, run: Run, e: Evaluation, probe: str) -> Iterator[Finding]:
        if shuffled := run.control(e, "shuffled"):
            score = estimate(shuffled, reference_probe(shuffled), default_metric(shuffled)).mean()
            low, _ = score.interval(STRICT)
            if low[0] > chance(shuffled):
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
