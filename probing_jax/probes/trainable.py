"""The settings of the gradient trainer, and what it asks of a probe that is a Flax module."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from jaxtyping import Float

from probing_jax.errors import InputError
from probing_jax.probes.base import Cost, Probe, Shape, Traits
from probing_jax.probes.batches import (
    SCORED_AT_ONCE,
    Batches,
    Size,
    TokenBatches,
    TokenLayer,
    VectorBatches,
    WeightedLabels,
)
from probing_jax.solvers.fits import Fits, Task, Weights, row_mask
from probing_jax.solvers.losses import balanced_weights, example_loss, known
from probing_jax.solvers.preprocessing import preprocess
from probing_jax.solvers.ragged import Ragged, rooms_for
from probing_jax.solvers.salsa import salsa
from probing_jax.solvers.streams import Key, derive
from probing_jax.solvers.token_scale import SAMPLE, TokenScale, token_scale


@dataclass(frozen=True, kw_only=True)
class Trainable(Probe):
    """A Flax module with one head for all labels, trained with Optax. Each setting changes only itself.

    Attributes:
        optimizer: "adamw", or "salsa", which finds its own step size.
        learning_rate: None is 2.5 / width, and at most 0.005.
        betas: AdamW's decay rates for its two moments.
        weight_decay: as in PyTorch's AdamW, each step shrinks the weights by `learning_rate * weight_decay`. With
            None they shrink by 1 / (steps in two epochs, and at least 40) / sqrt(outputs), at any learning rate.
        schedule: "constant", or "cosine", which anneals the learning rate to zero over all `epochs`.
        epochs: the most passes over the training rows. None is five, or more where those are few steps.
        batch_size: zero takes all training rows in each step.
        drop_last: skip each epoch's short last batch, unless it is the only one.
        patience: stop after this many epochs in which the loss on the inner split has not fallen by `min_delta`. The
            inner split is then never trained on. Zero trains for all `epochs`.
        keep_best: under `patience`, return the weights with the lowest loss on the inner split, and not the last.
        validate: score the inner split, by which the best layer is chosen. Without `patience` it is held back for the
            first 60% of the epochs, scored, and then trained on.
        loss: "standard" (cross-entropy, or squared error), or "double_sigmoid", which takes probabilities for logits.
        class_weight: None; "balanced" as in scikit-learn; or "folds", which weighs positives by negatives / positives,
            averaged over the training folds, where a fold with under 5 positives counts as zero.
    """

    mixes_rows: ClassVar[bool] = False  # As in `VectorBatches`. Over tokens, such a module gets padded texts.

    optimizer: str = "adamw"
    learning_rate: float | None = None
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float | None = None
    schedule: str = "constant"
    epochs: int | None = 1000
    batch_size: int = 128
    drop_last: bool = False
    patience: int = 20
    min_delta: float = 1e-4
    keep_best: bool = True
    validate: bool = False
    loss: str = "standard"
    class_weight: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_choice("class_weight", None, "balanced", "folds")
        self._require_choice("schedule", "constant", "cosine")
        self._check_optimizer_and_loss()
        self._require_between("learning_rate", 0)
        self._require_between("weight_decay", 0, or_low=True)
        self._require_between("min_delta", 0, or_low=True)
        pair = isinstance(self.betas, tuple) and len(self.betas) == 2
        rates = pair and all(isinstance(beta, int | float) and 0 <= beta < 1 for beta in self.betas)
        self._require("betas", rates, "a tuple of two numbers from 0 to below 1")
        for setting, least in (("epochs", 1), ("batch_size", 0), ("patience", 0)):
            self._require_count(setting, least)
        for setting in ("drop_last", "keep_best", "validate"):
            self._require_choice(setting, True, False)

    def _check_optimizer_and_loss(self) -> None:
        self._require_choice("optimizer", "adamw", "salsa")
        self._require_choice("loss", "standard", "double_sigmoid")

    # What a kind of probe writes.

    def module(self, width: int, outputs: int, key: Key) -> nnx.Module:
        """The untrained module, from [rows, width] to [rows, outputs]."""
        raise NotImplementedError

    def forward(
        self, module: Any, inputs: Any, key: Key | None = None, places: Array | None = None
    ) -> Float[Array, "rows outputs"]:
        """The module on a `Part`'s inputs. `key` is for dropout, and None outside training."""
        return module(inputs)

    def weights(self, module: Any, data: Any, key: Key) -> Weights:
        """What `apply` needs to do to `x - data.centre` what the module does to a batch. `key` built the module."""
        raise NotImplementedError

    def logit_offset(self, data: Batches) -> Float[Array, " outputs"]:
        """What is added to the module's logits in training."""
        return jnp.zeros(data.task.outputs, jnp.float32)

    # What None stands for.

    def usual_learning_rate(self, size: Size) -> Array | float:
        return min(5e-3, 2.5 / size.width)

    def usual_shrinkage(self, size: Size, batches: Array, rate: Array | float) -> Array | float:
        """The share of each weight that a step takes away. Several outputs need a longer memory."""
        return 1 / (jnp.maximum(2 * batches, 40).astype(jnp.float32) * size.outputs**0.5)

    def fewest_steps(self, size: Size) -> float:
        return 300

    # What the trainer calls.

    @property
    def rows_per_step(self) -> int:
        return self.batch_size

    def batches(self, x: Any, fit: Fits) -> Batches:
        examples, width = x.shape
        train = row_mask(fit.train, examples)
        size = Size(train.sum(), width, fit.task.outputs)
        targets = WeightedLabels(fit.y, self._example_weights(fit, train), known(fit.y).sum())
        if self.traits.tokens:
            token = None if self.scaling == "none" else token_scale(x, fit.train, derive(fit.key, 2))
            texts = TokenLayer(x, token, self.mixes_rows)
            return TokenBatches(task=fit.task, targets=targets, train=fit.train, size=size, texts=texts)
        scale, shrink = None, jnp.ones(examples, jnp.float32)
        if self.centring == "own":
            fitted = preprocess(x, train, self.scaling)
            scale, shrink = fitted.scale, fitted.shrink
            targets = targets._replace(y=fitted.targets(fit.task, fit.y, train))
        return VectorBatches(
            task=fit.task,
            targets=targets,
            size=size,
            x=x,
            train=fit.train,
            scale=scale,
            shrink=shrink,
            mixes_rows=self.mixes_rows,
        )

    def make_optimizer(self, size: Size, batches: Array, steps: Array) -> optax.GradientTransformation:
        """For a training of so many `steps`, with `batches` in an epoch."""
        optimizer = self._unscheduled(size, batches)
        if self.schedule == "constant":
            return optimizer
        return optax.chain(optimizer, optax.scale_by_schedule(partial(_cosine, steps)))

    def batch_loss(self, task: Task, logits: Float[Array, "rows outputs"], targets: WeightedLabels) -> Array:
        """These rows' share of their batch's mean loss."""
        losses = self._example_loss(task, logits.T.reshape(task.labels, task.classes, -1), targets.y)
        return (targets.weights * losses).sum() / jnp.maximum(targets.total, 1)

    def _unscheduled(self, size: Size, batches: Array) -> optax.GradientTransformation:
        rate = self.learning_rate or self.usual_learning_rate(size)
        decay = self.usual_shrinkage(size, batches, rate) / rate if self.weight_decay is None else self.weight_decay
        if self.optimizer == "salsa":
            return optax.chain(salsa(), optax.add_decayed_weights(-rate * decay))
        return optax.chain(self._adam(), optax.add_decayed_weights(decay), optax.scale_by_learning_rate(rate))

    def _adam(self) -> optax.GradientTransformation:
        return optax.scale_by_adam(*self.betas)

    def _example_loss(self, task: Task, logits: Float[Array, "labels classes rows"], y: Array) -> Array:
        return example_loss(task, jax.nn.sigmoid(logits) if self.loss == "double_sigmoid" else logits, y)

    def _example_weights(self, fit: Fits, train: Array) -> Array:
        if self.class_weight == "balanced":
            return balanced_weights(fit.task, fit.y, train[None])
        if self.class_weight == "folds":
            return jnp.where(fit.y == 1, fit.positive_weight[:, None], 1)
        return jnp.ones_like(fit.y)

    # For probes that read tokens, whose scale is among their weights, as "mean" and "inverse".

    def restored(self, weights: Weights, width: int) -> tuple[Any, int]:
        """The fitted module, and its number of outputs."""
        raise NotImplementedError

    def score(self, weights: Weights, x: Ragged, rows: Array) -> Array:
        scale = TokenScale(weights["mean"], weights["inverse"]) if "mean" in weights else None
        module, outputs = self.restored(weights, x.shape[1])
        return TokenLayer(x, scale, self.mixes_rows).logits(
            lambda pack: self.forward(nnx.clone(module), pack), rows, outputs
        )

    def _tokens_held(self, shape: Shape) -> int:
        texts = max(self.rows_per_step, SCORED_AT_ONCE)
        rooms = rooms_for(texts, max(shape.tokens / shape.examples, 1), shape.longest, self.mixes_rows)
        return max(SAMPLE, *(room.tokens * (room.slots if room.padded else 1) for room in rooms))

    # What a plan asks.

    def check_task(self, kind: str) -> None:
        super().check_task(kind)
        binary_only = self.loss == "double_sigmoid" or self.class_weight == "folds"
        if (binary_only and kind != "binary") or (self.class_weight and kind == "regression"):
            raise InputError(
                f"loss={self.loss!r} with class_weight={self.class_weight!r} does not apply to {kind} "
                "targets. Use the default recipe, or --loss=standard --class_weight=none."
            )

    @property
    def centring(self) -> str:
        # A shared centre would let held-out rows change the rounding, which a long training can amplify.
        return {"centre": "dataset", "none": "none"}.get(self.scaling, "own")

    @property
    def traits(self) -> Traits:
        return Traits(
            validation=self.patience > 0 or self.validate,
            exact=False,
            optimal=False,
            fixed_steps=self.patience == 0 and self.schedule == "constant",
        )

    def tolerated_precision(self, width: int) -> str:
        """Of the products in training. A line search compares losses that differ only in their last digits."""
        return "tensorfloat32" if self.optimizer == "adamw" else "float32"

    def cost(self, shape: Shape) -> Cost:
        # Batches differ between fits, so a wide vmap shares no reads and only drives the weights out of the cache.
        return Cost(0, self.floats(shape), one_per_core=self.rows_per_step > 0)

    def floats(self, shape: Shape) -> int:
        """About how many numbers one fit holds besides the layer."""
        raise NotImplementedError


def _cosine(steps: Array, step: Array) -> Array:
    return (1 + jnp.cos(jnp.pi * step.astype(jnp.float32) / steps.astype(jnp.float32))) / 2
