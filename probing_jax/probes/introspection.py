"""What can be told about a user's module from outside."""

import inspect
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from probing_jax.solvers.ragged import SHORTEST
from probing_jax.solvers.streams import uniform

Builder = Callable[[int, int, nnx.Rngs], nnx.Module]
_STORED = nnx.All(nnx.Variable, nnx.Not(nnx.Any(nnx.RngState, nnx.Intermediate)))  # The builder makes the rest again.
_WIDTHS = 960, 1024  # To build it at before the real one is known. Most counts of heads divide one of them.


def stored_state(module: nnx.Module) -> dict[str, tuple[Any, Any]]:
    """The path and the variable of all that is saved, by name."""
    return {"-".join(map(str, path)): (path, leaf) for path, leaf in nnx.to_flat_state(nnx.state(module, _STORED))}


def takes_mask(builder: Builder) -> bool:
    """Whether its module has a second positional argument, and cannot score vectors without it."""
    found = []

    def look(width: int) -> None:
        module: Any = builder(width, 1, nnx.Rngs(0))
        first = module
        while isinstance(first, nnx.Sequential):
            first = first.layers[0]
        arguments = inspect.signature(first).parameters.values()
        second = [each for each in arguments if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)][1:2]
        found.append(any(each.default is each.empty or "mask" in each.name for each in second))
        if found[0] and module(jnp.zeros((3, width), jnp.float32)).shape == (3, 1):
            found[0] = False

    for width in _WIDTHS:
        with suppress(Exception):  # The user's code. A fault in it is reported when it is run at the real width.
            jax.eval_shape(partial(look, width))
        if found:
            return found[0]
    return False


def questions(width: int) -> Array:
    """Some fixed inputs."""
    return uniform(jnp.zeros(2, jnp.uint32), (8, width), 2.0)


def as_texts(x: Array, padding: int = 0) -> tuple[Array, Array]:
    """As many made-up texts as `x` has rows, of various lengths, and their mask."""
    rows, places = jnp.indices((len(x), SHORTEST + padding), sparse=True)
    mask = places < SHORTEST - rows % 8
    return x[(rows + places) % len(x)] * mask[..., None].astype(x.dtype), mask


def sizes(forward: Callable[[Array, Array], Any], width: int) -> tuple[int, int]:
    """How many numbers `forward(key, x)` returns, and how many it works out for each row of `x`."""
    key = jax.ShapeDtypeStruct((2,), jnp.uint32)
    few, more = (jax.make_jaxpr(forward)(key, jax.ShapeDtypeStruct((rows, width), jnp.float32)) for rows in (2, 3))
    small, large = (sum(math.prod(v.aval.shape) for e in t.eqns for v in e.outvars) for t in (few, more))
    return sum(math.prod(array.shape) for array in few.out_avals), large - small
