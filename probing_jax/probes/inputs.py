"""What a saved probe is handed: an array, a dump or tokens, of which it takes its own layer and head."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from probing_jax.activations.arrays import StoredActivations
from probing_jax.activations.dump import Dump
from probing_jax.activations.extraction import position_of
from probing_jax.activations.slabs import Pooled, as_numpy, checked_layers, dense
from probing_jax.activations.tokens import Tokens
from probing_jax.data.groups import link, names_of
from probing_jax.errors import InputError
from probing_jax.support.phrases import listing


def own_rows(x: Any, layer: int, head: int | None, depth: int | None) -> tuple[Any, np.ndarray | None]:
    """A row for each example; or for each token, and then also their offsets."""
    if not isinstance(x, Dump | Tokens | StoredActivations):
        return x, None
    [values] = _own_layers(x, [layer], depth)
    has_head = head is not None and values.ndim == 3 and head < len(values)
    return values[head] if has_head else values, getattr(x, "offsets", None)


def _own_layers(x: Any, layers: Sequence[int], depth: int | None) -> list[Any]:
    """By their numbers where `x` has any. Otherwise it holds every block in order, or just `layers` in theirs."""
    if isinstance(x, Dump):
        return [x.select([layer]).stored(0) for layer in layers]
    held = list(getattr(x, "layers", range(len(x))))
    if held == list(range(len(x))) and len(x) != depth:
        if len(x) == len(layers):
            held = list(layers)
        elif depth is not None:
            raise InputError(
                f"This probe reads {len(layers)} layer{'s' * (len(layers) > 1)} ({listing(layers)}), but there are "
                f"{len(x)} without numbers. Give all {depth} or just its own, or number a file's with layer_ids."
            )
    if missing := [layer for layer in layers if layer not in held]:
        raise InputError(f"This probe reads layer {listing(missing)}, but the activations hold {listing(held)}.")
    return [x[held.index(layer)] for layer in layers]


class SideBySide:
    """Several layers' matrices as one wider matrix, without a copy."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts = parts
        self.shape, self.dtype = (len(parts[0]), len(parts) * parts[0].shape[1]), parts[0].dtype

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.concatenate([as_numpy(part[index]) for part in self._parts], axis=-1)


def side_by_side(x: Any, layers: Sequence[int], depth: int | None) -> tuple[Any, np.ndarray | None]:
    """`own_rows` of several layers, with all their heads."""
    offsets = x.offsets if isinstance(x, Dump | Tokens) else None
    parts = _own_layers(x if isinstance(x, Dump | Tokens) else checked_layers(x), layers, depth)
    parts = [head for part in parts for head in (part if part.ndim == 3 else [part])]
    return SideBySide(parts)[:] if offsets is None else SideBySide(parts), offsets


def offsets_of(offsets: np.ndarray | None) -> np.ndarray:
    if offsets is None:
        raise InputError('A running score needs every token. Give a dump with pooling="none", or Tokens.')
    return offsets


def of_kept(values: np.ndarray, x: Any, count: int, what: str) -> np.ndarray:
    """One value for each of the `count` examples of `x`. A dump may have left some out."""
    if isinstance(x, Dump) and x.kept is not None and len(values) == count + len(x.metadata.lost):
        return values[x.kept]
    if len(values) != count:
        raise InputError(f"There are {count:,} examples, but {len(values):,} {what}. Give one for each.")
    return values


def among_kept(examples: np.ndarray, x: Any) -> np.ndarray:
    """Where examples stand in `x`, which may have left some out."""
    return np.searchsorted(x.kept, examples) if isinstance(x, Dump) and x.kept is not None else examples


def group_ids(groups: Any, x: Any, count: int) -> np.ndarray:
    """An example without a group is one of its own."""
    if groups is None:
        return np.arange(count)
    return link(of_kept(names_of(np.ravel(np.asarray(groups, object))), x, count, "groups"))


def pooled_prefixes(rows: np.ndarray, pooling: str) -> np.ndarray:
    """What `pooled` gives of one text's first token, its first two and so on, once they are enough."""
    if (position := position_of(pooling)) is not None:
        last = pooled(rows, np.array([0, len(rows)]), pooling)
        return rows[: len(rows) + position + 1] if position < 0 else last
    return np.maximum.accumulate(rows) if pooling == "max" else rows.cumsum(0) / np.arange(1, len(rows) + 1)[:, None]


def pooled(values: Any, offsets: np.ndarray, pooling: str) -> np.ndarray:
    if (position := position_of(pooling)) is None:
        return Pooled(values, offsets, pooling)[:]
    if len(short := np.flatnonzero(np.diff(offsets) < max(position + 1, -position))):
        raise InputError(f"This probe reads the token at position {position}, which example {short[0]} does not have.")
    return values[(offsets[1:] if position < 0 else offsets[:-1]) + position]


def checked(x: Any, layer: int | str, width: int) -> np.ndarray:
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
