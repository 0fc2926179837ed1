"""Array operations that every solver shares."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


class Scaling(NamedTuple):
    """Standardises features as `(x - mean) * inverse`. `inverse` is zero where a feature is constant."""

    mean: Array
    inverse: Array

    def __call__(self, x: Array) -> Array:
        return (x - self.mean[None]) * self.inverse[None]

    def fold(self, kernel: Array, bias: Array) -> tuple[Array, Array]:
        """The kernel [width, outputs] and bias that give on raw features what these give on standardised ones."""
        kernel = kernel * self.inverse[:, None]
        return kernel, bias - self.mean @ kernel


def scaling(x: Array, mask: Array) -> Scaling:
    """The mean and spread of the rows of `x` under each mask [..., examples].

    Two passes, because E[x^2] - E[x]^2 has no digits left in float32 when the rows lie far from the origin.
    """

    def one(mask: Array) -> Scaling:
        count = jnp.maximum(mask.sum(), 1)
        mean = mask @ x / count
        deviation = jnp.sqrt(mask @ jnp.square(x - mean[None]) / count)
        constant = deviation <= 1e-5 * jnp.abs(mean)  # That much is the rounding of the mean.
        # A variance that overflows must fail the fit, and not pass for a feature without information.
        return Scaling(mean, jnp.where(constant, 0, jnp.where(jnp.isinf(deviation), jnp.nan, 1 / deviation)))

    if mask.ndim == 1:
        return one(mask)
    flat = lax.map(one, mask.reshape(-1, len(x)))  # In turn: each pass takes as much memory as `x`.
    return jax.tree.map(lambda a: a.reshape(*mask.shape[:-1], -1), flat)


def typical_row(x: Array) -> Array:
    """A median over a sample of rows. Subtracting it removes offsets that would use up float32's digits."""
    sample = x[:: max(1, len(x) // 15)]
    return jnp.sort(sample, axis=0)[len(sample) // 2]


@jax.custom_batching.custom_vmap
def _thin_product(weights: Array, x: Array) -> Array:
    padded = jnp.pad(weights, ((0, -len(weights) % 8), (0, 0)))  # Whole vector registers are faster than parts of one.
    return lax.optimization_barrier(x @ padded.T).T[: len(weights)]


@_thin_product.def_vmap
def _batch_thin_product(size: int, is_batched: list[bool], weights: Array, x: Array) -> tuple[Array, bool]:
    if is_batched[1]:
        return (weights if is_batched[0] else weights[None]) @ x.swapaxes(1, 2), True
    return _thin_product(weights.reshape(-1, x.shape[1]), x).reshape(size, -1, len(x)), True


@jax.custom_vjp
def project(weights: Array, x: Array) -> Array:
    """`weights @ x.T` for a few rows of weights and a constant `x`. Under `vmap`, fits on one `x` make one product.

    On a CPU, XLA's own layout for these thin products and their gradient is up to five times slower. Taking the
    product as `x @ weights.T`, and its gradient as `residuals @ x`, reads `x` in the order in which it is stored.
    """
    return _thin_product(weights, x)


project.defvjp(lambda weights, x: (project(weights, x), x), lambda x, cotangent: (cotangent @ x, None))


def batched(function: Callable[..., Any], *arguments: Any) -> Any:
    """`vmap(function)(*arguments)`. A batch of one is unwrapped, which spares its loops all masking."""
    if len(jax.tree.leaves(arguments)[0]) > 1:
        return jax.vmap(function)(*arguments)
    return add_axis(function(*jax.tree.map(lambda a: a[0], arguments)))


def add_axis(tree: Any) -> Any:
    return jax.tree.map(lambda a: a[None], tree)


def select(condition: Array, new: Any, old: Any) -> Any:
    """`where` over two trees, with the condition's axes leading."""
    return jax.tree.map(lambda a, b: jnp.where(expand(condition, a.ndim), a, b), new, old)


def expand(a: Array, ndim: int) -> Array:
    """Appends axes of length one."""
    return a.reshape(a.shape + (1,) * (ndim - a.ndim))
