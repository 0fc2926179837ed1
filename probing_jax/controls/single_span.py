"""Does it take both spans? The same probes on the first span's vector alone, and on the second's."""

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import ClassVar

import numpy as np

from probing_jax.controls.base import Control, Job, Look, unbeaten
from probing_jax.probes.base import Probe
from probing_jax.probes.bilinear import Bilinear, Quadratic
from probing_jax.scores.records import Evaluation, Run
from probing_jax.stats.comparison import Comparison
from probing_jax.stats.estimates import Side, default_metric
from probing_jax.stats.phrases import METRICS, with_interval
from probing_jax.stats.places import decoding_probe
from probing_jax.stats.selection import best_layer
from probing_jax.stats.sides import at_best
from probing_jax.support.findings import Finding
from probing_jax.train.plan import Plan

_SPANS = {"first_span": "first", "second_span": "second"}


class SingleSpan(Control):
    name = "single_span"
    roles = tuple(_SPANS)
    question = "Would one span alone have done as well?"
    caption = "Each span alone is read by the same probes."
    sentences: ClassVar = {
        "one_span_suffices": (
            "The two spans do not clearly beat the {span} span alone, so the label may not be about how they relate."
        )
    }

    def is_baseline(self, plan: Plan) -> bool:
        return plan.train.second_spans is not None

    def obstacle(self, plan: Plan) -> str | None:
        if plan.train.second_spans is None:
            return "needs examples of two spans. Give second_span_column (--second_span_column)."
        return None

    def run(self, job: Job) -> Run:
        plan = replace(job.plan, probes={name: _on_one_span(probe) for name, probe in job.plan.probes.items()})
        found = [job.scores(plan.refitted(role), job.x.span(i), role) for i, role in enumerate(self.roles)]
        return Run(evaluations=[own for own, *_ in found])

    def count_fits(self, real: Plan, places: int) -> int:
        return 2 * places * len(real.with_role("real")) * len(real.probes)

    def answer_each(self, run: Run, e: Evaluation) -> Iterator[str]:
        if not decoding_probe(e) or not (found := _against_each(run, e)):
            return
        enough = [span for span, c in found.items() if c.verdict == "worse" or c.interval[1] <= c.margin]
        if enough:
            opening = f"Yes, the {' or the '.join(enough)}."
        elif unclear := [span for span, c in found.items() if unbeaten(c)]:
            opening = f"Perhaps: both do not clearly beat the {' or the '.join(unclear)}."
        else:
            opening = "No, it takes both."
        alone = [
            f"The {span} alone gives {c.scores[1]:.3f}, a loss of {with_interval(c.difference, c.interval)}."
            for span, c in found.items()
        ]
        c = next(iter(found.values()))
        yield f"{opening} With both, the {c.a} probe has {METRICS[c.metric]} {c.scores[0]:.3f}. {' '.join(alone)}"

    def findings(self, run: Run, e: Evaluation, probe: str) -> Iterator[Finding]:
        for span, c in _against_each(run, e).items() if probe else ():
            if unbeaten(c):
                yield Finding("one_span_suffices", {"span": span})

    def look(self, role: str, probe: str) -> Look:
        line, marker = ((0, (4, 2)), "<") if role == "first_span" else ((0, (1, 1)), ">")
        return Look(f"{probe}, {_SPANS[role]} span alone", line, marker)


def _on_one_span(probe: Probe) -> Probe:
    if not isinstance(probe, Bilinear):
        return probe
    return Quadratic(**{field.name: getattr(probe, field.name) for field in fields(probe)})


def _against_each(run: Run, e: Evaluation) -> dict[str, Comparison]:
    """The best probe of both spans against the best of each span, and each at its own best layer."""

    def best(own: Evaluation) -> Side:
        scores = {probe: best_layer(own, probe, default_metric(e)).score for probe in own.probes}
        return Side(own, max(scores, key=lambda probe: np.nan_to_num(scores[probe], nan=-np.inf)))

    both, alone = best(e), {span: run.control(e, role) for role, span in _SPANS.items()}
    return {span: at_best([(both, best(own))], both.probe, f"the {span} span") for span, own in alone.items() if own}
