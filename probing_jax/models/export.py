"""A fitted probe as named arrays, which is how it crosses from JAX to PyTorch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

SEQUENCES = ("attention", "multimax", "rolling")


@dataclass(frozen=True, eq=False, kw_only=True)
class Export:
    """Attributes:
    network: "linear" or "mlp", whose `tensors` are PyTorch's state dict; or one of `SEQUENCES`.
    reading: that of the dump that it was fitted on; empty for arrays, whose `depth` is their number of layers.
    own: in place of `tensors`, a user's network, from vectors [tokens, width] to [tokens, outputs].
    """

    network: str
    tensors: Mapping[str, np.ndarray]
    layer: int
    head: int | None
    width: int
    depth: int | None
    reading: Mapping[str, Any]
    has_axis: bool  # of outputs, in its scores
    own: Callable[[np.ndarray], np.ndarray] | None = None

    @property
    def site(self) -> str:
        return self.reading.get("site", "residual" if self.head is None else "heads")
