"""A probe with one hidden layer."""

from dataclasses import KW_ONLY, dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from probing_jax.probes.base import Shape
from probing_jax.probes.gradient import GradientProbe
from probing_jax.solvers.fits import Weights
from probing_jax.solvers.ops import Scaling
from probing_jax.solvers.streams import bits, derive, uniform


class _Dense(nnx.Module):
    def __init__(self, inputs: int, outputs: int, key: Array) -> None:
        self.kernel = nnx.Param(uniform(derive(key, 0), (inputs, outputs), inputs**-0.5))
        self.bias = nnx.Param(uniform(derive(key, 1), (outputs,), inputs**-0.5))

    def __call__(self, x: Array) -> Array:
        return x @ self.kernel[...] + self.bias[...][None]


class _Network(nnx.Module):
    def __init__(self, width: int, hidden: int, outputs: int, dropout: float, key: Array) -> None:
        self.hidden, self.output = _Dense(width, hidden, derive(key, 0)), _Dense(hidden, outputs, derive(key, 1))
        self.dropout = dropout

    def __call__(self, x: Array, scale: Scaling | None, key: Array | None) -> Array:
        hidden = jax.nn.relu(self.hidden(x if scale is None else scale(x)))
        if self.dropout and key is not None:
            kept = bits(key, hidden.shape) >= jnp.uint32(self.dropout * 2**32)
            hidden = jnp.where(kept, hidden / (1 - self.dropout), 0)
        return self.output(hidden).T

    def weights(self) -> Weights:
        layers = {"hidden_": self.hidden, "": self.output}
        return {f"{name}{part}": getattr(layers[name], part)[...] for name in layers for part in ("kernel", "bias")}


@dataclass(frozen=True)
class MLP(GradientProbe):
    """A ReLU layer of `hidden` units (zero: as many as the activations are wide), `dropout`, and a linear layer.

    The training settings are keywords: `scaling`, `optimizer`, `learning_rate`, `weight_decay`, `epochs`,
    `batch_size`, `patience`, `min_delta`, `keep_best`, `loss` and `class_weight`.
    """

    kind = "mlp"
    linear = False

    hidden: int = 256
    _: KW_ONLY
    dropout: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_count("hidden", 0)
        self._require_between("dropout", 0, 1, or_low=True)

    def module(self, width: int, outputs: int, key: Array) -> _Network:
        return _Network(width, self.hidden or width, outputs, self.dropout, key)

    def floats(self, shape: Shape) -> tuple[int, int]:
        examples, width, outputs = shape
        hidden = self.hidden or width
        activations = examples * (2 * width + hidden * (1 if self.batch_size else 4) + 6 * outputs)
        return 0, activations + 8 * hidden * (width + outputs)
