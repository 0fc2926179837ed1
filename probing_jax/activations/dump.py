"""Reading a dump: a folder with `activations.npy` and `dump.json`. A ragged one also has its offsets and tokens."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float32, Int
from numpy.typing import DTypeLike

from probing_jax.activations.extraction import resolve_layers
from probing_jax.activations.metadata import DamagedDumpError, Metadata
from probing_jax.errors import InputError
from probing_jax.support.files import StrPath

ARRAY_FILE, OFFSETS_FILE, TOKENS_FILE = "activations.npy", "offsets.npy", "tokens.json"


class Dump(np.lib.mixins.NDArrayOperatorsMixin):
    """Activations on disk, array-like float32 [layers, examples, width].

    Indexing copies what it selects and keeps nothing mapped, so going through a dump costs one layer of memory.
    `dump[i]` is block `dump.layers[i]`; `np.asarray(dump)` reads everything.
    Site "heads" gives [layers, heads, examples, head width], and pooling "none" gives [layers, tokens, width].

    Attributes:
        offsets: None, or with pooling "none" [examples + 1]: example j has the rows `offsets[j]:offsets[j + 1]`.
        kept: None, or which of the examples given have rows, where others lost their span or role to truncation.

    >>> import extract
    >>> x = extract.activations("HuggingFaceTB/SmolLM2-135M-Instruct", ["Good work.", "Bad work."], layers=[0, 2])
    >>> x.layers, len(x[0]), x.metadata.pooling, x.select([2]).layers
    ((0, 2), 2, 'last', (2,))
    """

    dtype = np.dtype(np.float32)
    owner: object = None  # keeps a temporary dump's file for as long as the dump lives

    def __init__(self, path: StrPath, layers: Sequence[int] | None = None) -> None:
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"A Dump is opened from its folder, not a {type(path).__name__}. See extract.activations.")
        self.path = Path(path).absolute()
        self.metadata = Metadata.read(self.path)
        held = self.metadata.layers
        self.layers = tuple(held) if layers is None else resolve_layers(layers, self.metadata.depth)
        if missing := sorted(set(self.layers) - set(held)):
            raise InputError(f"Layers {missing} are not in {self.path}, which holds {list(held)}. Extract them first.")
        self.shape = (len(self.layers), *self.metadata.shape[1:])
        self.ndim = len(self.shape)
        self._whole()
        self._positions = np.array([held.index(layer) for layer in self.layers])
        self.offsets = read_offsets(self.path, self.metadata)
        lost = self.metadata.lost
        self.kept = np.delete(np.arange(self.metadata.examples + len(lost)), lost) if lost else None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def warnings(self) -> list[str]:
        """What the user should know about these activations, in sentences."""
        return self.metadata.warnings

    def stored(self, position: int) -> np.memmap:
        """`self[position]` as a read-only memory map, in the dtype that it is stored in."""
        return self._whole()[self._positions[position]]

    def tokens(self, example: int) -> list[str]:
        """With pooling "none", the piece of text that each of an example's rows stands for."""
        if self.offsets is None:
            raise InputError(f'This dump is pooled ({self.metadata.pooling}). Only pooling="none" keeps tokens.')
        return list(self._tokens[example])

    def select(self, layers: Sequence[int]) -> "Dump":
        """The same dump with only these block numbers. Reads nothing."""
        view = Dump(self.path, layers)
        view.owner = self.owner
        return view

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Float32[np.ndarray, "examples width"]]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Float32[np.ndarray, "..."]:
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        # Three further indices could make NumPy put their axes before the layers'.
        if isinstance(first, slice) and len(rest) < 3 and (layers := self._mapped()[first]):
            return np.array([layer[tuple(rest)] for layer in layers], self.dtype)
        if isinstance(first, int | np.integer | list | np.ndarray) and np.ndim(first) < 2:
            return np.array(self._whole()[self._positions[first], *rest], self.dtype)[()]
        return self[:][index]

    def __array__(
        self, dtype: DTypeLike | None = None, copy: bool | None = None
    ) -> Float32[np.ndarray, "layers examples width"]:
        return np.asarray(self[:], dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if any(isinstance(target, Dump) for target in kwargs.get("out", ())):
            raise TypeError("A dump is read-only. Work on np.asarray(dump).")
        return getattr(ufunc, method)(*(x[:] if isinstance(x, Dump) else x for x in inputs), **kwargs)

    def __repr__(self) -> str:
        about = self.metadata
        return f"Dump({about.model!r}, site={about.site!r}, pooling={about.pooling!r}, shape={self.shape})"

    @cached_property
    def _tokens(self) -> list[list[str]]:
        return json.loads((self.path / TOKENS_FILE).read_bytes())

    def _whole(self) -> np.memmap:
        return map_array(self.path / ARRAY_FILE, self.metadata)

    def _mapped(self) -> list[np.memmap]:
        """Every layer's `stored`, as parts of one map."""
        whole = self._whole()
        return [whole[position] for position in self._positions]


def read_offsets(folder: Path, about: Metadata) -> Int[np.ndarray, " bounds"] | None:
    """Where each example's rows start in a ragged dump, and where the last one's end."""
    if about.tokens is None:
        return None
    try:
        offsets = np.load(folder / OFFSETS_FILE)
        (folder / TOKENS_FILE).stat()
    except (OSError, ValueError, EOFError) as error:
        raise DamagedDumpError(f"The dump in {folder} has no readable offsets or tokens ({error}).") from None
    if offsets.shape != (about.examples + 1,) or offsets[-1] != about.tokens:
        raise DamagedDumpError(f"{folder / OFFSETS_FILE} is damaged: it does not match the dump beside it.")
    return offsets


def map_array(file: Path, about: Metadata) -> np.memmap:
    """Refuses a file that does not hold all of a dump's numbers."""
    try:
        whole = np.lib.format.open_memmap(file, "r").view(about.stored_dtype)  # to NumPy, bfloat16 is two plain bytes
        if whole.shape != about.shape:
            raise ValueError(f"its shape is {whole.shape}, not {about.shape}")
    except (OSError, ValueError) as error:
        raise DamagedDumpError(f"The dump {file} is missing, truncated or damaged ({error}).") from None
    return whole  # type: ignore[return-value]
