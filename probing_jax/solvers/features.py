"""The few operations through which solvers reach a layer's activations.

A tuned kernel, a narrow dtype, a stream from disk or a sum over shards of rows belongs behind them, and nowhere else.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from probing_jax.backend.devices import platform

# Beyond spreads this large or small, products with gradients leave float32's range. Dead units of real models do.
_RANGE = 1e25
_THIN = 64  # Rows of a left factor.


class Scaling(NamedTuple):
    """Standardises features as `(x - mean) * inverse`. `inverse` is zero where a feature is constant."""

    mean: Float[Array, "... width"]
    inverse: Float[Array, "... width"]

    @classmethod
    def of(cls, mean: Array, deviation: Array) -> "Scaling":
        constant = deviation <= 1e-5 * jnp.abs(mean) + 1 / _RANGE  # The first is the rounding of the mean.
        # A feature that is too large must fail the fit, and not pass for one without information.
        return cls(mean, jnp.where(constant, 0, jnp.where(deviation > _RANGE, jnp.nan, 1 / deviation)))

    def __call__(self, x: Float[Array, "rows width"]) -> Float[Array, "rows width"]:
        return (x - self.mean[None]) * self.inverse[None]

    def fold(self, kernel: Float[Array, "width outputs"], bias: Float[Array, " outputs"]) -> tuple[Array, Array]:
        """The kernel and bias that give on raw features what these give on standardised ones."""
        kernel = kernel * self.inverse[:, None]
        return kernel, bias - self.mean @ kernel


class Features(Protocol):
    """One layer, [examples, width], which all fits share. It may hold rows that no fit names.

    A `function` below gets a block of rows in float32, and the same rows of each of `arrays`, whose first axis is the
    examples. It must treat each row by itself. The result for a list's padding is arbitrary: give it no weight.
    Take gradients inside a `function`, and not through a pass.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def whole(self) -> bool:
        """Whether there is room to `take` all rows. If not, every other operation but `take` is a pass over them."""

    def take(self, rows: Int[Array, " rows"] | slice = ...) -> Float[Array, "rows width"]:
        """A copy of some rows. Padding repeats the first, so that no row from outside the list is read."""

    def project(self, weights: Float[Array, "few width"]) -> Float[Array, "few examples"]:
        """`weights @ x.T`. Under `vmap`, fits on one layer make one product."""

    def accumulate(self, values: Float[Array, "few examples"]) -> Float[Array, "few width"]:
        """`values @ x`, the transpose of `project`."""

    def rowwise(self, function: Callable[..., Any], *arrays: Array) -> Any:
        """What `function` gives for each row: a tree of narrow arrays, with the examples first."""

    def total(self, function: Callable[..., Any], *arrays: Array) -> Any:
        """The sum over blocks of what `function` gives. A row whose `arrays` are all zero must add nothing to it."""

    def select(self, rows: Int[Array, " rows"]) -> "Features":
        """These rows, which are distinct apart from their padding. Only a `whole` layer makes a copy."""

    def mapped(self, function: Callable[..., Array], *arrays: Array) -> "Features":
        """The rows that `function` makes of these. Only a `whole` layer stores them."""


class Dense(NamedTuple):
    """`Features` that lie whole on one device, in float32."""

    values: Float[Array, "examples width"]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def whole(self) -> bool:
        return True

    def take(self, rows: Array | slice = slice(None)) -> Array:
        return self.values[rows if isinstance(rows, slice) else jnp.where(rows < len(self.values), rows, rows[:1])]

    def project(self, weights: Array) -> Array:
        return _project(weights, self.values)

    def accumulate(self, values: Array) -> Array:
        return _weighted_sums(values, self.values)

    def rowwise(self, function: Callable[..., Any], *arrays: Array) -> Any:
        return function(self.values, *arrays)

    def total(self, function: Callable[..., Any], *arrays: Array) -> Any:
        return function(self.values, *arrays)

    def select(self, rows: Array) -> "Dense":
        return Dense(self.take(rows))

    def mapped(self, function: Callable[..., Array], *arrays: Array) -> "Dense":
        return Dense(function(self.values, *arrays))


@jax.custom_batching.custom_vmap
def _thin_product(weights: Array, x: Array) -> Array:
    if len(weights) >= x.shape[1]:  # Not thin at all, and transposing so many results would cost more than they do.
        return weights @ x.T
    padded = jnp.pad(weights, ((0, -len(weights) % 8), (0, 0)))  # Whole vector registers are faster than parts of one.
    return lax.optimization_barrier(x @ padded.T).T[: len(weights)]


@_thin_product.def_vmap
def _batch_thin_product(size: int, is_batched: list[bool], weights: Array, x: Array) -> tuple[Array, bool]:
    if is_batched[1]:
        return (weights if is_batched[0] else weights[None]) @ x.swapaxes(1, 2), True
    return _thin_product(weights.reshape(-1, x.shape[1]), x).reshape(size, -1, len(x)), True


@jax.custom_batching.custom_vmap
def _weighted_sums(values: Array, x: Array) -> Array:
    if platform() != "cpu" or not 1 < len(values) < _THIN:
        return values @ x
    # A transposed left factor goes to Eigen, which takes a thin one twice as fast as YNNPACK does.
    return lax.optimization_barrier(values.T).T @ x


@_weighted_sums.def_vmap
def _batch_weighted_sums(size: int, is_batched: list[bool], values: Array, x: Array) -> tuple[Array, bool]:
    if is_batched[1]:
        return (values if is_batched[0] else values[None]) @ x, True
    return _weighted_sums(values.reshape(-1, len(x)), x).reshape(size, -1, x.shape[1]), True


@jax.custom_vjp
def _project(weights: Array, x: Array) -> Array:
    """On a CPU, XLA's own layout for a thin product and its gradient is up to five times slower.

    Taking them as `x @ weights.T` and `residuals @ x` reads `x` in the order in which it is stored.
    """
    return _thin_product(weights, x)


_project.defvjp(lambda weights, x: (_project(weights, x), x), lambda x, cotangent: (_weighted_sums(cotangent, x), None))
