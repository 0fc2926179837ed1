"""A linear head trained by gradient steps, which is what both papers call their linear probe."""

from dataclasses import dataclass

import jax.numpy as jnp
from flax import nnx
from jax import Array

from probing_jax.probes.base import Shape
from probing_jax.probes.gradient import GradientProbe
from probing_jax.solvers.fits import Weights
from probing_jax.solvers.ops import Scaling, project
from probing_jax.solvers.streams import derive, uniform


class _Head(nnx.Module):
    def __init__(self, width: int, outputs: int, bias: bool, key: Array) -> None:
        self.w = nnx.Param(uniform(derive(key, 0), (outputs, width), width**-0.5))
        self.b = nnx.Param(uniform(derive(key, 1), (outputs,), width**-0.5)) if bias else None

    def __call__(self, x: Array, scale: Scaling | None, key: Array | None) -> Array:
        weights = self.weights()
        kernel, bias = weights["kernel"], weights["bias"]
        if scale is not None:  # Scaling the weights and not `x` lets all folds share one copy of it.
            kernel, bias = scale.fold(kernel, bias)
        return project(kernel.T, x) + bias[:, None]

    def weights(self) -> Weights:
        w = self.w[...]
        return {"kernel": w.T, "bias": jnp.zeros(len(w), w.dtype) if self.b is None else self.b[...]}


@dataclass(frozen=True, kw_only=True)
class Linear(GradientProbe):
    """`x @ w + b`, or `x @ w` without `bias`, trained like the MLP. `Logistic` reaches the optimum, and sooner."""

    kind = "linear"

    bias: bool = True

    def module(self, width: int, outputs: int, key: Array) -> _Head:
        return _Head(width, outputs, self.bias, key)

    def floats(self, shape: Shape) -> tuple[int, int]:
        examples, width, outputs = shape
        copies = 2 if self.scaling == "standardise" else 0.25  # For the variances, or for the validation rows.
        return 0, int(copies * examples * width) + 8 * outputs * (examples + width)
