"""Between the user's numbers, which may be float64 and far from zero, and the float32 that a device fits in."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from probing_jax.probes.base import Probe
from probing_jax.solvers.endings import SETTLED, Ending
from probing_jax.solvers.parsing import WORD_SCORES, word_scores
from probing_jax.train.plan import SAVED_ROLES, Plan
from probing_jax.train.program import Outcome

LayerOutcome = dict[str, Outcome]  # By the name of the probe.


class Units(NamedTuple):
    """Each fit's regression targets, standardised by its training rows. Classes stay as they are."""

    targets: Float[np.ndarray, "targets examples labels"]
    index: Int[np.ndarray, " fits"]  # type: ignore[assignment]
    offset: Float[np.ndarray, "fits outputs"]
    spread: Float[np.ndarray, "fits outputs"]

    @classmethod
    def of(cls, plan: Plan) -> "Units":
        shape = len(plan.fits), plan.task.outputs
        offset, spread = np.zeros(shape), np.ones(shape)
        if plan.task.kind != "regression":
            return cls(plan.targets.astype(np.float32), plan.arrays["target"], offset, spread)
        targets = np.empty((len(plan.fits), *plan.targets.shape[1:]), np.float32)
        for i, (fit, learnable) in enumerate(zip(plan.fits, plan.learnable, strict=True)):
            y = plan.targets[fit.target].astype(np.float64)
            seen = y[fit.train][:, learnable]
            offset[i, learnable], spread[i, learnable] = np.nanmean(seen, axis=0), np.nanstd(seen, axis=0)
            targets[i] = np.nan  # Held-out targets never reach the device.
            targets[i, fit.train] = (y[fit.train] - offset[i]) / spread[i] * learnable
        return cls(targets, np.arange(len(plan.fits), dtype=np.int32), offset, spread)


def _parsed(plan: Plan, probe: Probe, points: Float[np.ndarray, "fits rows rank"]) -> np.ndarray:
    """The words' scores. The projections that they are read from would make a checkpoint as large as a small dump."""
    scores = np.zeros((*points.shape[:2], len(WORD_SCORES)), np.float32)
    for fit, own, projected in zip(plan.fits, scores, points, strict=True):
        if np.isfinite(projected).all():
            own[: len(fit.test)] = word_scores(
                probe.traits.metric, projected[: len(fit.test)], plan.trees.take(fit.test)
            )
        else:
            own[:] = np.nan
    return scores


def finish(plan: Plan, probe: Probe, outcome: Outcome, units: Units, origin: np.ndarray) -> Outcome:
    """Back in the user's units. Blanks what was not learnt, so that a failed fit can never pass for one at chance.

    The fits with a saved role keep what makes their scores: `spread * apply(weights, x - centre) + offset`.
    """
    logits, inner_loss = outcome["logits"], outcome["inner_loss"]
    if plan.task.kind == "tree":
        logits = _parsed(plan, probe, logits)
    finite = np.isfinite(logits).all(1).reshape(*plan.learnable.shape, -1).all(-1)
    ended = np.select([~plan.learnable, ~finite], [Ending.ONE_CLASS, Ending.DIVERGED], outcome["ended"])
    sound = (ended != Ending.ONE_CLASS) & (ended != Ending.DIVERGED)
    outputs = np.repeat(sound, plan.task.classes, axis=1)
    if plan.task.kind == "regression":
        logits = logits * units.spread[:, None] + units.offset[:, None]
        inner_loss = inner_loss * units.spread**2 if probe.traits.exact else inner_loss
    saved = plan.with_role(*SAVED_ROLES)
    kept = {
        "weights": outcome["weights"],
        "centre": outcome["centre"] + origin,
        "offset": np.where(outputs, units.offset, np.nan),
        "spread": units.spread,
    }
    return {
        "logits": np.where(outputs[:, None], logits, np.nan),
        "converged": np.isin(ended, SETTLED),
        "ended": ended.astype(np.int8),
        "steps": outcome["steps"],
        "inner": outcome["inner"],
        "inner_loss": np.where(sound, inner_loss, np.nan),
        "penalty": np.where(sound, outcome["penalty"], np.nan),
        **(jax.tree.map(lambda a: a[saved], kept) if saved else {}),
    }
