"""The loop over epochs, as one loop on the device: shuffling, the inner split, and early stopping."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array, lax
from jaxtyping import Int

from probing_jax.backend.linalg import top
from probing_jax.solvers.endings import Ending
from probing_jax.solvers.ops import select
from probing_jax.solvers.streams import Key, bits, derive

RowList = Int[Array, " rows"]
"""Examples by their number, padded at the end with the number of examples."""


class ModelState(NamedTuple):
    params: Any
    state: Any  # What training changes without a gradient, such as a normalisation's running means.


def split(module: nnx.Module) -> tuple[Any, ModelState]:
    parts: Any = nnx.split(module, nnx.Param, ...)
    return parts[0], ModelState(*parts[1:])


class Training(NamedTuple):
    model: ModelState
    optimizer: optax.OptState


Epoch = Callable[[Array, Training], Training]
"""From the epoch's number and the training before it, to the training after it."""


class Batching(NamedTuple):
    """How an epoch is cut up, as in PyTorch's `DataLoader`. A `size` of zero makes one batch of all rows."""

    examples: int
    size: int
    drop_last: bool

    def steps_in(self, rows: RowList) -> Array:
        """The steps in an epoch."""
        if not self.size:
            return jnp.int32(1)
        real = (rows < self.examples).sum(dtype=jnp.int32)
        return jnp.maximum(real // self.size, 1) if self.drop_last else -(-real // self.size)

    def epoch(self, rows: RowList, step: Callable[[Training, Any, Key], Training], data: Any, key: Key) -> Epoch:
        """One pass over `rows`. `data` makes the batches that `step` takes."""
        if not self.size:
            everything = data.full_batch(rows)
            return lambda index, training: step(training, everything, derive(key, index))
        padded = jnp.pad(rows, (0, -len(rows) % self.size), constant_values=self.examples)

        def in_batches(index: Array, training: Training) -> Training:
            batches = shuffled(padded, self.examples, derive(key, 2 * index)).reshape(-1, self.size)
            dropout_key = derive(key, 2 * index + 1)

            def advance(i: Array, training: Training) -> Training:
                return step(training, data.batch(batches[i]), derive(dropout_key, i))

            return lax.fori_loop(0, self.steps_in(rows), advance, training)

        return in_batches


def shuffled(rows: RowList, examples: int, key: Key) -> RowList:
    """The rows in an order that does not depend on their padding, and so not on the other fits."""
    return rows[top(jnp.where(rows < examples, ~(bits(key, rows.shape) >> 1), 0), len(rows))]


class EarlyStopping(NamedTuple):
    """Stops after `patience` epochs in which `loss` has not fallen by `min_delta`."""

    loss: Callable[[ModelState], Array]
    patience: int
    min_delta: float
    keep_best: bool


class Progress(NamedTuple):
    """A training between two epochs. The fields after `epochs` change only under early stopping."""

    training: Training
    epochs: Array
    best: ModelState | None
    loss: Array
    lowest: Array
    reference: Array  # The loss at the last gain of `min_delta`.
    stale: Array  # Epochs since then.

    @classmethod
    def start(cls, training: Training, stopping: EarlyStopping | None) -> "Progress":
        best = training.model if stopping and stopping.keep_best else None
        infinity = jnp.float32(jnp.inf)
        return cls(training, jnp.int32(0), best, jnp.float32(0), infinity, infinity, jnp.int32(0))

    @property
    def model(self) -> ModelState:
        """The one to keep, if training ends here."""
        return self.training.model if self.best is None else self.best


def train_until(end: Array, epoch: Epoch, progress: Progress, stopping: EarlyStopping | None) -> Progress:
    """Goes on until `end` epochs are done in all, or `stopping` ends the training."""

    def unfinished(now: Progress) -> Array:
        hopeful = (now.stale < stopping.patience) & jnp.isfinite(now.loss) if stopping else True
        return (now.epochs < end) & hopeful

    def advance(now: Progress) -> Progress:
        now = now._replace(training=epoch(now.epochs, now.training), epochs=now.epochs + 1)
        if not stopping:
            return now
        loss = stopping.loss(now.training.model)
        gained = loss < now.reference - stopping.min_delta
        return now._replace(
            best=select(loss < now.lowest, now.training.model, now.best) if stopping.keep_best else None,
            loss=loss,
            lowest=jnp.where(loss < now.lowest, loss, now.lowest),
            reference=jnp.where(gained, loss, now.reference),
            stale=jnp.where(gained, 0, now.stale + 1),
        )

    return lax.while_loop(unfinished, advance, progress)


def ending(end: Progress, stopping: EarlyStopping | None, otherwise: Array | Ending) -> Array:
    """Why the training ended: `otherwise`, unless it diverged or stopped early."""
    if not stopping:
        return jnp.where(_is_finite(end.training), otherwise, Ending.DIVERGED)
    diverged = ~(jnp.isfinite(end.lowest) & _is_finite(end.training.optimizer))
    return jnp.select(
        [diverged, ~jnp.isfinite(end.loss), end.stale >= stopping.patience],
        [Ending.DIVERGED, Ending.STALLED, Ending.STOPPED_EARLY],
        otherwise,
    )


def _is_finite(tree: Any) -> Array:
    """Once Adam's moments overflow, the weights stand still, and would pass for a probe that has converged."""
    # Optimisers such as L-BFGS keep an infinite scalar to say that they have no value yet.
    arrays = [leaf for leaf in jax.tree.leaves(tree) if leaf.ndim and jnp.issubdtype(leaf.dtype, jnp.floating)]
    return jnp.array([True, *(jnp.isfinite(leaf).all() for leaf in arrays)]).all()
