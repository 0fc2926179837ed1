"""A probe with one hidden layer."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from probing_jax.errors import InputError
from probing_jax.probes.base import Layers, Probe, Shape, Traits
from probing_jax.probes.batches import Batches, Size, VectorBatches, WhitenedBatches
from probing_jax.probes.logistic import Logistic
from probing_jax.probes.networks import TwoLayerNetwork, first_layer_product, linear, pytorch_init
from probing_jax.probes.ridge import Ridge
from probing_jax.probes.trainer import GradientProbe
from probing_jax.solvers.fits import Fits, Task, Weights
from probing_jax.solvers.streams import Key, derive
from probing_jax.solvers.whitening import NARROW

_RATE = 1e-2
_SHORTEST_MEMORY = 15.0  # Steps.


@dataclass(frozen=True)
class MLP(GradientProbe):
    """A ReLU layer, dropout, and a linear head, beside a linear skip path.

    The defaults train it briefly, and so that it cannot miss a linear concept. It takes the settings of
    `Trainable`, and each changes only itself.

    Attributes:
        hidden: its units; zero for as many as the activations are wide.
        whiten: scale the top principal components down for the training and, up to width 128, the weakest up.
        linear_skip: mix in `Logistic()`, or `Ridge()` for regression, as far as the inner split favours it. It is
            stored as one hidden unit for each output, and those count among `hidden` if they are at most a quarter.
        init: "pytorch", or "small": the first layer starts ten times smaller, and the logits at the class priors.
        head_rate: the head's learning rate under AdamW, as a share of `learning_rate`.
        learning_rate: None is 0.01, and less with under two rows for each feature.
        weight_decay: with None, each step shrinks the weights by a share that grows with width / rows, up to 1 / 15.
        epochs: None is five, or enough for 120 steps; 400 up to width 128, and up to twice that for several outputs.

    >>> import probing_jax
    >>> probing_jax.MLP(batch_size=128) == probing_jax.MLP()
    True
    >>> longer = probing_jax.MLP(512, dropout=0.1, epochs=50)
    """

    kind = "mlp"

    hidden: int = 256
    _: KW_ONLY
    dropout: float = 0.0
    whiten: bool = True
    linear_skip: bool = True
    init: str = "small"
    head_rate: float = 0.1
    betas: tuple[float, float] = (0.65, 0.99)
    schedule: str = "cosine"
    epochs: int | None = None
    drop_last: bool = True
    patience: int = 0
    validate: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(getattr(type(self), name) is not getattr(MLP, name) for name in ("module", "forward", "apply")):
            raise InputError(f"{type(self).__name__} changes the MLP's network. Give its builder to Custom instead.")
        self._require_count("hidden", 0)
        self._require_between("dropout", 0, 1, or_low=True)
        self._require_between("head_rate", 0)
        self._require_choice("init", "small", "pytorch")
        self._require_choice("whiten", True, False)
        self._require_choice("linear_skip", True, False)

    def module(self, width: int, outputs: int, key: Key) -> TwoLayerNetwork:
        units = self._trained_units(width, outputs)
        hidden_kernel, hidden_bias = pytorch_init(width, units, derive(key, 0))
        kernel, bias = pytorch_init(units, outputs, derive(key, 1))
        if self.init == "small":
            hidden_kernel = 0.1 * hidden_kernel
            bias = jnp.zeros_like(bias)
        hidden = linear(hidden_kernel, hidden_bias, dot_general=first_layer_product)
        return TwoLayerNetwork(hidden, linear(kernel, bias), self.dropout)

    def forward(self, module: Any, inputs: Array, key: Key | None = None, places: Array | None = None) -> Array:
        return module(inputs, key, places)

    def batches(self, x: Any, fit: Fits) -> Batches:
        data: Any = super().batches(x, fit)
        return WhitenedBatches.of(data) if self.whiten else data

    def logit_offset(self, data: Batches) -> Array:
        """The priors stand outside the module, where weight decay cannot reach them."""
        return data.prior_logits() if self.init == "small" else super().logit_offset(data)

    def weights(self, module: Any, data: VectorBatches, key: Key) -> Weights:
        return {
            "hidden_kernel": data.unprepare(module.hidden.kernel[...]),
            "hidden_bias": module.hidden.bias[...],
            "kernel": module.head.kernel[...],
            "bias": module.head.bias[...] + self.logit_offset(data),
        }

    def skip_path(self, task: Task) -> Probe | None:
        """The linear probe that `train/linear_skip.py` fits beside the network, and mixes with it."""
        if not self.linear_skip:
            return None
        if task.kind == "regression":
            return Ridge(scaling=self.scaling, pooling=self.pooling)
        class_weight = "balanced" if self.class_weight else None
        return Logistic(scaling=self.scaling, pooling=self.pooling, class_weight=class_weight)

    def apply(self, weights: Weights, x: Array) -> Array:
        hidden, head = self.as_layers(weights)
        return TwoLayerNetwork(linear(*hidden), linear(*head))(x)

    def as_layers(self, weights: Weights) -> Layers:
        return [(weights["hidden_kernel"], weights["hidden_bias"]), (weights["kernel"], weights["bias"])]

    def usual_learning_rate(self, size: Size) -> Array:
        return _RATE * jnp.minimum(1, self._memory(size) / _SHORTEST_MEMORY)

    def usual_shrinkage(self, size: Size, batches: Array, rate: Array | float) -> Array:
        return 1 / jnp.maximum(self._memory(size), _SHORTEST_MEMORY)

    def fewest_steps(self, size: Size) -> float:
        return (400 if size.width <= NARROW else 120) * min(size.outputs**0.5, 2)

    @property
    def traits(self) -> Traits:
        usual = super().traits
        return replace(usual, linear=False, validation=usual.validation or self.linear_skip)

    def tolerated_precision(self, width: int) -> str:
        """Whitened rows have no loud direction whose rounding would drown the others. Narrow ones gain little."""
        coarse = self.whiten and width > NARROW and self.optimizer == "adamw"
        return "bfloat16" if coarse else super().tolerated_precision(width)

    def floats(self, shape: Shape) -> int:
        examples, width, outputs = shape
        units = self._trained_units(width, outputs)
        copies = 4 if self.whiten else self.centring == "own"
        rows = (shape.block or examples) * (copies * width + units * (1 if self.batch_size else 4))
        states = 5 + 4 * (self.patience > 0) + 6 * (self.optimizer == "salsa")  # Gradients, moments and trials.
        return rows + examples * (16 + 8 * outputs) + states * units * (width + outputs)

    def _trained_units(self, width: int, outputs: int) -> int:
        hidden = self.hidden or width
        return hidden - outputs if self.linear_skip and 4 * outputs <= hidden else hidden

    def _memory(self, size: Size) -> Array:
        """The steps in which weight decay forgets, before its lower bound.

        Decay that grows with width over rows acts as a fixed penalty would, and lets the network find a few useful
        directions before it memorises the rest. It goes by the default number of steps, whatever that is set to.
        """
        steps = jnp.maximum(self.fewest_steps(size), 5 * size.rows / 128)
        return steps * size.rows / (16 * size.width) * size.outputs**0.5

    def _adam(self) -> optax.GradientTransformation:
        def in_head(params: Any) -> Any:
            return jax.tree.map_with_path(lambda path, _: path[0].key == "head", params)

        return optax.chain(super()._adam(), optax.masked(optax.scale(self.head_rate), in_head))
