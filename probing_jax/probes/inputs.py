"""What a saved probe is handed: an array, a dump or tokens, of which it takes its own layer and head."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from probing_jax.activations.dump import Dump
from probing_jax.activations.extraction import position_of
from probing_jax.activations.slabs import Pooled, dense
from probing_jax.activations.tokens import Tokens
from probing_jax.errors import InputError


def own_rows(x: Any, layer: int, head: int | None) -> tuple[Any, np.ndarray | None]:
    """A row for each example; or for each token, and then also their offsets."""
    if isinstance(x, Dump):  # Its first axis counts the layers that it holds, which need not be all.
        values = x.select([layer]).stored(0)
        has_head = head is not None and x.ndim == 4 and head < len(values)
        return values[head] if has_head else values, x.offsets
    if not isinstance(x, Tokens):
        return x, None
    if len(x) > 1 and layer >= len(x):
        raise InputError(
            f"This probe scores layer {layer}, but the tokens have {len(x)}. Give all layers, or that one."
        )
    return x[layer if len(x) > 1 else 0], x.offsets


def pooled(values: Any, offsets: np.ndarray, pooling: str) -> np.ndarray:
    if (position := position_of(pooling)) is None:
        return Pooled(values, offsets, pooling)[:]
    if len(short := np.flatnonzero(np.diff(offsets) < max(position + 1, -position))):
        raise InputError(f"This probe reads the token at position {position}, which example {short[0]} does not have.")
    return values[(offsets[1:] if position < 0 else offsets[:-1]) + position]


def checked(x: Any, layer: int, width: int) -> np.ndarray:
    """In float64."""
    x = dense(x)
    try:
        values = np.asarray(x.detach().cpu().double() if hasattr(x, "detach") else x, np.float64)
    except (ValueError, TypeError):
        raise InputError("A probe scores arrays of activations. Read texts with extract.activations.") from None
    if values.ndim not in (1, 2) or values.shape[-1] != width:
        raise InputError(
            f"This probe scores the activations of layer {layer}, [examples, {width}], but these have shape "
            f"{list(values.shape)}."
        )
    if not np.isfinite(values).all():
        raise InputError("The activations hold NaN or infinity, so they cannot be scored.")
    return values


def warn_of_other_reading(x: Dump, reading: Mapping[str, Any], pooling: str) -> None:
    """`pooling` is what the probe reads, which a dump of all tokens gives too."""
    if found := x.metadata.differences_from({**reading, "pooling": pooling if x.offsets is None else "none"}):
        message = f"These activations were not read as those that the probe was fitted on: {'; '.join(found)}."
        warnings.warn(message, stacklevel=4)
