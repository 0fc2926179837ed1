"""Activations in whatever array they come, read one layer at a time."""

import copy
import hashlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from probing_jax.activations.dump import Dump
from probing_jax.activations.extraction import check_layers
from probing_jax.activations.slabs import TOKEN_POOLINGS, Picked, Pooled, Rows, Slab, checked_layers, shape_of
from probing_jax.activations.span_pairs import SideBySide, one_span
from probing_jax.activations.tokens import Tokens
from probing_jax.errors import InputError
from probing_jax.support.phrases import listing

_WHY_CONSTANT = {
    "first": "The first token is the same in every prompt, and sees no other in a causal model or in the embeddings. "
    "Set pooling (--pooling) to last or mean.",
    "last": "The last token is the same in every prompt, and sees no other here. Set pooling (--pooling) to mean.",
}


class Place(NamedTuple):
    layer: int
    head: int | None = None


class Layout(NamedTuple):
    """What the trainer must know of activations to plan for them, besides their examples and width."""

    narrow: bool = False  # In bfloat16.
    offsets: Rows | None = None  # As in `Activations`.


class Activations:
    """One or more datasets, joined along the examples. Holds no copy.

    Each is [layers, examples, width], [examples, width] or [layers, heads, examples, width], as a NumPy, JAX or PyTorch
    array, a memory map, a dump or a list of layers; or it keeps every token, as `Tokens` or a dump.

    Attributes:
        layers: the block numbers that are read; those of a dump, or else positions in the array.
        heads: how many each layer has, or None.
        places: each layer, or each head of each.
        sizes: the examples of each dataset.
        offsets: where each example's tokens start, and the last one's end; None if it is one vector.
    """

    def __init__(
        self,
        *datasets: Any,
        layers: Any = None,
        numbers: Sequence[int] = (),
        rows: Rows | None = None,
    ) -> None:
        """`numbers` name the layers of an array that does not. `rows` are the examples to keep of a single dataset."""
        self._datasets = [x if isinstance(x, Tokens | Dump) else checked_layers(x) for x in datasets]
        first = self._datasets[0]
        self._held = [int(layer) for layer in numbers or getattr(first, "layers", range(len(first)))]
        self._held_by_each = [self._held] * len(datasets)
        self.depth = first.metadata.depth if isinstance(first, Dump) else max(self._held) + 1
        asked = "all" if layers is None else check_layers(layers)
        self.reading = first.metadata.reading if isinstance(first, Dump) else None
        self.layers = tuple(self._held) if isinstance(asked, str) else self._resolve(asked)
        _, *heads, _, self.width = shape_of(first)
        self.heads = heads[0] if heads else None
        self.places = [Place(layer, head) for layer in self.layers for head in (range(*heads) if heads else [None])]

        self._offsets = [x.offsets if isinstance(x, Tokens | Dump) else None for x in self._datasets]
        if len({(own is None, shape_of(x)[1:-2]) for x, own in zip(self._datasets, self._offsets, strict=True)}) > 1:
            raise InputError("The datasets' activations differ in their heads, or in keeping tokens. Read them alike.")
        held = shape_of(first)[-2] if self._offsets[0] is None else len(self._offsets[0]) - 1
        self._rows = rows if rows is not None and len(rows) < held else None
        lengths = [
            (np.ones(shape_of(x)[-2], int) if own is None else np.diff(own))[slice(None) if rows is None else rows]
            for x, own in zip(self._datasets, self._offsets, strict=True)
        ]
        self.sizes = tuple(map(len, lengths))
        self.examples = sum(self.sizes)
        self.shape = (len(self._held), *heads, self.examples, self.width)
        self.offsets = None if self._offsets[0] is None else np.cumsum(np.concatenate([[0], *lengths]))
        self._checked: set[Place] = set()
        self._span: int | None = None

    @cached_property
    def layout(self) -> Layout:
        narrow = all(str(values.dtype).endswith("bfloat16") for values in self._stored(self.places[0]))
        return Layout(narrow, self.offsets)

    @property
    def is_padded(self) -> bool:
        """Whether some layers are narrower than `width`, and end in zeros."""
        return isinstance(first := self._datasets[0], Dump) and len(set(first.metadata.widths or ())) > 1

    @classmethod
    def joined(cls, parts: Sequence["Activations"]) -> "Activations":
        """Several whole datasets as one, at the layers of the first."""
        if len(parts) == 1:
            return parts[0]
        whole = cls(*(part._datasets[0] for part in parts), layers=parts[0].layers)
        whole._held_by_each = [part._held for part in parts]
        return whole

    def with_all_layers(self) -> "Activations":
        """The same examples, also at the layers that are held but not probed."""
        return Activations(*self._datasets, numbers=self._held, rows=self._rows)

    def only(self, layer: int, head: int | None = None) -> "Activations":
        """The same examples at one place."""
        one = copy.copy(self)
        for known in ("fingerprint", "warnings"):
            vars(one).pop(known, None)
        one.layers, one.places, one.heads = (layer,), [Place(layer, head)], None
        return one

    def span(self, number: int) -> "Activations":
        """Of vectors that are two spans' side by side, those of the first (0) or of the second (1)."""
        half = copy.copy(self)
        for known in ("fingerprint", "warnings"):
            vars(half).pop(known, None)
        half._span, half.width, half.shape = number, self.width // 2, (*self.shape[:-1], self.width // 2)
        return half

    def slab(self, layer: int, head: int | None = None, pooling: str = "mean") -> Slab:
        """A row for each example. Where tokens are kept they are pooled, or with "none" are the rows themselves."""
        if pooling not in (*TOKEN_POOLINGS, "none"):
            raise InputError(f"A probe's pooling must be one of {', '.join(TOKEN_POOLINGS)}, not {pooling!r}.")
        parts = []
        for values, offsets in zip(self._stored(Place(layer, head)), self._offsets, strict=True):
            rows = self._rows
            if offsets is not None and pooling != "none":
                values = Pooled(values, offsets, pooling)
            elif offsets is not None and rows is not None:
                rows = np.concatenate([np.arange(offsets[row], offsets[row + 1]) for row in rows])
            parts.append(values if rows is None else Picked(values, rows))
        return Slab(parts)

    def read(
        self,
        layer: int,
        head: int | None = None,
        pooling: str = "mean",
        rows: Rows | None = None,
        less_origin: bool = False,
    ) -> Float[np.ndarray, "examples width"]:
        """In float32. A layer may not fit in memory: take some `rows`, or go through its `slab` in blocks."""
        return self.slab(layer, head, pooling).read(rows, less_origin)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the numbers. Reads every layer, and refuses values that are not finite."""
        digest = hashlib.sha256(b"" if self.offsets is None else self.offsets.astype("<i8").tobytes())
        for place in self.places:
            for block in self._finite_blocks(place):
                digest.update(block.data)
            if _is_blurred(slab := self.slab(*place, "none")):
                for block in slab.blocks(less_origin=True):
                    digest.update(block.data)
        return digest.hexdigest()[:16]

    @cached_property
    def warnings(self) -> list[str]:
        """Sentences on the layers that can hold no concept. Refuses values that are not finite."""
        for place in self.places:
            for _ in () if place in self._checked else self._finite_blocks(place):
                pass
        varied = {place.layer for place in self.places if not _is_constant(self.slab(*place, "none"))}
        if not (layers := [layer for layer in self.layers if layer not in varied]):
            return []
        where = (
            "every layer" if len(layers) == len(self.layers) else f"layer{'s' * (len(layers) > 1)} {listing(layers)}"
        )
        cause = _WHY_CONSTANT.get(self.reading["pooling"] if self.reading else "", "Check how they were computed.")
        return [f"All examples have the same vector at {where}, so a probe has nothing to read there. {cause}"]

    @cached_property
    def _arrays(self) -> list[Any]:
        """A dump is mapped once, since each map holds a file open and a call may take thousands of heads."""
        return [x._mapped() if isinstance(x, Dump) else x for x in self._datasets]

    def _stored(self, place: Place) -> list[Any]:
        """Of each dataset. Other libraries pick rows in their own ways, and JAX cannot within a running program."""
        layers = (x[held.index(place.layer)] for x, held in zip(self._arrays, self._held_by_each, strict=True))
        found = (layer if place.head is None else layer[place.head] for layer in layers)
        arrays = [x if hasattr(x, "detach") or isinstance(x, SideBySide) else np.asanyarray(x) for x in found]
        return arrays if self._span is None else [one_span(values, self._span) for values in arrays]

    def _finite_blocks(self, place: Place) -> Iterator[np.ndarray]:
        slab = self.slab(*place, "none")
        for block in slab.blocks():
            if not np.isfinite(block).all():
                rows = np.flatnonzero(np.concatenate([~np.isfinite(each).all(1) for each in slab.blocks()]))
                rows = rows if self.offsets is None else np.unique(np.searchsorted(self.offsets, rows, "right") - 1)
                row = rows[0] if self._rows is None else self._rows[rows[0]]
                raise InputError(
                    f"The activations are not finite: layer {place.layer}, row {row} holds NaN or infinity "
                    f"({len(rows)} such rows in this layer). Remove those rows, or compute them again in float32 or "
                    "bfloat16, not float16."
                )
            yield block
        self._checked.add(place)

    def _resolve(self, layers: Sequence[int]) -> tuple[int, ...]:
        chosen = [layer + self.depth if layer < 0 else layer for layer in layers]
        if any(layer not in self._held for layer in chosen):
            raise InputError(
                f"layers (--layers) asks for {list(layers)}, but the activations hold layers {self._held}. "
                "Choose among those, or count back from -1."
            )
        return tuple(dict.fromkeys(int(layer) for layer in chosen))


def _is_constant(slab: Slab) -> bool:
    """In the first dataset, up to rounding: one token that is computed in two batches may differ in its last digits."""
    rows = np.arange(slab.bounds[1])
    first = slab.read(rows[:1], less_origin=True)
    blocks = (block for part in (rows[-8:], rows) for block in slab.blocks(part, less_origin=True))
    return all((np.abs(block - first) <= 1e-6 * np.abs(first) + 1e-25).all() for block in blocks)


def _is_blurred(slab: Slab) -> bool:
    """Whether float32 loses the differences between rows. Only then is a hash of it not enough."""
    if not slab.origin.any():
        return False
    mean = sum(block.sum(0, dtype=float) for block in slab.blocks()) / len(slab)
    spread = np.sqrt(sum(np.square(block - mean).sum(0) for block in slab.blocks()) / len(slab))
    far = np.abs(slab.origin) > 2**14 * spread
    return any(block[:, far].any() for block in slab.blocks(less_origin=True))
