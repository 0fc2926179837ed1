"""`Features` that never lie whole on a device in float32: narrow, streamed, or sharded by rows.

Each kind says how to reach its rows, and the other operations follow. Selecting and mapping only record what to do in
later passes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from probing_jax.solvers.features import Dense, Features


class InPasses(ABC):
    whole = False

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @abstractmethod
    def gather(self, rows: Int[Array, " rows"]) -> Float[Array, "rows width"]:
        """`take`, for a list without padding."""

    @abstractmethod
    def rowwise(self, function: Callable[..., Any], *arrays: Array) -> Any: ...

    @abstractmethod
    def total(self, function: Callable[..., Any], *arrays: Array) -> Any: ...

    def take(self, rows: Array | slice = slice(None)) -> Array:
        if isinstance(rows, slice):
            return self.gather(jnp.arange(*rows.indices(self.shape[0]), dtype=jnp.int32))
        return self.gather(jnp.minimum(jnp.where(rows < self.shape[0], rows, rows[:1]), self.shape[0] - 1))

    def project(self, weights: Array) -> Array:
        return self.rowwise(lambda x: Dense(x).project(weights).T).T

    def accumulate(self, values: Array) -> Array:
        return self.total(lambda x, values: Dense(x).accumulate(values.T), values.T)

    def select(self, rows: Array) -> Features:
        return Selected(self, rows)

    def mapped(self, function: Callable[..., Array], *arrays: Array) -> Features:
        return Mapped(self, function, arrays)


@dataclass(frozen=True, eq=False)
class Blocks(InPasses):
    """`count` blocks of `size` rows, which are widened one at a time.

    Attributes:
        block: the rows of the block with this number, in any dtype.
        rows: the rows with these numbers.
    """

    count: int
    size: int
    width: int
    block: Callable[[Array], Array]
    rows: Callable[[Array], Array]

    @classmethod
    def of(cls, values: Float[Array, "examples width"], size: int) -> "Blocks":
        """An array on the device. `size` divides its length."""
        count, width = len(values) // size, values.shape[1]
        return cls(count, size, width, lambda i: lax.dynamic_slice_in_dim(values, i * size, size), values.__getitem__)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.count * self.size, self.width

    def gather(self, rows: Array) -> Array:
        return self.rows(rows).astype(jnp.float32)

    def rowwise(self, function: Callable[..., Any], *arrays: Array) -> Any:
        parts = lax.map(partial(self._on_block, function), self._cut(arrays))
        return jax.tree.map(lambda a: a.reshape(self.shape[0], *a.shape[2:]), parts)

    def total(self, function: Callable[..., Any], *arrays: Array) -> Any:
        one, cut = partial(self._on_block, function), self._cut(arrays)
        zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, jax.tree.map(lambda a: a[0], cut)))
        return lax.scan(lambda so_far, part: (jax.tree.map(jnp.add, so_far, one(part)), None), zero, cut)[0]

    def _on_block(self, function: Callable[..., Any], part: tuple[Array, ...]) -> Any:
        return function(self.block(part[0]).astype(jnp.float32), *part[1:])

    def _cut(self, arrays: tuple[Array, ...]) -> tuple[Array, ...]:
        numbers = jnp.arange(self.count, dtype=jnp.int32)
        return numbers, *(a.reshape(self.count, self.size, *a.shape[1:]) for a in arrays)


@dataclass(frozen=True, eq=False)
class Sharded(InPasses):
    """Each device along a mesh axis holds `local`, its run of the rows, and has all else in common with the others."""

    local: Features
    axis: str

    @property
    def shape(self) -> tuple[int, ...]:
        return self.local.shape[0] * lax.axis_size(self.axis), self.local.shape[1]

    def gather(self, rows: Array) -> Array:
        own = rows - self._start
        mine = (own >= 0) & (own < self.local.shape[0])
        return lax.psum(jnp.where(mine[:, None], self.local.take(jnp.where(mine, own, 0)), 0), self.axis)

    def rowwise(self, function: Callable[..., Any], *arrays: Array) -> Any:
        return _no_gradient(lax.all_gather(self.local.rowwise(function, *self._own(arrays)), self.axis, tiled=True))

    def total(self, function: Callable[..., Any], *arrays: Array) -> Any:
        return _no_gradient(lax.psum(self.local.total(function, *self._own(arrays)), self.axis))

    @property
    def _start(self) -> Array:
        return lax.axis_index(self.axis) * self.local.shape[0]

    def _own(self, arrays: tuple[Array, ...]) -> list[Array]:
        return [lax.dynamic_slice_in_dim(a, self._start, self.local.shape[0]) for a in arrays]


@jax.custom_jvp
def _no_gradient(tree: Any) -> Any:
    return tree


@_no_gradient.defjvp
def _refuse_gradient(*_: Any) -> Any:
    raise TypeError("Each device would get the gradient of its own rows only. Differentiate inside the function.")


@dataclass(frozen=True, eq=False)
class Selected(InPasses):
    """Passes go over all rows of `base`, in their order, so that fits with different lists share each read."""

    base: Features
    rows: Int[Array, " rows"]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), self.base.shape[1]

    def gather(self, rows: Array) -> Array:
        return self.base.take(jnp.where(self.rows[rows] < self.base.shape[0], self.rows[rows], self.rows[:1]))

    def rowwise(self, function: Callable[..., Any], *arrays: Array) -> Any:
        results = self.base.rowwise(function, *map(self._spread, arrays))
        return jax.tree.map(lambda a: jnp.take(a, self.rows, axis=0, mode="fill", fill_value=0), results)

    def total(self, function: Callable[..., Any], *arrays: Array) -> Any:
        return self.base.total(function, *map(self._spread, arrays))

    def _spread(self, values: Array) -> Array:
        return jnp.zeros((self.base.shape[0], *values.shape[1:]), values.dtype).at[self.rows].set(values, mode="drop")


@dataclass(frozen=True, eq=False)
class Mapped(InPasses):
    base: Features
    function: Callable[..., Array]
    arrays: tuple[Array, ...]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        rows = jax.ShapeDtypeStruct(self.base.shape, jnp.float32)
        return jax.eval_shape(lambda *arguments: self.function(*arguments), rows, *self.arrays).shape

    def gather(self, rows: Array) -> Array:
        return self.function(self.base.take(rows), *(a[rows] for a in self.arrays))

    def rowwise(self, function: Callable[..., Any], *arrays: Array) -> Any:
        return self.base.rowwise(self._then(function), *self.arrays, *arrays)

    def total(self, function: Callable[..., Any], *arrays: Array) -> Any:
        return self.base.total(self._then(function), *self.arrays, *arrays)

    def _then(self, function: Callable[..., Any]) -> Callable[..., Any]:
        own = len(self.arrays)
        return lambda x, *arrays: function(self.function(x, *arrays[:own]), *arrays[own:])
