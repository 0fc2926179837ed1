"""The settings and the objective of probes that are trained by gradient steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array

from probing_jax.errors import InputError
from probing_jax.probes.base import Probe
from probing_jax.solvers import descent
from probing_jax.solvers.fits import Fits, Fitted, first_layer, row_mask, take_labels, take_rows
from probing_jax.solvers.losses import balanced_weights, example_loss, known, mean_loss
from probing_jax.solvers.ops import batched, scaling
from probing_jax.solvers.salsa import salsa
from probing_jax.solvers.streams import derive


@dataclass(frozen=True, kw_only=True)
class GradientProbe(Probe):
    """One head for all labels, trained with Optax.

    Attributes:
        scaling: "standardise" by the training rows; "centre" each dataset, held-out rows included, on its own mean;
            or "none".
        optimizer: "adamw", or "salsa", which finds its own step size and takes only the weight decay's rate from
            `learning_rate`.
        learning_rate: by default 2.5 / width, and at most 0.005.
        weight_decay: by default such that the weights forget in two epochs, and in no fewer than 40 steps. Decay this
            strong is what lets an MLP find a few useful dimensions among many before it memorises the rest.
            Several outputs need more memory, and lengthen it by the square root of their number.
        epochs: the most passes over the training rows.
        batch_size: zero takes all training rows in each step.
        patience: stop after this many epochs in which the loss on the inner split has not fallen by `min_delta`.
            Zero trains for all `epochs`, on all training rows.
        keep_best: return the weights with the lowest loss on the inner split, not the last.
        loss: "standard" (cross-entropy, or squared error), or "double_sigmoid", which takes probabilities for logits.
        class_weight: None; "balanced" as in scikit-learn; or "folds", which weighs positives by negatives / positives,
            averaged over the training folds, where a fold with under 5 positives counts as zero.
    """

    exact = False
    optimal = False

    scaling: str = "standardise"
    optimizer: str = "adamw"
    learning_rate: float | None = None
    weight_decay: float | None = None
    epochs: int = 1000
    batch_size: int = 128
    patience: int = 20
    min_delta: float = 1e-4
    keep_best: bool = True
    loss: str = "standard"
    class_weight: str | None = None

    def __post_init__(self) -> None:
        self._require_choice("scaling", "standardise", "centre", "none")
        self._require_choice("optimizer", "adamw", "salsa")
        self._require_choice("loss", "standard", "double_sigmoid")
        self._require_choice("class_weight", None, "balanced", "folds")
        if self.learning_rate is not None:
            self._require_between("learning_rate", 0)
        if self.weight_decay is not None:
            self._require_between("weight_decay", 0, or_low=True)
        self._require_between("min_delta", 0, or_low=True)
        for setting, least in (("epochs", 1), ("batch_size", 0), ("patience", 0)):
            self._require_count(setting, least)

    def module(self, width: int, outputs: int, key: Array) -> Any:
        """A Flax module with `__call__(x, scale, key) -> [outputs, examples]` and `weights()`.

        Weights and biases start as PyTorch's do, uniform within 1 / sqrt(inputs).
        """
        raise NotImplementedError

    def check_task(self, kind: str) -> None:
        super().check_task(kind)
        binary_only = self.loss == "double_sigmoid" or self.class_weight == "folds"
        if (binary_only and kind != "binary") or (self.class_weight and kind == "regression"):
            raise InputError(
                f"loss={self.loss!r} with class_weight={self.class_weight!r} does not apply to {kind} targets. "
                "Use the default recipe, or --loss=standard --class_weight=none."
            )

    @property
    def centring(self) -> str:
        # A shared centre would let held-out rows change the rounding, which a long training can amplify.
        return {"standardise": "own", "centre": "dataset", "none": "none"}[self.scaling]

    @property
    def needs_validation(self) -> bool:
        return self.patience > 0

    @property
    def fixed_steps(self) -> bool:
        return self.patience == 0

    @property
    def one_per_core(self) -> bool:
        # Batches differ between fits, so a wide vmap shares no reads and only drives the weights out of the cache.
        return self.batch_size > 0

    @classmethod
    def fit_layer(cls, probes: Sequence[Self], x: Array, fits: Fits) -> list[Fitted]:
        return [batched(lambda fit: probes[0]._fit_one(x, fit), fits)] * len(probes)

    def _optimizer(self, width: int, outputs: int, batches: Array | int) -> optax.GradientTransformation:
        rate = self.learning_rate or min(5e-3, 2.5 / width)
        memory = jnp.float32(jnp.maximum(2 * batches, 40)) * outputs**0.5
        decay = 1 / (rate * memory) if self.weight_decay is None else self.weight_decay
        if self.optimizer == "adamw":
            return optax.adamw(rate, weight_decay=decay)
        return optax.chain(salsa(), optax.add_decayed_weights(-rate * decay))

    def _fit_one(self, x: Array, fit: Fits) -> Fitted:
        task, (examples, width) = fit.task, x.shape
        train = row_mask(fit.train, examples)
        scale = None
        if self.scaling == "standardise":
            origin = x[fit.train[0]]
            scale = scaling(x - origin[None], train)
            scale = scale._replace(mean=scale.mean + origin)
        rows = fit.inner if self.patience else fit.train
        y, offset, spread = _standardise_targets(fit, train)
        weight, counted = self._example_weights(fit, train), row_mask(rows, examples)[None] * known(y)

        def logits(model: Any, batch: Array | None, key: Array | None) -> Array:
            flat = model(x if batch is None else take_rows(x, batch), scale, key)
            return flat.reshape(task.labels, task.classes, -1)

        def loss(model: Any, batch: Array | None, key: Array | None) -> Array:
            z = logits(model, batch, key)
            z = jax.nn.sigmoid(z) if self.loss == "double_sigmoid" else z
            labels = y if batch is None else take_labels(y, batch)
            mask = counted if batch is None else known(labels)
            weights = mask * (weight if batch is None else jnp.take(weight, batch, axis=1, mode="clip"))
            return (weights * example_loss(task, z, labels)).sum() / jnp.maximum(mask.sum(), 1)

        batches = -(-(rows < examples).sum(dtype=jnp.int32) // self.batch_size) if self.batch_size else 1
        init_key, train_key = derive(fit.key, 0), derive(fit.key, 1)
        model, optimizer = self.module(width, task.outputs, init_key), self._optimizer(width, task.outputs, batches)
        epoch = descent.epoch_function(loss, optimizer, rows, examples, self.batch_size, train_key)
        start = model, optimizer.init(model)
        inner_loss = undefined = jnp.full(task.labels, jnp.nan, jnp.float32)
        if self.patience:
            trained = descent.train_until_stale(
                self.epochs,
                epoch,
                start,
                lambda model: loss(model, fit.validation, None),
                patience=self.patience,
                min_delta=self.min_delta,
                keep_best=self.keep_best,
            )
            labels = take_labels(y, fit.validation)
            inner_loss = mean_loss(task, logits(trained.model, fit.validation, None), labels, known(labels))
        else:
            trained = descent.train_for(self.epochs, epoch, start, lambda model: loss(model, None, None))

        weights = trained.model.weights()
        if scale is not None:
            kernel = first_layer(weights)[0]
            weights.update({kernel: weights[kernel] * scale.inverse[:, None], "centre": scale.mean})
        if task.kind == "regression":
            weights.update(kernel=weights["kernel"] * spread[None], bias=weights["bias"] * spread + offset)
        converged, steps = (jnp.full(task.labels, value) for value in (trained.converged, trained.epochs * batches))
        return Fitted(weights, converged, steps, inner_loss, undefined)

    def _example_weights(self, fit: Fits, train: Array) -> Array:
        if self.class_weight == "balanced":
            return balanced_weights(fit.task, fit.y, train[None])
        if self.class_weight == "folds":
            return jnp.where(fit.y == 1, fit.positive_weight[:, None], 1)
        return jnp.ones_like(fit.y)


def _standardise_targets(fit: Fits, train: Array) -> tuple[Array, Array, Array]:
    """Regression targets in units of their training rows, so that one learning rate serves all; classes as they are."""
    if fit.task.kind != "regression":
        return fit.y, jnp.float32(0), jnp.float32(1)
    seen = jnp.where(train[None] > 0, fit.y, jnp.nan)
    offset, spread = jnp.nan_to_num(jnp.nanmean(seen, axis=1)), jnp.nanstd(seen, axis=1)
    spread = jnp.where(spread > 0, spread, 1)
    return (fit.y - offset[:, None]) / spread[:, None], offset, spread
