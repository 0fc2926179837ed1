"""Activations in whatever array they come, read one layer at a time."""

import hashlib
import mmap
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float

from probing_jax.activations.dump import Dump
from probing_jax.activations.extraction import check_layers
from probing_jax.errors import InputError
from probing_jax.support.phrases import listing

_WHY_CONSTANT = {
    "first": "The first token is the same in every prompt, and sees no other in a causal model or in the embeddings. "
    "Set pooling (--pooling) to last or mean.",
    "last": "The last token is the same in every prompt, and sees no other here. Set pooling (--pooling) to mean.",
}


class Activations:
    """One or more datasets, each [layers, examples, width] or [examples, width], joined along the examples.

    Takes NumPy, JAX and PyTorch arrays, memory maps, dumps, and lists of layers. Holds no copy.

    Attributes:
        layers: the block numbers that are read; those of a dump, or else positions in the array.
        sizes: the examples of each dataset.
    """

    def __init__(
        self,
        *datasets: Any,
        layers: Any = None,
        numbers: Sequence[int] = (),
        rows: np.ndarray | None = None,
    ) -> None:
        """`numbers` name the layers of an array that does not. `rows` are the examples to keep of a single dataset."""
        self._datasets = [_with_layer_axis(x) for x in datasets]
        first = self._datasets[0]
        self._held = [int(layer) for layer in numbers or getattr(first, "layers", range(len(first)))]
        self.depth = first.metadata.depth if isinstance(first, Dump) else max(self._held) + 1
        asked = "all" if layers is None else check_layers(layers)
        self.reading = first.metadata.reading if isinstance(first, Dump) else None
        self.layers = tuple(self._held) if isinstance(asked, str) else self._resolve(asked)
        self._rows = rows if rows is not None and len(rows) < _shape(first)[1] else None
        self.sizes = tuple(_shape(x)[1] if rows is None else len(rows) for x in self._datasets)
        self.examples, self.width = sum(self.sizes), _shape(first)[2]
        self._constant: dict[int, bool] = {}
        self.shape = (len(self._held), self.examples, self.width)

    def origin(self, layer: int) -> Float[np.ndarray, " width"]:
        """What to subtract from float64 features whose offset would use up float32's digits; elsewhere zero."""
        x, origin = self._datasets[0], np.zeros(self.width)
        dtype = str(getattr(x[0] if isinstance(x, list) else x, "dtype", ""))
        if dtype.endswith(("float64", "int64", "int32")):
            values = x[self._held.index(layer)]
            sample = _as_numpy(values[:: max(1, len(values) // 32)])
            with np.errstate(invalid="ignore", over="ignore"):  # Values that are not finite are refused elsewhere.
                median = np.median(sample, axis=0)
                far = np.abs(median) > 256 * np.abs(sample - median).mean(0)
            origin[far] = median[far]
        return origin

    def read(self, layer: int, less_origin: bool = False) -> Float[np.ndarray, "examples width"]:
        """In float32."""
        out, origin = _aligned((self.examples, self.width)), self.origin(layer) * less_origin
        for x, part in zip(self._datasets, np.split(out, np.cumsum(self.sizes)[:-1]), strict=True):
            values = x[self._held.index(layer)]
            values = values if self._rows is None else values[self._rows]
            with np.errstate(over="ignore"):
                part[...] = _as_numpy(values) - origin if origin.any() else _as_numpy(values)
            _release(x)
        return out

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the numbers. Reads every layer, and refuses values that are not finite."""
        digest = hashlib.sha256()
        for layer in self.layers:
            digest.update((x := self._read_finite(layer)).data)
            # Only where float32 blurs the differences between rows, so that other runs keep their hash.
            if (origin := self.origin(layer)).any() and (far := np.abs(origin) > 2**14 * x.std(0, dtype=float)).any():
                exact = self.read(layer, less_origin=True)
                digest.update(exact.data if exact[:, far].any() else b"")
        return digest.hexdigest()[:16]

    @cached_property
    def warnings(self) -> list[str]:
        """Sentences on the layers that can hold no concept. Refuses values that are not finite."""
        for layer in self.layers:
            if layer not in self._constant:
                self._read_finite(layer)
        if not (layers := [layer for layer in self.layers if self._constant[layer]]):
            return []
        where = (
            "every layer" if len(layers) == len(self.layers) else f"layer{'s' * (len(layers) > 1)} {listing(layers)}"
        )
        cause = _WHY_CONSTANT.get(self.reading["pooling"] if self.reading else "", "Check how they were computed.")
        return [f"All examples have the same vector at {where}, so a probe has nothing to read there. {cause}"]

    def _read_finite(self, layer: int) -> np.ndarray:
        x = self.read(layer)
        if not np.isfinite(x).all():
            rows = np.flatnonzero(~np.isfinite(x).all(1))
            rows = rows if self._rows is None else self._rows[rows]
            raise InputError(
                f"The activations are not finite: layer {layer}, row {rows[0]} holds NaN or infinity ({len(rows)} such "
                "rows in this layer). Remove those rows, or compute them again in float32 or bfloat16, not float16."
            )
        self._constant[layer] = _is_constant(x[: self.sizes[0]]) and _is_constant(
            self.read(layer, True)[: self.sizes[0]]
        )
        return x

    def _resolve(self, layers: Sequence[int]) -> tuple[int, ...]:
        chosen = [layer + self.depth if layer < 0 else layer for layer in layers]
        if any(layer not in self._held for layer in chosen):
            raise InputError(
                f"layers (--layers) asks for {list(layers)}, but the activations hold layers {self._held}. "
                "Choose among those, or count back from -1."
            )
        return tuple(dict.fromkeys(int(layer) for layer in chosen))


def _is_constant(x: np.ndarray) -> bool:
    """Up to rounding, since one token that is computed in two batches may differ in its last digits."""
    noise = 1e-6 * np.abs(x[0]) + 1e-25
    return all((np.abs(rows - x[0]) <= noise).all() for rows in (x[-8:], x))


def _as_numpy(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.element_size() < 4 else values
    return np.asarray(values)


def _shape(x: Any) -> tuple[int, ...]:
    return (len(x), *x[0].shape) if isinstance(x, list) else tuple(x.shape)


def _with_layer_axis(x: Any) -> Any:
    if isinstance(x, list | tuple) and x and all(len(getattr(layer, "shape", ())) == 2 for layer in x):
        if len(shapes := {tuple(layer.shape) for layer in x}) > 1:
            raise InputError(f"Layers must all have one shape, but these have {sorted(shapes)}. Probe them apart.")
        x = list(x)
    elif np.ma.is_masked(x):
        raise InputError("Some activations are masked, and probes need all of them. Fill them, or remove those rows.")
    elif hasattr(x, "toarray"):
        x = x.toarray()
    elif not hasattr(x, "shape") or hasattr(x, "to_numpy"):
        try:
            x = np.asarray(x, np.float64)
        except (ValueError, TypeError) as error:
            raise InputError(f"The activations must be an array of numbers: {error}") from None
    shape = _shape(x)
    if len(shape) not in (2, 3) or 0 in shape:
        raise InputError(
            f"Activations must have shape [layers, examples, width] or [examples, width], but theirs is {list(shape)}. "
            "If there is an axis of tokens, pool over it first."
        )
    dtype = getattr(x, "dtype", "")
    if getattr(dtype, "kind", "") in ("O", "U", "S", "M") or "complex" in str(dtype):
        raise InputError(f"Activations must be real numbers, but these are of type {dtype}.")
    return [x] if len(shape) == 2 else x


def _aligned(shape: tuple[int, int]) -> np.ndarray:
    """JAX takes memory on a 64-byte boundary as it is, where it would copy any other."""
    buffer = np.empty(shape[0] * shape[1] + 16, np.float32)
    start = -buffer.ctypes.data % 64 // 4
    return buffer[start : start + shape[0] * shape[1]].reshape(shape)


def _release(x: Any) -> None:
    """Lets go of the pages of a read-only memory map, which would otherwise pile up in this process's memory."""
    base = x[0] if isinstance(x, list) else x
    read_only = isinstance(base, np.memmap) and base.mode == "r"
    while isinstance(base, np.ndarray):
        base = base.base
    if read_only and isinstance(base, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        base.madvise(mmap.MADV_DONTNEED)
