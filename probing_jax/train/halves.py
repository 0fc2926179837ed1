"""The two halves of each fit's training rows, for probes that choose a setting by letting each predict the other."""

import numpy as np
from jaxtyping import Int

from probing_jax.data.splits import hold_out
from probing_jax.train.plan import Plan


def halves(plan: Plan) -> Int[np.ndarray, "fits rows"]:
    """One half of each fit, stratified and in whole groups, as padded positions among the plan's training rows."""
    rows = plan.training_rows
    if not any(probe.traits.halves for probe in plan.probes.values()):
        return np.full((len(plan.fits), 1), len(rows), np.int32)
    padded = np.full((len(plan.fits), max(len(fit.train) for fit in plan.fits)), len(rows), np.int32)
    for row, fit in zip(padded, plan.fits, strict=True):
        groups = plan.train.together[fit.train] if plan.datasets else None
        seed = int(np.random.SeedSequence([fit.seed, fit.fold % 2**32, 2]).generate_state(1)[0])
        half = fit.train[hold_out(plan.targets[fit.target, fit.train], plan.task.kind, 0.5, groups=groups, seed=seed)]
        row[: len(half)] = np.searchsorted(rows, half)
    return padded
