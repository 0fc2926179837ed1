"""How long a training runs, which rows each epoch reads, and what is measured on the way."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from probing_jax.probes.batches import Batch, Batches
from probing_jax.probes.trainable import Trainable
from probing_jax.solvers import descent
from probing_jax.solvers.descent import Batching, EarlyStopping, ModelState, Progress, Training
from probing_jax.solvers.endings import Ending
from probing_jax.solvers.fits import Fits
from probing_jax.solvers.streams import Key, derive

VALIDATE_AT = 0.6  # The share of the epochs after which the inner split is scored, and joins the training rows.
FEWEST_EPOCHS = 5


class Trained(NamedTuple):
    model: ModelState
    steps: Array
    ended: Array  # An `Ending`.
    logits: Float[Array, "inner outputs"] | None  # On the inner split, from before the model trained on it.


class Epochs(NamedTuple):
    """The length of a training. The first `held` epochs leave out the inner split, and so have fewer batches."""

    batching: Batching
    total: Array
    held: Array
    inner_batches: Array
    all_batches: Array

    @classmethod
    def of(cls, probe: Trainable, fit: Fits, data: Batches) -> "Epochs":
        batching = Batching(fit.y.shape[1], probe.rows_per_step, probe.drop_last)
        share = 1.0 if probe.patience else VALIDATE_AT if probe.traits.validation else 0.0
        inner = batching.steps_in(fit.inner)
        every = batching.steps_in(fit.train)
        per_epoch = share * inner.astype(jnp.float32) + (1 - share) * every.astype(jnp.float32)
        enough = jnp.maximum(jnp.ceil(probe.fewest_steps(data.size) / per_epoch), FEWEST_EPOCHS)
        total = jnp.float32(probe.epochs or enough)
        return cls(batching, total.astype(jnp.int32), jnp.round(share * total).astype(jnp.int32), inner, every)

    def steps(self, epochs: Array) -> Array:
        held = jnp.minimum(epochs, self.held)
        return held * self.inner_batches + (epochs - held) * self.all_batches


def early_stopping(probe: Trainable, loss: Callable[[ModelState], Array]) -> EarlyStopping | None:
    return EarlyStopping(loss, probe.patience, probe.min_delta, probe.keep_best) if probe.patience else None


def run_epochs(
    probe: Trainable,
    step: Callable[[Training, Batch, Key], Training],
    forward: Callable[[ModelState, Any], Array],
    start: Training,
    data: Batches,
    fit: Fits,
    plan: Epochs,
) -> Trained:
    """Repeats `step` from `start`, as the probe's settings say.

    Args:
        probe: the settings.
        step: one update, from a batch and a key for its dropout.
        forward: a model's logits [rows, outputs] outside training.
        start: the untrained model, and its optimiser's state.
        data: makes the batches.
        fit: the training rows, and the inner split.
        plan: how many epochs read each.
    """
    batching = plan.batching

    def mean_loss_on(rows: Array, model: ModelState) -> Array:
        logits = data.logits(partial(forward, model), rows)
        return probe.batch_loss(fit.task, logits, data.targets.take(rows))

    stopping = early_stopping(probe, partial(mean_loss_on, fit.validation))

    # The training pauses for each measurement. The stretches between are a scan, so that the step is compiled once.
    stretches = [(plan.held, fit.inner)] if probe.traits.validation else []
    if probe.traits.fixed_steps:
        late = jnp.maximum(plan.total - jnp.maximum(plan.total // 10, 1), plan.held)
        stretches.append((late, fit.train))
    if not stopping:
        stretches.append((plan.total, fit.train))

    def stretch(progress: Progress, each: tuple[Array, Array]) -> tuple[Progress, tuple[Any, Any]]:
        end, rows = each
        epoch = batching.epoch(rows, step, data, derive(fit.key, 1))
        progress = descent.train_until(end, epoch, progress, stopping)
        logits = data.logits(partial(forward, progress.model), fit.validation) if probe.traits.validation else None
        return progress, (logits, mean_loss_on(fit.train, progress.model) if probe.traits.fixed_steps else None)

    length = max(len(rows) for _, rows in stretches)
    ends = jnp.stack([end for end, _ in stretches])
    lists = jnp.stack([jnp.pad(r, (0, length - len(r)), constant_values=batching.examples) for _, r in stretches])
    first = Progress.start(start, stopping)
    last, (logits, losses) = lax.scan(stretch, first, (ends, lists))

    at_the_end: Any = Ending.SCHEDULE_DONE if probe.schedule == "cosine" else Ending.OUT_OF_STEPS
    if probe.traits.fixed_steps:  # Converged, if the last tenth of the epochs changed the training loss by under 1%.
        settled = (jnp.abs(losses[-2] - losses[-1]) <= 0.01 * losses[-1] + 1e-4) & (late < plan.total)
        at_the_end = jnp.where(settled, Ending.CONVERGED, at_the_end)
    ended = descent.ending(last, stopping, at_the_end)
    return Trained(last.model, plan.steps(last.epochs), ended, None if logits is None else logits[0])
