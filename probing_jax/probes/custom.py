"""A user's own Flax NNX module as a probe."""

import hashlib
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from probing_jax.errors import InputError
from probing_jax.probes.base import Shape
from probing_jax.probes.gradient import GradientProbe
from probing_jax.solvers.descent import Model, Training, split, step
from probing_jax.solvers.features import Dense, Features, Scaling
from probing_jax.solvers.fits import Task, Weights
from probing_jax.solvers.losses import one_hot
from probing_jax.solvers.streams import uniform

Builder = Callable[[int, int, nnx.Rngs], nnx.Module]
_STORED = nnx.All(nnx.Variable, nnx.Not(nnx.Any(nnx.RngState, nnx.Intermediate)))  # The builder makes the rest again.
_ROWS = 13  # Of a batch that is only traced. A prime, so that it is seldom also the number of outputs.


@dataclass(frozen=True)
class Custom(GradientProbe, by_name=False):
    """Any Flax NNX module from [batch, width] to [batch, outputs], batched over layers, folds and seeds.

    Dropout and normalisation layers are in training mode for gradient steps, and in evaluation mode otherwise. It takes
    the training settings of `MLP`; by default it reads standardised features, and stops early on the inner split.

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
    linear = False

    builder: Builder
    _: KW_ONLY
    optimizer: str | optax.GradientTransformation | None = None  # type: ignore[assignment]
    loss: str | Callable[[Array, Array], Array] | None = None  # type: ignore[assignment]

    def _check_optimizer_and_loss(self) -> None:
        function = callable(self.builder) and not isinstance(self.builder, nnx.Module)
        self._require("builder", function, "a function that makes the module from (width, outputs, rngs)")
        if not hasattr(self.optimizer, "update"):
            self._require(
                "optimizer", self.optimizer in (None, "adamw", "salsa"), "'adamw', 'salsa' or as in optax.sgd(0.1)"
            )
        elif self.learning_rate is not None or self.weight_decay is not None:
            raise InputError("An Optax optimizer has its own learning_rate and weight_decay. Give them to it alone.")
        if not callable(self.loss):
            self._require_choice("loss", "standard", "double_sigmoid")

    def module(self, width: int, outputs: int, key: Array) -> nnx.Module:
        module = self.builder(width, outputs, nnx.Rngs(jax.random.wrap_key_data(key, impl="threefry2x32")))
        if not isinstance(module, nnx.Module):
            raise InputError(f"its builder must return a flax.nnx.Module, and not a {type(module).__name__}")
        return module

    def run(self, module: Any, x: Features, scale: Scaling | None, key: Array | None) -> Array:
        (module.eval if key is None else module.train)()  # Its dropout draws from the keys that it was built with.
        logits = module(x.take() if scale is None else scale(x.take()))
        nnx.pop(module, nnx.Intermediate)
        return logits.astype(jnp.float32).T

    def weights(self, module: Any, scale: Scaling | None, key: Array, width: int) -> Weights:
        """With the key that built it, and its answers to some fixed inputs, by which a builder is known again."""
        state = {_name(path): leaf[...] for path, leaf in nnx.to_flat_state(nnx.state(module, _STORED))}
        with jax.default_matmul_precision("float32"):
            answers = self.run(module, Dense(_questions(width)), None, None).T
        stored = {"module": state, "key": key, "answers": answers}
        return stored if scale is None else stored | {"inverse": scale.inverse}

    def apply(self, weights: Weights, x: Array) -> Array:
        module = self.module(x.shape[1], weights["answers"].shape[1], jnp.asarray(weights["key"], jnp.uint32))
        flat, stored = nnx.to_flat_state(nnx.state(module, _STORED)), weights["module"]
        if {_name(path): leaf.shape for path, leaf in flat} != {name: a.shape for name, a in stored.items()}:
            raise InputError("its weights have other names or shapes than those that were fitted")
        arrays = [(path, jnp.asarray(stored[_name(path)], leaf.dtype)) for path, leaf in flat]
        nnx.update(module, nnx.from_flat_state(arrays))
        x = x * weights["inverse"][None] if "inverse" in weights else x
        return self.run(module, Dense(jnp.asarray(x, jnp.float32)), None, None).T

    def check_fitted(self, weights: Weights, width: int) -> None:
        """Refuses a builder that gives these weights another forward pass than they were trained in."""
        plain = {name: value for name, value in weights.items() if name != "inverse"}
        with self._blamed("is not the network that was saved", "Give the builder that the run used."):
            with jax.default_matmul_precision("float32"):
                gap = jnp.abs(self.apply(plain, _questions(width)) - weights["answers"]).max()
            if gap > 1e-3 * (1 + jnp.abs(weights["answers"]).max()):
                raise InputError(f"with the same weights, its logits differ by {gap:.2g}")

    def identity(self, width: int, task: Task) -> str:
        """Functions have no stable name, so what they compute stands for them. Tracing it also checks them."""

        def trial(key: Array, x: Array, y: Array) -> Any:
            graph, start = split(self.module(width, task.outputs, key))

            def loss(model: Model, _: None, key: Array | None) -> tuple[Array, Any]:
                module = nnx.merge(graph, *model, copy=True)
                if (z := self.run(module, Dense(x), None, key)).shape != (task.outputs, _ROWS):
                    raise InputError(f"for {list(x.shape)} it gives {list(z.T.shape)}, not {[_ROWS, task.outputs]}")
                losses = self._example_loss(task, z.reshape(task.labels, task.classes, -1), y)
                return losses.mean(), split(module)[1].state

            optimizer = self._optimizer(width, task.outputs, 1)
            state = optimizer.init(start.params)
            trained = step(loss, optimizer, Training(start, state), None, key)
            return trained, loss(trained.model, None, None)[0]

        shapes = [((2,), jnp.uint32), ((_ROWS, width), jnp.float32), ((task.labels, _ROWS), jnp.float32)]
        with self._blamed("cannot be trained", "Its module must map [batch, width] to [batch, outputs]."):
            arguments = [jax.ShapeDtypeStruct(*shape) for shape in shapes]
            text, again = (jax.jit(partial(trial)).lower(*arguments).as_text() for _ in range(2))
        if text != again:
            raise InputError(
                f"The builder of the {self.name or self.kind} probe makes another network each time, so it would not "
                "be scored as it was trained. Draw its random numbers from rngs."
            )
        functions = {"optimizer": "adamw", "loss": "standard", "builder": object}
        settings = GradientProbe.identity(replace(self, **functions), width, task)  # type: ignore[arg-type]
        return settings.replace(repr(object), hashlib.sha256(text.encode()).hexdigest()[:16])

    def floats(self, shape: Shape) -> tuple[int, int]:
        examples, width, outputs = shape

        def forward(key: Array, x: Array) -> Any:
            module = self.module(width, outputs, key)
            return nnx.state(module, nnx.Param), self.run(module, Dense(x), None, None)

        def trace(rows: int) -> Any:
            shapes = jax.ShapeDtypeStruct((2,), jnp.uint32), jax.ShapeDtypeStruct((rows, width), jnp.float32)
            with self._blamed("cannot be run", "Its module must map [batch, width] to [batch, outputs]."):
                return jax.make_jaxpr(forward)(*shapes)

        few, more = trace(2), trace(3)
        parameters = sum(math.prod(array.shape) for array in few.out_avals)
        small, large = (sum(math.prod(v.aval.shape) for e in t.eqns for v in e.outvars) for t in (few, more))
        # A gradient keeps every intermediate of a batch. Scoring lets go of most, and the compiler fuses others.
        rows = max(2 * (self.settings.batch_size or examples), examples // 4)
        return 0, 2 * examples * width + 10 * parameters + rows * (large - small)

    def _optimizer(self, width: int, outputs: int, batches: Array | int) -> optax.GradientTransformation:
        if not isinstance(self.optimizer, str | None):
            return self.optimizer
        decay = 0.01 if self.weight_decay is None else self.weight_decay
        usual = replace(self, learning_rate=self.learning_rate or 1e-3, weight_decay=decay)
        return GradientProbe._optimizer(usual, width, outputs, batches)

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

    def _rows_to_read(self, batch: Array | None, rows: Array, examples: int) -> tuple[Array | None, Array | None]:
        """A module may mix the rows of a batch. So it never reads a held-out one, and padding repeats all evenly."""
        batch = rows if batch is None else batch
        place, count = jnp.arange(len(batch)), jnp.maximum((batch < examples).sum(), 1)
        repeat = (place - count).astype(jnp.float32) * (count / jnp.maximum(len(batch) - count, 1)).astype(jnp.float32)
        return batch, batch[jnp.where(place < count, place, repeat.astype(jnp.int32))]

    @contextmanager
    def _blamed(self, problem: str, advice: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The user's code, which may raise anything.
            cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {str(error)[:400]}"
            raise InputError(f"The {self.name or self.kind} probe {problem}: {cause}. {advice}") from error


def _questions(width: int) -> Array:
    return uniform(jnp.zeros(2, jnp.uint32), (8, width), 2.0)


def _name(path: tuple[Any, ...]) -> str:
    return "-".join(map(str, path))
