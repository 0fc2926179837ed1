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
from safetensors import SafetensorError, safe_open

from probing_jax.activations.slabs import dense
from probing_jax.data.user_files import missing_file
from probing_jax.errors import InputError

SUFFIXES = (".npy", ".npz", ".safetensors")
_TENSOR_TYPES = {"BF16": ml_dtypes.bfloat16, "BOOL": "?"} | {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "FIU" for size in (1, 2, 4, 8)
}
Readers = dict[str, Callable[[], np.ndarray]]


def open_arrays(path: Path, limit: int) -> Readers:
    """A reader for each array, so that one that is not wanted is never touched.

    Compressed arrays cannot be mapped, and are refused once those that are read pass `limit` bytes in all.
    """
    if not os.path.exists(path):
        raise missing_file(path)
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"{path} is not one of {', '.join(SUFFIXES)}. Save it with numpy.save or safetensors.")
    readers: Readers = {"array": partial(_map_npy, path, 0)}
    if suffix != ".npy":
        readers = _guarded(path, partial(_list_npz, path, limit) if suffix == ".npz" else partial(_list_tensors, path))
    return {name: partial(_guarded, path, read) for name, read in readers.items()}


def _guarded(path: Path, read: Callable[[], Any]) -> Any:
    try:
        return read()
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error, SafetensorError) as error:
        raise InputError(f"{path} is cut short or not a {path.suffix} file ({error}). Save it again.") from None


def _list_npz(path: Path, limit: int) -> Readers:
    unpacked = {}

    def read(part: zipfile.ZipInfo) -> np.ndarray:
        unpacked[part.filename] = 0 if part.compress_type == zipfile.ZIP_STORED else part.file_size
        if sum(unpacked.values()) > limit:
            raise InputError(
                f"{path} unpacks to more than the {limit // 2**20:,} MiB that there is room for in memory. Save it "
                "with numpy.save or numpy.savez, whose files are read from disk."
            )
        return _read_member(path, part)

    with zipfile.ZipFile(path) as archive:
        readers: Readers = {part.filename.removesuffix(".npy"): partial(read, part) for part in archive.infolist()}
    if {"format", "shape", "data"} <= set(readers):  # As scipy.sparse.save_npz writes a matrix.
        return {"array": partial(_read_sparse, path, readers)}
    return readers


def _read_sparse(path: Path, parts: Readers) -> np.ndarray:
    from scipy import sparse

    for read in parts.values():  # Which checks their sizes, and that none is a pickle.
        read()
    return dense(sparse.load_npz(path))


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
    # The library checks the file, but would copy a tensor into memory and has no bfloat16 for NumPy.
    with safe_open(path, "numpy") as checked, path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        return {name: partial(_map_tensor, path, file.tell(), header[name]) for name in checked.offset_keys()}


def _map_tensor(path: Path, start: int, entry: dict[str, Any]) -> np.ndarray:
    if entry["dtype"] not in _TENSOR_TYPES:
        raise InputError(f"{path} holds {entry['dtype']}, which we cannot read. Save it as float32 or bfloat16.")
    dtype: Any = _TENSOR_TYPES[entry["dtype"]]
    return np.memmap(path, dtype, "r", start + entry["data_offsets"][0], tuple(entry["shape"]))
