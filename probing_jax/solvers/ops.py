"""Batching, and the array operations that every solver shares."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

T = TypeVar("T")


def in_float32(function: Callable[..., T]) -> Callable[..., T]:
    """For the steps around a training that need every digit, whatever precision the training is given."""

    @wraps(function)
    def exact(*arguments: Any) -> T:
        with jax.default_matmul_precision("float32"):
            return function(*arguments)

    return exact


def batched(function: Callable[..., T], *arguments: Any) -> T:
    """`vmap(function)(*arguments)`. A batch of one is unwrapped, which spares its loops all masking."""
    if len(jax.tree.leaves(arguments)[0]) > 1:
        return jax.vmap(function)(*arguments)
    return add_axis(function(*first(arguments)))


def column_sums(values: Float[Array, "rows width"]) -> Float[Array, " width"]:
    """`values.sum(0)`, which is slow on a CPU. A product alone would have to store all values first."""
    fewer = values.reshape(math.gcd(len(values), 8), -1, values.shape[1]).sum(0)
    return jnp.matmul(jnp.ones(len(fewer), values.dtype), fewer, precision="highest")


def add_axis(tree: T) -> T:
    return jax.tree.map(lambda a: a[None], tree)


def first(tree: T) -> T:
    return jax.tree.map(lambda a: a[0], tree)


def select(condition: Array, new: T, old: T) -> T:
    """`where` over two trees, with the condition's axes leading."""

    def choose(a: Array, b: Array) -> Array:
        return jnp.where(condition.reshape(condition.shape + (1,) * (a.ndim - condition.ndim)), a, b)

    return jax.tree.map(choose, new, old)
