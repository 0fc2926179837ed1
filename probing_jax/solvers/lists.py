"""Passes over a short list of rows. They read those rows alone, where `select` goes through the whole layer."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from probing_jax.solvers.blocks import Blocks
from probing_jax.solvers.features import Dense, Features

AT_ONCE = 256


def listed(x: Features, rows: Int[Array, " rows"]) -> Features:
    """For a list whose length is a multiple of `AT_ONCE`. Only a `whole` layer makes a copy."""
    if x.whole:
        return Dense(x.take(rows))
    blocks = rows.reshape(-1, AT_ONCE)
    return Blocks(len(blocks), AT_ONCE, x.shape[1], lambda i: x.take(blocks[i]), lambda places: x.take(rows[places]))


def for_rows(x: Features, rows: Int[Array, " rows"], function: Callable[[Array], Array]) -> Float[Array, "rows few"]:
    """`function(rows)`, for one that takes these rows of `x` and treats each by itself. In parts, if room is short."""
    if x.whole or len(rows) <= AT_ONCE:
        return function(rows)
    blocks = jnp.pad(rows, (0, -len(rows) % AT_ONCE), mode="edge").reshape(-1, AT_ONCE)
    return lax.map(function, blocks).reshape(blocks.size, -1)[: len(rows)]
