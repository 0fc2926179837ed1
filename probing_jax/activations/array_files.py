"""The arrays in .npy, .npz and .safetensors files: mapped from disk where the format allows, and never unpickled."""

import json
import math
import os
import struct
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np

from probing_jax.data.user_files import missing_file
from probing_jax.errors import InputError

SUFFIXES = (".npy", ".npz", ".safetensors")
_TENSOR_TYPES = {"BF16": ml_dtypes.bfloat16, "BOOL": "?"} | {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "FIU" for size in (1, 2, 4, 8)
}
Readers = dict[str, Callable[[], np.ndarray]]


def open_arrays(path: Path) -> Readers:
    """A reader for each array, so that one that is not wanted is never touched."""
    if not os.path.exists(path):
        raise missing_file(path)
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"{path} is not one of {', '.join(SUFFIXES)}. Save it with numpy.save or safetensors.")
    lister = {".npy": _list_npy, ".npz": _list_npz, ".safetensors": _list_tensors}[path.suffix.lower()]
    return {name: partial(_guarded, path, read) for name, read in _guarded(path, partial(lister, path)).items()}


def _guarded(path: Path, read: Callable[[], Any]) -> Any:
    from safetensors import SafetensorError

    try:
        return read()
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error, SafetensorError) as error:
        raise InputError(
            f"{path} is damaged, cut short or not a {path.suffix} file ({error}). Save it again."
        ) from None


def _list_npy(path: Path) -> Readers:
    return {"array": partial(_map_npy, path, 0)}


def _list_npz(path: Path) -> Readers:
    with zipfile.ZipFile(path) as archive:
        return {part.filename.removesuffix(".npy"): partial(_read_member, path, part) for part in archive.infolist()}


def _read_member(path: Path, part: zipfile.ZipInfo) -> np.ndarray:
    if part.compress_type == zipfile.ZIP_STORED:
        with path.open("rb") as file:
            # A member's own header has 30 bytes, and ends with the lengths of two fields that follow it.
            file.seek(part.header_offset + 26)
            return _map_npy(path, part.header_offset + 30 + sum(struct.unpack("<HH", file.read(4))))
    with zipfile.ZipFile(path) as archive, archive.open(part) as member:
        shape, order, dtype = _read_header(path, member)
        return np.frombuffer(member.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape, order=order)


def _map_npy(path: Path, start: int) -> np.ndarray:
    with path.open("rb") as file:
        file.seek(start)
        shape, order, dtype = _read_header(path, file)
        return np.memmap(path, dtype, "r", file.tell(), shape, order)


def _read_header(path: Path, file: IO[bytes]) -> tuple[tuple[int, ...], Any, np.dtype]:
    old = np.lib.format.read_magic(file) == (1, 0)
    shape, fortran, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(file)
    if dtype.hasobject:
        raise InputError(
            f"{path} holds pickled Python objects, which can run code and are never opened. "
            "Save an array of numbers, or of strings with .astype(str)."
        )
    # NumPy saves bfloat16 as two raw bytes.
    return shape, "F" if fortran else "C", np.dtype(ml_dtypes.bfloat16) if dtype == np.dtype("V2") else dtype


def _list_tensors(path: Path) -> Readers:
    from safetensors import safe_open

    # The library checks the file, but would copy a tensor into memory and has no bfloat16 for NumPy.
    with safe_open(path, "numpy") as checked, path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        return {name: partial(_map_tensor, path, file.tell(), header[name]) for name in checked.offset_keys()}


def _map_tensor(path: Path, start: int, entry: dict[str, Any]) -> np.ndarray:
    if entry["dtype"] not in _TENSOR_TYPES:
        raise InputError(f"{path} holds {entry['dtype']}, which we cannot read. Save it as float32 or bfloat16.")
    dtype: Any = _TENSOR_TYPES[entry["dtype"]]
    return np.memmap(path, dtype, "r", start + entry["data_offsets"][0], tuple(entry["shape"]))
