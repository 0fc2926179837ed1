"""What turns inputs into vectors: a local model or an embedding API."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from probing_jax.activations.extraction import Output
from probing_jax.activations.inputs import Input
from probing_jax.errors import InputError

Vectors = dict[Output, np.ndarray]
"""For each site and pooling, float32 [layers in ascending order, rows, width]. A row is a text, a span or a token."""
OnProgress = Callable[[int], object]
"""Told how many more inputs are done."""


@dataclass(frozen=True)
class CheckedInputs:
    """What is known of a dataset before the model runs."""

    inputs: Sequence[Input]  # without the spans and roles that cannot be read
    alike: Sequence[Sequence[int]]  # the examples that reach the model as each distinct input
    tokens: Mapping[int, Sequence[str]] = field(default_factory=dict)  # of each example, for a ragged dump
    notes: Sequence[str] = ()


class Embedder(Protocol):
    method: str

    def start(self, inputs: Sequence[Input], outputs: Sequence[Output]) -> CheckedInputs:
        """Gets ready for a dataset, refusing inputs that cannot be run."""

    def describe(self, output: Output, first: Input) -> dict[str, Any]:
        """The fields of a dump's `Metadata` that only the model knows. `first` holds the first example."""

    def read(
        self, inputs: Sequence[Input], outputs: Sequence[Output], progress: OnProgress
    ) -> tuple[Vectors, list[bool]]:
        """The vectors of the inputs, or of their spans, and whether each one's text was truncated."""


def refuse_empty(empty: Input) -> InputError:
    row = empty.rows[0][0]
    return InputError(f"Row {row} of the texts is empty and leaves the model nothing to read. Remove blank texts.")
