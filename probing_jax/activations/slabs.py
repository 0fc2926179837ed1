"""One layer or head as a matrix that is read some rows at a time, in whatever array it comes."""

import math
import mmap
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import psutil
from jaxtyping import Float
from numpy.lib.array_utils import byte_bounds
from numpy.typing import DTypeLike

from probing_jax.data.dataset import Rows
from probing_jax.errors import InputError

TOKEN_POOLINGS = ("mean", "last", "first", "max")
_BLOCK = 2**21  # Numbers that are read at once.


class Slab:
    """The rows of one or more datasets in turn. `parts` are matrices of any kind that rows can index."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts, self.width = parts, parts[0].shape[1]
        self.bounds = np.cumsum([0, *(part.shape[0] for part in parts)])

    def __len__(self) -> int:
        return int(self.bounds[-1])

    @cached_property
    def origin(self) -> Float[np.ndarray, " width"]:
        """What to subtract from float64 features whose offset would use up float32's digits; elsewhere zero."""
        values, origin = self._parts[0], np.zeros(self.width)
        if str(getattr(values, "dtype", "")).endswith(("float64", "int64", "int32")):
            sample = _rows_of(values, np.arange(0, self.bounds[1], max(1, self.bounds[1] // 32)))
            with np.errstate(invalid="ignore", over="ignore"):  # Values that are not finite are refused elsewhere.
                median = np.median(sample, axis=0)
                far = np.abs(median) > 256 * np.abs(sample - median).mean(0)
            origin[far] = median[far]
        return origin

    def read(self, rows: Rows | None = None, less_origin: bool = False, out: np.ndarray | None = None) -> np.ndarray:
        """In float32, or into `out`. Rows past the end start again from the first, which is how a layer is padded."""
        rows = np.arange(len(self)) if rows is None else rows % len(self)
        out = aligned((len(rows), self.width)) if out is None else out
        owners, shift = np.searchsorted(self.bounds, rows, "right") - 1, less_origin and self.origin.any()
        cuts = np.union1d(np.flatnonzero(np.diff(owners)) + 1, np.arange(0, len(rows), self._block))
        for start, stop in zip(cuts, [*cuts[1:], len(rows)], strict=False):
            part = self._parts[owners[start]]
            values = _rows_of(part, rows[start:stop] - self.bounds[owners[start]])
            with np.errstate(over="ignore"):
                out[start:stop] = values - self.origin if shift else values
            _release(part)
        return out

    def blocks(self, rows: Rows | None = None, less_origin: bool = False) -> Iterator[np.ndarray]:
        """`read`, a few megabytes at a time."""
        rows = np.arange(len(self)) if rows is None else rows
        return (self.read(rows[at : at + self._block], less_origin) for at in range(0, len(rows), self._block))

    def expect(self, start: int, count: int) -> None:
        """Has the system fetch these rows of a file while other work goes on."""
        owner = int(np.searchsorted(self.bounds, start := start % len(self), "right")) - 1
        part, start = self._parts[owner], start - self.bounds[owner]
        if isinstance(part, np.memmap) and part.flags.c_contiguous:
            _advise(part[start : start + count], "MADV_WILLNEED")

    @property
    def _block(self) -> int:
        return max(1, _BLOCK // self.width)


class Picked:
    """Some rows of a matrix, without a copy."""

    def __init__(self, values: Any, rows: Rows) -> None:
        self.values, self.rows, self.shape, self.dtype = values, rows, (len(rows), values.shape[1]), values.dtype

    def __getitem__(self, index: Rows | slice) -> np.ndarray:
        return _rows_of(self.values, self.rows[index])


class Pooled:
    """A vector for each example, made from its tokens when it is read."""

    def __init__(self, values: Any, offsets: Rows, how: str) -> None:
        self.values, self.starts, self.lengths, self.how = values, offsets[:-1], np.diff(offsets), how
        self.shape, self.dtype = (len(self.starts), values.shape[1]), values.dtype

    def __getitem__(self, index: Rows | slice) -> np.ndarray:
        starts, lengths = self.starts[index], self.lengths[index]
        if self.how in ("first", "last"):
            return _rows_of(self.values, starts + (lengths - 1) * (self.how == "last"))
        out = np.empty((len(starts), self.shape[1]))
        for i, (start, length) in enumerate(zip(starts, lengths, strict=True)):
            tokens = as_numpy(self.values[start : start + length])
            out[i] = tokens.mean(0, dtype=float) if self.how == "mean" else tokens.max(0)
            if i % 16 == 15:
                _release(self.values)
        return out


def checked_layers(x: Any) -> Any:
    """Activations with an axis of layers, from any array or list of layers. Makes no copy of an array."""
    if isinstance(x, list | tuple) and x and all(len(getattr(layer, "shape", ())) == 2 for layer in x):
        if len(shapes := {tuple(layer.shape) for layer in x}) > 1:
            raise InputError(f"Layers must all have one shape, but these have {sorted(shapes)}. Probe them apart.")
        x = list(map(dense, x))
    elif np.ma.is_masked(x):
        raise InputError("Some activations are masked, and probes need all of them. Fill them, or remove those rows.")
    elif _is_sparse(x):
        x = dense(x)
    elif not hasattr(x, "shape") or hasattr(x, "to_numpy"):
        try:
            x = np.asarray(x, np.float64)
        except (ValueError, TypeError) as error:
            raise InputError(f"The activations must be an array of numbers: {error}") from None
    shape = shape_of(x)
    if len(shape) not in (2, 3, 4) or 0 in shape:
        raise InputError(
            "Activations must have shape [layers, examples, width], [examples, width] or [layers, heads, examples, "
            f"width], but theirs is {list(shape)}. If there is an axis of tokens, pool over it, or use Tokens."
        )
    dtype = getattr(x, "dtype", "")
    if getattr(dtype, "kind", "") in ("O", "U", "S", "M") or "complex" in str(dtype):
        raise InputError(f"Activations must be real numbers, but these are of type {dtype}.")
    return [x] if len(shape) == 2 else x


def dense(x: Any) -> Any:
    """A sparse SciPy, PyTorch or JAX array with its zeros written out. Anything else is returned as it is."""
    if not _is_sparse(x):
        return x
    size = math.prod(x.shape) * x.dtype.itemsize
    if size > psutil.virtual_memory().available:
        raise InputError(
            f"This sparse array of shape {list(x.shape)} takes {size / 2**30:,.1f} GiB with its zeros, more than the "
            "free memory. Keep only the features that are ever active, or write it densely to a .npy file."
        )
    return x.detach().cpu().to_dense() if hasattr(x, "to_dense") else np.asarray(x.todense())


def _is_sparse(x: Any) -> bool:
    return hasattr(x, "todense") or (hasattr(x, "to_dense") and "sparse" in str(x.layout))


def shape_of(x: Any) -> tuple[int, ...]:
    return (len(x), *x[0].shape) if isinstance(x, list) else tuple(x.shape)


def as_numpy(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.element_size() < 4 and values.is_floating_point() else values
    return np.asarray(values)


def aligned(shape: Sequence[int], dtype: DTypeLike = np.float32) -> np.ndarray:
    """JAX takes memory on a 64-byte boundary as it is, where it would copy any other."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    buffer = np.empty(size + 64, np.uint8)
    start = -buffer.ctypes.data % 64
    return buffer[start : start + size].view(dtype).reshape(shape)


def _rows_of(values: Any, rows: Rows) -> np.ndarray:
    run = len(rows) and (np.diff(rows) == 1).all()  # A slice spares a copy.
    return as_numpy(values[int(rows[0]) : int(rows[-1]) + 1] if run else values[rows])


def _release(values: Any) -> None:
    """Lets go of the pages of a file, which would otherwise pile up in this process's memory."""
    while isinstance(values, Picked | Pooled):
        values = values.values
    _advise(values, "MADV_DONTNEED")


def _advise(values: Any, advice: str) -> None:
    """On the pages of `values`, if it is part of a read-only memory map and the system takes advice."""
    file = values
    while isinstance(file, np.ndarray):
        file = file.base
    if isinstance(file, mmap.mmap) and getattr(values, "mode", None) == "r" and hasattr(mmap, advice):
        start, end = (at - np.frombuffer(file, np.uint8).ctypes.data for at in byte_bounds(values))
        start -= start % mmap.PAGESIZE
        file.madvise(getattr(mmap, advice), start, end - start)
