"""Whole trainings as single loops on the device, for one model. The trainer adds the axes of layers and fits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from probing_jax.solvers.ops import select
from probing_jax.solvers.streams import bits, derive

# The loss of a model on a padded list of rows (None: on all training rows), with a dropout key (None: no dropout).
Loss = Callable[[Any, Array | None, Array | None], Array]
Training = tuple[Any, optax.OptState]
Epoch = Callable[[Array, Training], Training]


class Trained(NamedTuple):
    model: Any
    converged: Array
    epochs: Array


def epoch_function(
    loss: Loss, optimizer: optax.GradientTransformation, rows: Array, examples: int, batch_size: int, key: Array
) -> Epoch:
    """One pass over `rows`, in shuffled batches, or as one batch if `batch_size` is zero.

    Neither the order nor the number of steps depends on the padding of `rows`, and so not on the other fits.
    """
    optimizer = optax.with_extra_args_support(optimizer)

    def step(training: Training, batch: Array | None, key: Array) -> Training:
        model, state = training
        value, grads = jax.value_and_grad(loss)(model, batch, key)
        updates, state = optimizer.update(grads, state, model, value=value, value_fn=lambda m: loss(m, batch, key))
        return optax.apply_updates(model, updates), state

    def whole(index: Array, training: Training) -> Training:
        return step(training, None, derive(key, index))

    def in_batches(index: Array, training: Training) -> Training:
        order_key, dropout_key = derive(key, 2 * index), derive(key, 2 * index + 1)
        padded = jnp.pad(rows, (0, -len(rows) % batch_size), constant_values=examples)
        draws = bits(order_key, padded.shape) >> 1
        batches = lax.sort_key_val(jnp.where(padded < examples, draws, jnp.uint32(2**31)), padded)[1]
        batches = batches.reshape(-1, batch_size)
        count = (batches[:, 0] < examples).sum(dtype=jnp.int32)
        return lax.fori_loop(0, count, lambda i, t: step(t, batches[i], derive(dropout_key, i)), training)

    return in_batches if batch_size else whole


def train_for(epochs: int, epoch: Epoch, training: Training, training_loss: Callable[[Any], Array]) -> Trained:
    """A set number of epochs. Converged means that the last tenth of them changed the training loss by under 1%."""

    def phase(training: Training, bounds: Array) -> tuple[Training, Array]:
        training = lax.fori_loop(bounds[0], bounds[1], epoch, training)
        return training, training_loss(training[0])

    late = epochs - max(1, epochs // 10)
    (model, state), (before, after) = lax.scan(phase, training, jnp.array([[0, late], [late, epochs]], jnp.int32))
    return Trained(
        _unless_failed(_finite(state), model), jnp.abs(before - after) <= 0.01 * after + 1e-4, jnp.int32(epochs)
    )


def train_until_stale(
    epochs: int,
    epoch: Epoch,
    training: Training,
    validation_loss: Callable[[Any], Array],
    *,
    patience: int,
    min_delta: float,
    keep_best: bool,
) -> Trained:
    """Stops after `patience` epochs without a gain of `min_delta`, which counts as converged, or at `epochs`."""

    def advance(state: _Stopping) -> _Stopping:
        training = epoch(state.epochs, state.training)
        loss = validation_loss(training[0])
        gained, lowest = loss < state.reference - min_delta, loss < state.lowest
        return _Stopping(
            training,
            best=select(lowest, training[0], state.best) if keep_best else None,
            lowest=jnp.where(lowest, loss, state.lowest),
            reference=jnp.where(gained, loss, state.reference),
            stale=jnp.where(gained, 0, state.stale + 1),
            epochs=state.epochs + 1,
            finite=jnp.isfinite(loss),
        )

    def unfinished(state: _Stopping) -> Array:
        return (state.epochs < epochs) & (state.stale < patience) & state.finite

    infinity, zero = jnp.float32(jnp.inf), jnp.int32(0)
    start = _Stopping(training, training[0] if keep_best else None, infinity, infinity, zero, zero, jnp.array(True))
    end = lax.while_loop(unfinished, advance, start)
    model, state = end.training
    model = _unless_failed(jnp.isfinite(end.lowest) & _finite(state), end.best if keep_best else model)
    return Trained(model, (end.stale >= patience) & end.finite, end.epochs)


def _finite(state: optax.OptState) -> Array:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state)]).all()


def _unless_failed(sound: Array, model: Any) -> Any:
    """Once Adam's moments overflow, the weights stand still, and would pass for a probe that has converged."""
    return jax.tree.map(lambda weights: jnp.where(sound, weights, jnp.nan), model)


class _Stopping(NamedTuple):
    training: Training
    best: Any
    lowest: Array
    reference: Array  # The loss at the last gain of `min_delta`.
    stale: Array
    epochs: Array
    finite: Array
