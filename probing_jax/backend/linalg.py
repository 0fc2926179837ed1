"""Every step that differs between a CPU, a GPU and a TPU. No other file factorises or sorts.

A CPU and a GPU use JAX's own routines. A TPU gets `tpu_loops.py`, which compiles far sooner there.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import linalg
from jaxtyping import Float, Int

from probing_jax.backend import tpu_loops
from probing_jax.backend.devices import platform

T = TypeVar("T")
GRAM_ROUNDING = 1e-6  # The error of a float32 Gram matrix's eigenvalues, as a share of the largest.
_CACHE, _BLOCK = 8_000_000, 1_000_000  # Numbers that a processor's last cache holds, and that are read at once beyond.


def _in_turn(routine: Callable[..., T], *matrices: Array) -> T:
    """Under `vmap`, a CPU still takes one matrix at a time.

    A batched LAPACK call hands its matrices to XLA's threads and waits. When as many calls as there are threads do so
    at once, none is left to work, and they wait for ever.
    """
    if platform() == "cpu":
        return jax.custom_batching.sequential_vmap(lambda *arrays: routine(*arrays))(*matrices)
    return routine(*matrices)


def _factorise(routine: Callable[..., T], on_tpu: Callable[..., T], *matrices: Array) -> T:
    return on_tpu(*matrices) if platform() == "tpu" else _in_turn(routine, *matrices)


def eigh(matrix: Float[Array, "n n"]) -> tuple[Float[Array, " n"], Float[Array, "n n"]]:
    """Rising eigenvalues, and their vectors as columns. A TPU is quick up to a few hundred rows."""
    return _factorise(lambda a: tuple(jnp.linalg.eigh(a)), tpu_loops.eigh, matrix)


def orthonormal(rows: Float[Array, "few width"]) -> Float[Array, "few width"]:
    """Rows that span these. Those that are not needed for that are arbitrary, or zero."""
    return _factorise(lambda a: linalg.qr(a.T, mode="economic")[0].T, tpu_loops.orthonormal, rows)


def inverse_root(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """R such that R'R is the inverse of a positive definite matrix."""

    def by_cholesky(matrix: Array) -> Array:
        identity = jnp.eye(len(matrix), dtype=matrix.dtype)
        return linalg.solve_triangular(jnp.linalg.cholesky(matrix), identity, lower=True)

    return _factorise(by_cholesky, tpu_loops.inverse_root, matrix)


def solve(matrix: Float[Array, "n n"], right: Float[Array, "n columns"]) -> Float[Array, "n columns"]:
    """For a small matrix that is positive definite, up to a scaling of its rows and columns."""
    return _factorise(linalg.solve, tpu_loops.solve, matrix, right)


def gram_matrix(x: Float[Array, "rows n"], depth: int = 2) -> Float[Array, "n n"]:
    """`x.T @ x`. XLA does not know that it is symmetric, so a CPU is spared the blocks below the diagonal."""
    if platform() != "cpu" or x.shape[1] < 384 or depth == 0:
        return x.T @ x
    left, right = jnp.split(x, [x.shape[1] // 2], axis=1)
    corner = left.T @ right
    return jnp.block([[gram_matrix(left, depth - 1), corner], [corner.T, gram_matrix(right, depth - 1)]])


def shifted_solver(gram: Float[Array, "n n"]) -> Callable[[Array, Array], Array]:
    """A function from a shift and `right` [n, columns] to about `(gram + shift I)^-1 right`.

    No shift counts as less than the Gram matrix's rounding. All shifts share one reduction to tridiagonal form, which
    takes under half as long as an eigendecomposition.
    """
    if platform() == "tpu" or len(gram) < 3:
        least = GRAM_ROUNDING * jnp.trace(gram)
        return lambda shift, right: tpu_loops.shifted_solve(gram, jnp.maximum(shift, least), right)

    def reduce(matrix: Array) -> tuple[Array, Array, Array]:
        reflectors, diagonal, beside, sizes = lax.linalg.tridiagonal(matrix)
        basis = lax.linalg.householder_product(reflectors[1:, :-1], sizes)
        return diagonal, beside, jnp.pad(basis, (1, 0)).at[0, 0].set(1)

    diagonal, beside, basis = _in_turn(reduce, gram)
    below, above = jnp.pad(beside, (1, 0)), jnp.pad(beside, (0, 1))
    least = GRAM_ROUNDING * (diagonal + jnp.abs(below) + jnp.abs(above)).max()

    def shifted_solve(shift: Array, right: Array) -> Array:
        shifted = diagonal + jnp.maximum(shift, least)
        return (_in_turn(lax.linalg.tridiagonal_solve, below, shifted, above, (right.T @ basis).T).T @ basis.T).T

    return shifted_solve


def top(values: Array, count: int) -> Int[Array, " count"]:
    """The places of the `count` largest values, the largest first. Of two that are equal, the earlier comes first."""
    return tpu_loops.top(values, count) if platform() == "tpu" else lax.top_k(values, count)[1]


def where_wanted(function: Callable[..., Array], wanted: Array, otherwise: Array, *arguments: Array) -> Array:
    """`vmap(function)(*arguments)`, where a result that is not `wanted` may be `otherwise`. A CPU skips those."""

    def if_wanted(each: tuple[Array, ...]) -> Array:
        return lax.cond(each[0], lambda: function(*each[1:]), lambda: otherwise)

    return lax.map(if_wanted, (wanted, *arguments)) if platform() == "cpu" else jax.vmap(function)(*arguments)


def total_in_cache(x: Any, function: Callable[..., T], *arrays: Array) -> T:
    """`Features.total`, for a function that reads its rows twice. A CPU then fetches them from memory only once."""
    examples, width = x.shape
    if platform() != "cpu" or not x.whole or examples * width <= _CACHE:
        return x.total(function, *arrays)
    count = -(-examples * width // _BLOCK)
    size = -(-examples // count)

    def block(first: Array) -> T:
        start = jnp.minimum(first, examples - size)  # The last overlaps the one before, and blanks those rows.
        rows, *parts = (lax.dynamic_slice_in_dim(a, start, size) for a in (x.take(), *arrays))
        new = start + jnp.arange(size) >= first
        return function(rows, *(jnp.where(new.reshape(-1, *[1] * (a.ndim - 1)), a, 0) for a in parts))

    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(block, jnp.int32(0)))
    return lax.fori_loop(0, count, lambda i, so_far: jax.tree.map(jnp.add, so_far, block(i * size)), zero)
