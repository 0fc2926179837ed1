"""A probe with one hidden layer."""

import math
from dataclasses import KW_ONLY, dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from probing_jax.probes.base import Shape
from probing_jax.probes.gradient import GradientProbe, uniform
from probing_jax.solvers.fits import Weights
from probing_jax.solvers.ops import Scaling


class _Network(nnx.Module):
    def __init__(self, width: int, hidden: int, outputs: int, dropout: float, key: Array) -> None:
        rngs = nnx.Rngs(key)
        self.hidden = nnx.Linear(width, hidden, kernel_init=uniform(width), bias_init=uniform(width), rngs=rngs)
        self.output = nnx.Linear(hidden, outputs, kernel_init=uniform(hidden), bias_init=uniform(hidden), rngs=rngs)
        self.dropout = dropout

    def __call__(self, x: Array, scale: Scaling | None, key: Array | None) -> Array:
        hidden = jax.nn.relu(self.hidden(x if scale is None else scale(x)))
        if self.dropout and key is not None:
            kept = _random_bits(key, hidden.shape) >= jnp.uint32(self.dropout * 2**32)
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
        activations = examples * (width + hidden * (1 if self.batch_size else 4) + 6 * outputs)
        return 0, activations + 8 * hidden * (width + outputs)


def _random_bits(key: Array, shape: tuple[int, ...]) -> Array:
    """MurmurHash3's finaliser over a counter. Dropout by JAX's own generator takes an eighth of a step on a CPU."""
    bits = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    for word in jax.random.key_data(key):
        bits = (bits ^ word ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
        bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
