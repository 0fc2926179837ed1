"""A linear head trained by gradient steps, which is what both papers call their linear probe."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array

from probing_jax.probes.base import Shape
from probing_jax.probes.batches import Batches, VectorBatches
from probing_jax.probes.networks import linear
from probing_jax.probes.trainer import GradientProbe
from probing_jax.solvers.features import Dense, Scaling
from probing_jax.solvers.fits import Fits, Weights
from probing_jax.solvers.streams import Key, derive, uniform


@dataclass(frozen=True, kw_only=True)
class Linear(GradientProbe):
    """`x @ w + b`, or `x @ w` without `bias`, trained by gradient steps. `Logistic` reaches the optimum, and sooner.

    It takes the settings of `Trainable`. By default AdamW runs at a constant rate, and stops early.

    >>> import probing_jax
    >>> probe = probing_jax.Linear(bias=False, learning_rate=1e-3, epochs=100, patience=0)
    """

    kind = "linear"

    bias: bool = True

    def module(self, width: int, outputs: int, key: Key) -> nnx.Linear:
        """Starts as PyTorch's does, uniform within 1 / sqrt(width)."""
        kernel = uniform(derive(key, 0), (outputs, width), width**-0.5).T
        bias = uniform(derive(key, 1), (outputs,), width**-0.5) if self.bias else None
        return linear(kernel, bias, dot_general=_thin_product)

    def batches(self, x: Any, fit: Fits) -> Batches:
        data: Any = super().batches(x, fit)
        return data if self.batch_size or data.scale is None else _UnscaledBatches(**data.as_dict())

    def forward(self, module: Any, inputs: Any, key: Key | None = None, places: Array | None = None) -> Array:
        if not isinstance(inputs, _Unscaled):
            return module(inputs)
        kernel, offset = inputs.scale.fold(module.kernel[...], jnp.zeros(module.out_features, jnp.float32))
        logits = (_thin_product(inputs.x, kernel) + offset[None]) * inputs.shrink[:, None]
        return logits if module.bias is None else logits + module.bias[...][None]

    def weights(self, module: nnx.Linear, data: VectorBatches, key: Key) -> Weights:
        bias = jnp.zeros(module.out_features, jnp.float32) if module.bias is None else module.bias[...]
        return {"kernel": data.unprepare(module.kernel[...]), "bias": bias}

    def floats(self, shape: Shape) -> int:
        examples, width, outputs = shape
        copies = (self.centring == "own") + self.traits.validation / 4
        return int(copies * (shape.block or examples) * width) + 8 * outputs * (examples + width)


class _Unscaled(NamedTuple):
    x: Array
    scale: Scaling
    shrink: Array


class _UnscaledBatches(VectorBatches):
    """Scaling the weights and not the rows lets all folds share one product with a full batch."""

    def prepare(self, x: Array, shrink: Array) -> Any:
        return _Unscaled(x, self.scale, shrink)  # type: ignore[arg-type]


def _thin_product(x: Array, kernel: Array, *_: Any, **__: Any) -> Array:
    """Under `vmap`, the folds of a layer make one product."""
    return Dense(x).project(kernel.T).T
