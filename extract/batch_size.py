"""How many tokens go into a forward pass, and how far rounding may move its result."""

import warnings
from collections.abc import Callable
from typing import TypeVar

import torch

from probing_jax.errors import InputError

T = TypeVar("T")


class TokenBudget:
    """A number of tokens that halves whenever memory runs out."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens

    def run(self, step: Callable[[int], T]) -> T:
        """Calls `step(tokens)`, with fewer tokens until it fits. A step must change nothing unless it succeeds."""
        while True:
            try:
                return step(self.tokens)
            except (RuntimeError, MemoryError) as error:
                if not _is_out_of_memory(error):
                    raise
                cause = repr(error)[:200]
            # Outside the handler, whose traceback would keep the failed pass's tensors alive.
            if self.tokens == 1:
                raise InputError(
                    "Out of memory even with one text at a time. Lower max_length (--max_length), use dtype bfloat16 "
                    "(--dtype), or spread the model over more devices."
                )
            self.tokens //= 2
            torch.cuda.empty_cache()
            warnings.warn(f"Out of memory ({cause}); going on with {self.tokens} tokens a batch.", stacklevel=2)


def tolerance(dtype: torch.dtype, quantised: bool = False) -> float:
    """The relative error that a sound fast path stays under. A wrong mask or position gives far more."""
    if dtype.itemsize < 4 or quantised:  # some quantisers round activations too, by the batch that they are in
        return 0.1  # eight bits of precision, compounded over the layers
    # Most models stay near 1e-6 in float32, but rounding alone takes Pythia's last layers close to 1e-4.
    return 1e-2 if torch.backends.cuda.matmul.fp32_precision == "tf32" else 1e-3


def _is_out_of_memory(error: BaseException) -> bool:
    said = str(error).lower()  # the CPU and MPS allocators raise a plain RuntimeError
    return (
        isinstance(error, torch.OutOfMemoryError | MemoryError) or "out of memory" in said or "can't allocate" in said
    )
