"""The one gradient trainer: a Flax module, a loss and an Optax step, mapped over folds.

`train/program.py` maps `fit_layer` over layers in the same way. All that differs between the default MLP, the papers'
recipes, the sequence probes and a user's network is a setting or a method of `Trainable`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from jaxtyping import Float

from probing_jax.probes.batches import Batch, Batches, Part
from probing_jax.probes.epochs import Epochs, Trained, run_epochs
from probing_jax.probes.trainable import Trainable
from probing_jax.solvers import descent
from probing_jax.solvers.descent import ModelState, Training
from probing_jax.solvers.fits import Fits, Fitted, Task, Weights
from probing_jax.solvers.losses import known, mean_loss
from probing_jax.solvers.ops import batched
from probing_jax.solvers.streams import Key, derive


@dataclass(frozen=True, kw_only=True)
class GradientProbe(Trainable):
    """The base of `MLP`, `Linear`, `Custom` and the sequence probes."""

    @classmethod
    def fit_layer(cls, probes: Sequence[Self], x: Any, fits: Fits) -> list[Fitted]:
        """`x` is one layer, as `Features` or `Ragged`. `batched` is `jax.vmap`, over the folds and seeds of `fits`."""
        return [batched(partial(train, probes[0], x), fits)] * len(probes)


def train(probe: Trainable, x: Any, fit: Fits) -> Fitted:
    """Minimises the probe's `batch_loss` by gradient steps: one module, on one fold of one layer.

    Args:
        probe: the module and the settings of its training.
        x: the layer, as `Features` [examples, width] or as `Ragged` tokens.
        fit: its rows and targets [labels, examples], without an axis of fits.
    """
    data = probe.batches(x, fit)
    epochs = Epochs.of(probe, fit, data)
    graph, model = descent.split(probe.module(x.shape[1], fit.task.outputs, derive(fit.key, 0)))
    optimizer = probe.make_optimizer(data.size, epochs.all_batches, epochs.steps(epochs.total))
    learner = Learner(probe, fit.task, graph, probe.logit_offset(data), optimizer)

    start = Training(model, optimizer.init(model.params))
    trained = run_epochs(probe, learner.step, learner.logits, start, data, fit, epochs)

    weights = probe.weights(nnx.merge(graph, *trained.model), data, derive(fit.key, 0))
    return _fitted(fit, weights, trained, data)


class Learner(NamedTuple):
    """A module's structure, with its loss and its optimiser. `offset` [outputs] is added to its logits."""

    probe: Trainable
    task: Task
    graph: nnx.GraphDef
    offset: Array
    optimizer: optax.GradientTransformation

    def loss(self, params: Any, state: Any, part: Part, key: Key) -> tuple[Array, Any]:
        """This part's share of its batch's mean loss, and the module's new state."""
        module = nnx.merge(self.graph, params, state, copy=True)
        logits = self.probe.forward(module, part.inputs, key, part.places) + self.offset[None]
        return self.probe.batch_loss(self.task, logits, part.targets), descent.split(module)[1].state

    def step(self, training: Training, batch: Batch, key: Key) -> Training:
        """One update. A batch sums what it is given over its parts, which is gradient accumulation."""
        params, state = training.model

        def gradient(params: Any, state: Any, part: Part) -> tuple[Any, Any]:
            (value, state), grads = jax.value_and_grad(self.loss, has_aux=True)(params, state, part, key)
            return (value, grads), state

        (value, grads), new_state = batch(partial(gradient, params), state)
        value_fn = _with_gradient(
            lambda at: batch(partial(self.loss, at, key=key), state)[0],
            lambda at: batch(partial(gradient, at), state)[0],
        )
        updates, optimizer_state = optax.with_extra_args_support(self.optimizer).update(
            grads, training.optimizer, params, value=value, grad=grads, value_fn=value_fn
        )
        return Training(ModelState(optax.apply_updates(params, updates), new_state), optimizer_state)

    def logits(self, model: ModelState, inputs: Any) -> Float[Array, "rows outputs"]:
        """In evaluation mode."""
        return self.probe.forward(nnx.merge(self.graph, *model, copy=True), inputs) + self.offset[None]


def _fitted(fit: Fits, weights: Weights, trained: Trained, data: Batches) -> Fitted:
    task, logits = fit.task, trained.logits
    inner_loss = undefined = jnp.full(task.labels, jnp.nan, jnp.float32)
    inner = None
    if logits is not None:
        y, row_weights, _ = data.targets.take(fit.validation)
        inner_loss = mean_loss(task, logits.T.reshape(task.labels, task.classes, -1), y, known(y))
        inner = {"logits": logits, "y": y, "weights": row_weights, "prior": data.prior_logits()}
    ended = jnp.full(task.labels, trained.ended, jnp.int32)
    steps = jnp.full(task.labels, trained.steps, jnp.int32)
    return Fitted(weights, ended, steps, inner_loss, undefined, data.centre, inner)


def _with_gradient(value: Any, value_and_grad: Any) -> Any:
    """`value`, for line searches that differentiate it. JAX cannot, since the number of a batch's parts is data."""

    def jvp(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Array, Array]:
        result, grads = value_and_grad(*primals)
        return result, optax.tree.vdot(grads, *tangents)

    function = jax.custom_jvp(value)
    function.defjvp(jvp)
    return function
