"""Examples of two spans. Each distinct span is stored once, and a pair's two vectors are joined when they are read."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Int

from probing_jax.activations.dump import Dump
from probing_jax.errors import InputError

if TYPE_CHECKING:
    from probing_jax.data.dataset import Dataset

SpanPairs = Int[np.ndarray, "examples 2"]
"""Each example's first and second span, by their rows."""


def distinct_spans(data: "Dataset") -> tuple["Dataset", SpanPairs | None]:
    """A dataset of single spans, in the order of the texts and then of the spans; and which of them are paired.

    One without second spans stays as it is.
    """
    if data.spans is None or data.second_spans is None:
        return data, None
    numbers: dict[Any, int] = {}
    texts = np.repeat([numbers.setdefault(text, len(numbers)) for text in data.texts], 2)
    spans = np.hstack([data.spans, data.second_spans]).reshape(-1, 2)
    _, firsts, pairs = np.unique(np.c_[texts, spans], axis=0, return_index=True, return_inverse=True)
    return replace(data.take(firsts // 2), spans=spans[firsts], second_spans=None), pairs.reshape(-1, 2)


class SideBySide:
    """A matrix whose rows are those of `values` [*heads, spans, width] in pairs, without a copy."""

    def __init__(self, values: np.ndarray, pairs: Int[np.ndarray, "examples spans"]) -> None:
        self.values, self.pairs, self.dtype, self.ndim = values, pairs, values.dtype, values.ndim
        self.shape = (*values.shape[:-2], len(pairs), pairs.shape[1] * values.shape[-1])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        if self.ndim == 3:
            return SideBySide(self.values[index], self.pairs)
        pairs = self.pairs[index]
        return np.asarray(self.values[pairs]).reshape(*pairs.shape[:-1], self.shape[-1])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.values[..., self.pairs, :], dtype).reshape(self.shape)


def one_span(values: Any, number: int) -> Any:
    """The first half (0) or the second half (1) of each row of a matrix, without a copy."""
    if isinstance(values, SideBySide):
        return SideBySide(values.values, values.pairs[:, [number]])
    width = values.shape[1] // 2
    return values[:, number * width : (number + 1) * width]


class PairDump(Dump):
    """A dump of single spans, seen as [layers, pairs, 2 * width]. A pair is lost if one of its spans is."""

    def __init__(self, spans: Dump, pairs: SpanPairs) -> None:
        about = spans.metadata
        has_row = ~np.isin(np.arange(about.examples + len(about.lost)), about.lost)
        kept = has_row[pairs].all(1)
        if not kept.any():
            raise InputError("Every example lost one of its two spans to truncation. Raise max_length (--max_length).")
        inputs = np.arange(len(has_row))
        for members in about.same_input or ():
            inputs[list(members)] = members[0]
        order = np.argsort(inputs[pairs[:, 0]], kind="stable")
        alike = np.split(order, np.flatnonzero(np.diff(inputs[pairs[order, 0]])) + 1)

        self._spans, self._pairs, self._rows = spans, pairs, (np.cumsum(has_row) - 1)[pairs[kept]]
        self.path, self.layers, self.ndim, self.offsets = spans.path, spans.layers, spans.ndim, None
        self.kept = None if kept.all() else np.flatnonzero(kept)
        self.shape = (*spans.shape[:-2], len(self._rows), 2 * about.width)
        self.metadata = replace(
            about,
            examples=len(self._rows),
            width=2 * about.width,
            settings=about.settings | {"spans": 2},
            truncated=min(about.truncated, len(self._rows)),
            lost=np.flatnonzero(~kept).tolist(),
            same_input=[members.tolist() for members in alike if len(members) > 1],
        )

    def stored(self, position: int) -> Any:
        return SideBySide(self._spans.stored(position), self._rows)

    def select(self, layers: Sequence[int]) -> "PairDump":
        return PairDump(self._spans.select(layers), self._pairs)

    def __getitem__(self, index: Any) -> np.ndarray:
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        if isinstance(first, int | np.integer):
            return np.asarray(self.stored(int(first)), self.dtype)[tuple(rest)]
        if isinstance(first, slice):
            return np.array(self._mapped()[first], self.dtype)[:, *rest]
        return self[:][index]

    def _mapped(self) -> list[Any]:
        return [SideBySide(layer, self._rows) for layer in self._spans._mapped()]
