"""What turns texts into vectors: a local model or an embedding API."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from probing_jax.activations.extraction import Output
from probing_jax.activations.passages import Passages, SpanLike, TextLike
from probing_jax.errors import InputError

Vectors = dict[Output, np.ndarray]
"""For each site and pooling, float32 [layers in ascending order, rows, width]. A row is a text, a span or a token."""
OnProgress = Callable[[int], object]
"""Told how many more texts are done."""
SpansOfTexts = Sequence[Sequence[SpanLike]] | None
"""All the spans of each text."""


@dataclass(frozen=True)
class CheckedInputs:
    """What is known of some examples before the model runs."""

    lost: Sequence[int] = ()  # those that cannot be read
    tokens: Sequence[Sequence[str]] = ()  # of the others, for a ragged dump
    same_input: Sequence[Sequence[int]] = ()
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class SiteShape:
    """The shape of a site. `width` is that of one head, and `lacking` are the blocks without the site."""

    layers: Sequence[int]
    width: int
    heads: int | None = None
    lacking: Sequence[int] = ()


class Embedder(Protocol):
    depth: int
    dtype: str
    max_length: int
    method: str

    def start(self, passages: Passages, outputs: Sequence[Output]) -> CheckedInputs:
        """Gets ready for some examples, refusing those that cannot be run."""

    def layout(self, site: str) -> SiteShape: ...

    def pooled_token(self, passages: Passages, pooling: str) -> str | None:
        """Of the first example."""

    def read(
        self, texts: Sequence[TextLike], outputs: Sequence[Output], progress: OnProgress, spans: SpansOfTexts = None
    ) -> tuple[Vectors, list[bool]]:
        """The vectors of distinct texts, or of their spans, and whether each one's text was truncated."""


def shared_inputs(rows_of_each_input: Iterable[Sequence[int]]) -> list[list[int]]:
    return sorted(sorted(rows) for rows in rows_of_each_input if len(rows) > 1)


def refuse_empty(row: int) -> InputError:
    return InputError(f"Row {row} of the texts is empty and leaves the model nothing to read. Remove blank texts.")
