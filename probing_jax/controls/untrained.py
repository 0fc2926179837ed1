"""Did training put it there? The same architecture with random weights, probed alike."""

from collections.abc import Iterator
from typing import ClassVar

from probing_jax.controls.base import Control, Job, Look, unbeaten
from probing_jax.scores.records import Evaluation, Run
from probing_jax.stats.comparison import Comparison, evidence
from probing_jax.stats.comparison_table import reference_probe
from probing_jax.stats.estimates import Side
from probing_jax.stats.phrases import METRICS
from probing_jax.stats.sides import at_best
from probing_jax.support.findings import Finding
from probing_jax.train.plan import Plan


class Untrained(Control):
    name = "untrained"
    roles = ("untrained",)
    takes_trees = True
    question = "Does it come from the model's training?"
    caption = "The untrained model has the same shape, and random weights."
    sentences: ClassVar = {
        "untrained_unbeaten": (
            "The model does not clearly beat an untrained one, so what the {probe} probe reads may not be learnt."
        )
    }

    def is_baseline(self, plan: Plan) -> bool:
        """The chain knows only the order of the words, and random weights also know which words they are."""
        return plan.task.kind == "tree"

    def plan(self, real: Plan) -> Plan:
        return real.refitted("untrained")

    def run(self, job: Job) -> Run:
        if job.untrained is None:
            return Run()
        return Run(evaluations=job.scores(self.plan(job.plan), job.untrained, self.name))

    def answer_each(self, run: Run, e: Evaluation) -> Iterator[str]:
        probe = reference_probe(e)
        if c := against_untrained(run, e, probe):
            opening = {"better": "Yes.", "inconclusive": "This run cannot tell."}.get(c.verdict, "No.")
            yield (
                f"{opening} The {probe} probe's {METRICS[c.metric]}, on the model and on an untrained one, is "
                f"{evidence(c)}."
            )

    def findings(self, run: Run, e: Evaluation, probe: str) -> Iterator[Finding]:
        if unbeaten(against_untrained(run, e, probe)):
            yield Finding("untrained_unbeaten", {"probe": probe})

    def look(self, role: str, probe: str) -> Look:
        return Look(f"{probe}, untrained", (0, (5, 1, 1, 1)), "^")


def against_untrained(run: Run, e: Evaluation, probe: str) -> Comparison | None:
    """Each model is at its own best layer."""
    control = run.control(e, "untrained")
    return at_best([(Side(e, probe), Side(control, probe))], e.title, "untrained") if control and probe else None
