"""Linear algebra and sorting as short loops, for a TPU. `linalg.py` says where each is used.

A TPU's compiler unrolls JAX's own factorisations and sorts, and can take a quarter of an hour over one. A loop here is
one small step, whatever the size, and under `vmap` all matrices take that step together.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

_SWEEPS = 12  # Jacobi's method converges quadratically, in under ten at the sizes that we use.
_TOLERANCE, _FAILED = 1e-5, 1e-2  # Of a residual, relative to the right-hand side.


def eigh(matrix: Float[Array, "n n"]) -> tuple[Array, Array]:
    """Jacobi's method. Row i of the upper half is rotated against row i of the lower, and then all change partners."""
    size, half = len(matrix), -(-len(matrix) // 2)
    identity = jnp.eye(2 * half, dtype=matrix.dtype)

    def turn(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, vectors = state
        diagonal, across = (a * identity).sum(1), (a[:half, half:] * identity[:half, :half]).sum(1)
        gap = (diagonal[half:] - diagonal[:half]) / (2 * across)
        tangent = jnp.where(across == 0, 0, jnp.where(gap < 0, -1, 1) / (jnp.abs(gap) + jnp.sqrt(1 + gap**2)))[:, None]
        cosine = lax.rsqrt(1 + tangent**2)

        def rotate(rows: Array) -> Array:
            upper, lower = (
                cosine * (rows[:half] - tangent * rows[half:]),
                cosine * (rows[half:] + tangent * rows[:half]),
            )
            moved = [lower[:1], upper[1:-1], lower[1:], upper[-1:]] if half > 1 else [lower]
            return jnp.concatenate([upper[:1], *moved])

        return rotate(rotate(a).T), rotate(vectors)

    # After each sweep every row is back in its place, so the one that makes their number even is the last.
    a, vectors = lax.fori_loop(0, _SWEEPS * (2 * half - 1), turn, (jnp.pad(matrix, (0, size % 2)), identity))
    values = (a * identity).sum(1)[:size]
    order = top(-values, size)
    return values[order], vectors[order, :size].T


def orthonormal(rows: Float[Array, "few width"]) -> Float[Array, "few width"]:
    """Gram-Schmidt, twice over. A row that lies in the span of the earlier ones may become zero."""

    def add(i: Array, basis: Array) -> Array:
        def cleaned(row: Array) -> Array:
            return row - (basis @ row) @ basis

        once = cleaned(rows[i])
        twice = cleaned(once)
        before, after = jnp.square(once).sum(), jnp.square(twice).sum()
        return basis.at[i].set(jnp.where(after > before / 4, twice * lax.rsqrt(after), 0))

    return lax.fori_loop(0, len(rows), add, jnp.zeros_like(rows))


def inverse_root(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The inverse of the Cholesky factor, by elimination beside an identity."""
    size = len(matrix)
    places = jnp.arange(size)[:, None]

    def eliminate(i: Array, both: Array) -> Array:
        unit = lax.rsqrt(both[i, i])
        row = both[i] * unit
        return jnp.where(places == i, row[None], both - jnp.where(places > i, row[:size, None], 0) * row[None])

    start = jnp.concatenate([matrix, jnp.eye(size, dtype=matrix.dtype)], axis=1)
    return lax.fori_loop(0, size, eliminate, start)[:, size:]


def solve(matrix: Float[Array, "n n"], right: Float[Array, "n columns"]) -> Float[Array, "n columns"]:
    """Gauss-Jordan elimination. It does not pivot, which a scaled positive definite matrix does not need."""
    places = jnp.arange(len(matrix))[:, None]

    def eliminate(i: Array, both: Array) -> Array:
        row = (both[i] / both[i, i])[None]
        return jnp.where(places == i, row, both - both[:, i, None] * row)

    return lax.fori_loop(0, len(matrix), eliminate, jnp.concatenate([matrix, right], axis=1))[:, len(matrix) :]


def shifted_solve(gram: Float[Array, "n n"], shift: Array, right: Float[Array, "n columns"]) -> Array:
    """Conjugate gradients on `gram + shift I`. A column that does not converge is NaN, which fails its fit."""
    unit = jnp.maximum(jnp.abs(right).max(0), 1e-30)[:, None]
    start = right.T / unit
    initial = jnp.square(start).sum(1, keepdims=True)

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, answer, residual, direction, size = state
        image, moving = direction @ gram + shift * direction, size > _TOLERANCE**2 * initial
        length = jnp.where(moving, size / (direction * image).sum(1, keepdims=True), 0)
        residual -= length * image
        new = jnp.square(residual).sum(1, keepdims=True)
        return (
            count + 1,
            answer + length * direction,
            residual,
            residual + jnp.where(moving, new / size, 0) * direction,
            new,
        )

    def unfinished(state: tuple[Array, ...]) -> Array:
        return (state[-1] > _TOLERANCE**2 * initial).any() & (state[0] < 10 * len(gram) + 500)

    state: tuple[Array, ...] = jnp.int32(0), jnp.zeros_like(start), start, start, initial
    _, answer, *_, size = lax.while_loop(unfinished, advance, state)
    return jnp.where(size <= _FAILED**2 * initial, answer * unit, jnp.nan).T


def top(values: Array, count: int) -> Int[Array, " count"]:
    """The places of the largest values, by a bitonic network. Of two that are equal, the earlier comes first."""
    levels = (len(values) - 1).bit_length()
    stages = np.array([(2 << run, 1 << gap) for run in range(levels) for gap in range(run, -1, -1)], np.int32)
    places = jnp.arange(1 << levels, dtype=jnp.int32)

    def exchange(state: tuple[Array, Array], stage: Array) -> tuple[tuple[Array, Array], None]:
        run, gap = stage
        low = places & gap == 0
        theirs = [jnp.where(low, jnp.roll(a, -gap), jnp.roll(a, gap)) for a in state]
        ahead = (state[0] > theirs[0]) | ((state[0] == theirs[0]) & (state[1] < theirs[1]))
        keep = ahead == (low == (places & run == 0))
        return (jnp.where(keep, state[0], theirs[0]), jnp.where(keep, state[1], theirs[1])), None

    padded = jnp.concatenate([values, jnp.full(len(places) - len(values), values.min())])
    return lax.scan(exchange, (padded, places), jnp.asarray(stages).reshape(-1, 2))[0][1][:count]
