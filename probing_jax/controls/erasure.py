"""Is all of it linear? The same probes after LEACE, with the same steps on shuffled labels as the reference."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import numpy as np

from probing_jax.controls.base import Control, Look, reads_one_vector
from probing_jax.controls.shuffled import shuffled_labels
from probing_jax.probes.base import Probe
from probing_jax.probes.erased import Erased
from probing_jax.scores.records import Evaluation, Run
from probing_jax.stats.estimates import chance, default_metric, estimate
from probing_jax.stats.phrases import METRICS, with_interval
from probing_jax.support.findings import Finding
from probing_jax.train.plan import Plan


class Erasure(Control):
    name = "erasure"
    roles = ("erased", "erased_shuffled")
    question = "Is any information left after linear erasure?"
    sentences: ClassVar = {
        "erasure_skipped": "Erasure is not tried for {probes}, since it is fitted on one vector for each example."
    }
    figure = "after linear erasure"
    caption = (
        "LEACE has removed all linear information about the labels from the training rows. Erasing can itself leave a "
        "trace, so only what rises above both chance and the same steps on shuffled labels counts."
    )

    def cautions(self, plan: Plan) -> Iterator[Finding]:
        if names := [name for name, probe in plan.probes.items() if not reads_one_vector(probe)]:
            yield Finding("erasure_skipped", {"probes": names})

    def plan(self, real: Plan) -> Plan | None:
        probes: dict[str, Probe] = {name: Erased(p) for name, p in real.probes.items() if reads_one_vector(p)}
        if not probes:
            return None
        erased = real.refitted("erased")
        shuffled = real.refitted("erased_shuffled", shuffled_labels(real))
        fits = [*erased.fits, *(replace(fit, target=1) for fit in shuffled.fits)]
        return replace(real, probes=probes, fits=fits, targets=np.concatenate([erased.targets, shuffled.targets]))

    def answer_each(self, run: Run, e: Evaluation) -> Iterator[str]:
        """For the first non-linear probe, averaged over layers."""
        erased, shuffled = (run.control(e, role) for role in self.roles)
        if not (erased and shuffled):
            return
        metric = default_metric(e)
        for probe in [probe for probe, scores in erased.probes.items() if not scores.linear][:1]:
            left, reference = (estimate(each, probe, metric).mean() for each in (erased, shuffled))
            low, high = (float(bound[0]) for bound in left.interval())
            gap = left.value[0] - reference.value[0]
            survives = low > chance(e) and gap > 1.96 * np.hypot(left.error[0], reference.error[0])
            yield (
                f"{'Yes' if survives else 'None was shown'}. The {probe} probe's mean {METRICS[metric]} is "
                f"{with_interval(left.value[0], (low, high))}, and {reference.value[0]:.3f} on shuffled labels."
            )

    def look(self, role: str, probe: str) -> Look:
        return Look(probe, "-") if role == "erased" else Look(f"{probe}, shuffled labels", (0, (1, 1)))
