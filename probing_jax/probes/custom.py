"""A user's own Flax NNX module as a probe."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from probing_jax.errors import InputError
from probing_jax.probes.base import Probe, Shape, Traits
from probing_jax.probes.batches import Part, Size, WeightedLabels
from probing_jax.probes.introspection import Builder, as_texts, questions, sizes, stored_state, takes_mask
from probing_jax.probes.trainer import GradientProbe, Learner
from probing_jax.solvers.descent import Training, split
from probing_jax.solvers.features import Dense
from probing_jax.solvers.fits import Task, Weights
from probing_jax.solvers.losses import one_hot
from probing_jax.solvers.ops import in_float32
from probing_jax.solvers.ragged import SHORTEST, Ragged
from probing_jax.solvers.streams import Key

_ROWS = 13  # Of a batch that is only traced. A prime, so that it is seldom also the number of outputs.


@dataclass(frozen=True)
class Custom(GradientProbe, by_name=False):
    """Any Flax NNX module from [batch, width] to [batch, outputs], batched over layers, folds and seeds.

    Dropout and normalisation layers are in training mode for gradient steps, and in evaluation mode otherwise. It takes
    the settings of `Trainable`; by default it reads standardised features, and stops early on the inner split.

    A module that takes `(x, mask)` reads tokens: `x` is [batch, tokens, width], and `mask` is True on the real ones,
    which come first. Its batches have 32 texts unless `batch_size` is given, and reach it in parts of similar length.

    Attributes:
        builder: makes the module from `(width, outputs, rngs)`. `load_probe` needs it again, since no code is saved.
        optimizer: "adamw" (at a `learning_rate` of 0.001 and a `weight_decay` of 0.01, unless given), "salsa", or any
            Optax optimiser.
        loss: also a function of `(logits, targets)`, as Optax's are. Targets have the shape of the logits, so classes
            are one-hot, or indices for a loss that takes only those. Yes and no are 1 and 0, and regression
            targets are standardised.

    >>> import probing_jax
    >>> from flax import nnx
    >>> def deep(width, outputs, rngs):
    ...     return nnx.Sequential(nnx.Linear(width, 32, rngs=rngs), nnx.gelu, nnx.Linear(32, outputs, rngs=rngs))
    >>> probe = probing_jax.Custom(deep, name="deep", learning_rate=3e-3)
    """

    kind = "custom"
    mixes_rows = True

    builder: Builder
    _: KW_ONLY
    optimizer: str | optax.GradientTransformation = "adamw"  # type: ignore[assignment]
    loss: str | Callable[[Array, Array], Array] = "standard"  # type: ignore[assignment]
    batch_size: int | None = None  # type: ignore[assignment]

    def _check_optimizer_and_loss(self) -> None:
        function = callable(self.builder) and not isinstance(self.builder, nnx.Module)
        self._require("builder", function, "a function that makes the module from (width, outputs, rngs)")
        if not hasattr(self.optimizer, "update"):
            self._require("optimizer", self.optimizer in ("adamw", "salsa"), "'adamw', 'salsa' or as in optax.sgd(0.1)")
        elif self.learning_rate is not None or self.weight_decay is not None:
            raise InputError("An Optax optimizer has its own learning_rate and weight_decay. Give them to it alone.")
        if not callable(self.loss):
            self._require_choice("loss", "standard", "double_sigmoid")
        if self.scaling == "centre" and self.traits.tokens:
            self._require_choice("scaling", "robust", "standardise", "none")

    @cached_property
    def traits(self) -> Traits:
        return replace(super().traits, tokens=takes_mask(self.builder), linear=False, pads=False)

    @property
    def rows_per_step(self) -> int:
        return (32 if self.traits.tokens else 128) if self.batch_size is None else self.batch_size

    def module(self, width: int, outputs: int, key: Array) -> nnx.Module:
        module = self.builder(width, outputs, nnx.Rngs(jax.random.wrap_key_data(key, impl="threefry2x32")))
        if not isinstance(module, nnx.Module):
            raise InputError(f"its builder must return a flax.nnx.Module, and not a {type(module).__name__}")
        return module

    def forward(self, module: Any, inputs: Any, key: Key | None = None, places: Array | None = None) -> Array:
        (module.eval if key is None else module.train)()  # Its dropout draws from the keys that it was built with.
        logits = module(*inputs) if self.traits.tokens else module(inputs)
        nnx.pop(module, nnx.Intermediate)
        return logits.astype(jnp.float32)

    def weights(self, module: Any, data: Any, key: Key) -> Weights:
        """With the key that built it, and its answers to some fixed inputs, by which a builder is known again."""
        state = {name: leaf[...] for name, (_, leaf) in stored_state(module).items()}
        stored = {"module": state, "key": key, "answers": self._answers(module, data.size.width)}
        if self.traits.tokens:
            return stored | data.texts.scale_weights
        return stored if data.scale is None else stored | {"inverse": data.scale.inverse}

    def usual_learning_rate(self, size: Size) -> float:
        return 1e-3

    def usual_shrinkage(self, size: Size, batches: Array, rate: Array | float) -> Array | float:
        return 0.01 * rate

    def restored(self, weights: Weights, width: int) -> tuple[nnx.Module, int]:
        outputs, stored = weights["answers"].shape[1], weights["module"]
        module = self.module(width, outputs, jnp.asarray(weights["key"], jnp.uint32))
        state = stored_state(module)
        if {name: leaf.shape for name, (_, leaf) in state.items()} != {name: a.shape for name, a in stored.items()}:
            raise InputError("its weights have other names or shapes than those that were fitted")
        arrays = [(path, jnp.asarray(stored[name], leaf.dtype)) for name, (path, leaf) in state.items()]
        nnx.update(module, nnx.from_flat_state(arrays))
        return module, outputs

    def apply(self, weights: Weights, x: Array) -> Array:
        if self.traits.tokens:  # Each row as a text of one token.
            offsets = jnp.arange(len(x) + 1, dtype=jnp.int32)
            return self.score(weights, Ragged(Dense(jnp.asarray(x, jnp.float32)), offsets, 1), offsets[:-1])
        x = x * weights["inverse"][None] if "inverse" in weights else x
        return self.forward(self.restored(weights, x.shape[1])[0], jnp.asarray(x, jnp.float32))

    def check_fitted(self, weights: Weights, width: int) -> None:
        """Refuses a builder that gives these weights another forward pass than they were trained in."""
        with self._blamed("is not the network that was saved", "Give the builder that the run used."):
            if gap := _gap(self._answers(self.restored(weights, width)[0], width), weights["answers"]):
                raise InputError(f"with the same weights, its logits differ by {gap:.2g}")

    def identity(self, width: int, task: Task) -> str:
        """Functions have no stable name, so what they compute stands for them. Tracing it also checks them."""

        def trial(key: Array, x: Array, y: Array) -> Any:
            module = self.module(width, task.outputs, key)
            if (shape := self.forward(nnx.clone(module), self._made_up(x), key).shape) != (_ROWS, task.outputs):
                raise InputError(f"for a batch of {_ROWS} it gives {list(shape)}, not {[_ROWS, task.outputs]}")
            graph, start = split(module)
            optimizer = self._unscheduled(Size(jnp.float32(_ROWS), width, task.outputs), jnp.int32(1))
            learner = Learner(self, task, graph, jnp.zeros(task.outputs, jnp.float32), optimizer)
            part = Part(self._made_up(x), WeightedLabels(y, jnp.ones_like(y), jnp.float32(y.size)))
            training = Training(start, optimizer.init(start.params))
            training = learner.step(training, lambda function, state: function(state, part), key)
            return training, learner.logits(training.model, part.inputs)

        shapes = [((2,), jnp.uint32), ((_ROWS, width), jnp.float32), ((task.labels, _ROWS), jnp.float32)]
        with self._blamed("cannot be trained"):
            arguments = [jax.ShapeDtypeStruct(*shape) for shape in shapes]
            text, again = (jax.jit(partial(trial)).lower(*arguments).as_text() for _ in range(2))
        if text != again:
            raise InputError(
                f"The builder of the {self.name or self.kind} probe makes another network each time, so it would not "
                "be scored as it was trained. Draw its random numbers from rngs."
            )
        if self.traits.tokens:
            self._check_padding(width, task.outputs)
        functions: dict[str, Any] = {"optimizer": "adamw", "loss": "standard", "builder": object}
        settings = Probe.identity(replace(self, batch_size=self.rows_per_step, **functions), width, task)
        return settings.replace(repr(object), hashlib.sha256(text.encode()).hexdigest()[:16])

    def floats(self, shape: Shape) -> int:
        examples, width, outputs = shape

        def forward(key: Array, x: Array) -> Any:
            module = self.module(width, outputs, key)
            return nnx.state(module, nnx.Param), self.forward(module, self._made_up(x))

        with self._blamed("cannot be run"):
            parameters, each_row = sizes(forward, width)
        if self.traits.tokens:
            return 10 * parameters + self._tokens_held(shape) * (width + each_row // SHORTEST)
        # A gradient keeps every intermediate of a batch. Scoring lets go of most, and the compiler fuses others.
        rows = max(2 * (self.rows_per_step or examples), examples // 4)
        return 2 * examples * width + 10 * parameters + rows * each_row

    @in_float32
    def _answers(self, module: Any, width: int) -> Array:
        return self.forward(module, self._made_up(questions(width)))

    def _made_up(self, rows: Array) -> Any:
        """Inputs to try the module out on. Over tokens, they are texts that are made of the rows."""
        return as_texts(rows) if self.traits.tokens else rows

    def _check_padding(self, width: int, outputs: int) -> None:
        """Or a text's score would depend on the texts beside it."""

        def both(key: Array) -> list[Array]:
            module = self.module(width, outputs, key)
            return [self.forward(module, as_texts(questions(width), padding)) for padding in (0, 5)]

        with self._blamed("cannot be trained", "It must take any number of tokens, and ignore those off the mask."):
            if gap := _gap(*in_float32(jax.jit(both))(jnp.zeros(2, jnp.uint32))):
                raise InputError(f"more padding changes its logits by {gap:.2g}")

    def _unscheduled(self, size: Size, batches: Array) -> optax.GradientTransformation:
        return super()._unscheduled(size, batches) if isinstance(self.optimizer, str) else self.optimizer

    def _example_loss(self, task: Task, logits: Array, y: Array) -> Array:
        if not callable(self.loss):
            return super()._example_loss(task, logits, y)
        loss, z, targets = self.loss, logits.reshape(task.outputs, -1).T, jnp.nan_to_num(y).T
        if task.kind == "multiclass":
            try:
                jax.eval_shape(loss, z, targets := one_hot(task, y[0]).T)
            except (TypeError, ValueError):
                targets = jnp.nan_to_num(y[0]).astype(jnp.int32)
        # A row at a time, so that padding can be left out of a loss that takes its own mean.
        values = jax.vmap(lambda z, target: loss(z[None], target[None]).ravel())(z, targets)
        if values.shape[1] == task.labels:
            return values.T
        if task.missing and task.labels > 1:
            raise InputError("some labels are missing, so its loss must give one value for each example and label")
        return jnp.broadcast_to(values.mean(1)[None], y.shape)

    @contextmanager
    def _blamed(self, problem: str, advice: str = "") -> Iterator[None]:
        inputs = "(x [batch, tokens, width], mask [batch, tokens])" if self.traits.tokens else "[batch, width]"
        advice = advice or f"Its module must map {inputs} to [batch, outputs]."
        try:
            yield
        except Exception as error:  # The user's code, which may raise anything.
            cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {str(error)[:400]}"
            raise InputError(f"The {self.name or self.kind} probe {problem}: {cause}. {advice}") from error


def _gap(found: Array, expected: Array) -> float:
    """The largest difference, or zero if rounding explains it."""
    gap = float(np.abs(np.subtract(found, expected)).max())
    return gap if gap > 1e-3 * (1 + np.abs(expected).max()) else 0
