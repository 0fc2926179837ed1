"""How the trainer may use the machine."""

from dataclasses import dataclass

from probing_jax.errors import InputError
from probing_jax.support.files import StrPath

PRECISIONS = ("auto", "float32", "tensorfloat32", "bfloat16")


@dataclass(frozen=True, kw_only=True)
class Compute:
    """Attributes:
    memory_gb: what the arrays may take on each device; by default half of its memory.
    precision: of the matrix products in gradient training. "auto" is the quickest that each probe tolerates.
    progress: whether to show a progress bar; by default only on a terminal.
    cache_dir: compiled programs are kept under it.
    """

    memory_gb: float | None = None
    precision: str = "auto"
    progress: bool | None = None
    cache_dir: StrPath | None = None

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise InputError(f"Unknown precision {self.precision!r}. Choose from {', '.join(PRECISIONS)}.")
        if self.memory_gb is not None and not 0 < self.memory_gb < float("inf"):
            raise InputError(f"memory_gb (--memory_gb) must be a positive number, not {self.memory_gb}.")
