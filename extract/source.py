"""What turns texts into vectors: a local model or an embedding API."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from probing_jax.activations.extraction import Output
from probing_jax.errors import InputError

Vectors = dict[Output, np.ndarray]
"""For each site and pooling, float32 [layers in ascending order, texts, width]."""
Progress = Callable[[int], object]
"""Told how many more texts are done."""


class Source(Protocol):
    depth: int
    dtype: str
    max_length: int
    method: str

    def start(self, texts: Sequence[str]) -> None:
        """Gets ready for a list of texts, refusing those that cannot be run."""

    def width(self, site: str) -> int: ...

    def pooled_token(self, text: str, pooling: str) -> str | None: ...

    def read(self, texts: Sequence[str], outputs: Sequence[Output], progress: Progress) -> tuple[Vectors, list[bool]]:
        """The vectors of distinct texts, and whether each text was truncated."""


def refuse_empty(row: int) -> InputError:
    return InputError(f"Row {row} of the texts is empty and leaves the model nothing to read. Remove blank texts.")
