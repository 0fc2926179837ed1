"""Activations and labels made elsewhere. Arrays are mapped from disk where the format allows, and never unpickled."""

import json
import math
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np

from probing_jax.data import columns
from probing_jax.data.cleaning import describe
from probing_jax.data.dataset import link, text_key
from probing_jax.data.files import missing_file, suggest
from probing_jax.data.formats import read_table, refuse_pickle
from probing_jax.data.table import TEXT_NAMES, listed, name_key
from probing_jax.data.targets import Targets, as_targets
from probing_jax.errors import InputError

_SUFFIXES = (".npy", ".npz", ".safetensors")
_TENSOR_TYPES = {"BF16": ml_dtypes.bfloat16, "BOOL": "?"} | {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "FIU" for size in (1, 2, 4, 8)
}
_Readers = dict[str, Callable[[], np.ndarray]]


@dataclass(frozen=True, eq=False)
class Activations:
    """`values` is [layers, examples, width], in the file's own type. `layers` numbers its first axis."""

    values: np.ndarray
    layers: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Labels:
    """One row for each example, in the file's order, with NaN where a label is missing."""

    targets: Targets
    groups: np.ndarray | None
    notes: tuple[str, ...]


def read_activations(source: str | os.PathLike[str]) -> Activations:
    """Reads [layers, examples, width] or [examples, width]. "FILE:NAME" picks one array of several.

    Arrays named like layer_0, layer_1, ... are stacked, which takes memory, as does a compressed .npz.
    """
    path, key = _parse_source(source)
    readers = _open(path)
    numbered = [(match, name) for name in readers if (match := re.fullmatch(r"(\D*)(\d+)(\D*)", name))]
    layers: tuple[int, ...] = ()
    if not key and numbered and len({match.group(1, 3) for match, _ in numbered}) == 1 and numbered[0][0][1] != "arr_":
        layers, names = zip(*sorted((int(match[2]), name) for match, name in numbered), strict=True)
        parts = [readers[name]() for name in names]
        if len({part.shape for part in parts}) > 1 or parts[0].ndim != 2:
            shapes = ", ".join(f"{name} is {list(part.shape)}" for name, part in zip(names, parts, strict=True))
            raise InputError(f"The layers in {path} must all be [examples, width], but {shapes}.")
        values = np.stack(parts)
    else:
        values = _pick(path, readers, key, ("activations", "x", "hidden_states", "embeddings", "features"))
    if values.ndim not in (2, 3) or not values.size:
        raise InputError(
            f"Activations must be [layers, examples, width] or [examples, width], but {path} holds "
            f"{list(values.shape)}. If one axis is for tokens, pool over it first."
        )
    if values.dtype.kind != "f" and values.dtype != ml_dtypes.bfloat16:
        raise InputError(f"Activations must be floating-point numbers, but {path} holds {values.dtype}. Convert them.")
    values = values if values.ndim == 3 else values[None]
    return Activations(values, layers or tuple(range(len(values))))


def read_labels(
    source: str | os.PathLike[str],
    activations: Activations | None = None,
    *,
    text_column: str | None = None,
    label_columns: Sequence[str] | None = None,
    group_column: str | None = None,
    task: str | None = None,
    positive: Any = None,
    sheet: str | None = None,
) -> Labels:
    """Reads labels from an array or a table, and checks that there is one row for each example of `activations`.

    In a file of several arrays, `label_columns` and `group_column` name arrays, and one called "groups" is used.
    """
    path, key = _parse_source(source)
    groups, notes = None, []
    if path.suffix.lower() in _SUFFIXES:
        readers = _open(path)
        if label_columns and len(label_columns) > 1:
            raise InputError(f"label_columns (--label_columns) can name only one array of {path}. Stack the labels.")
        values = _pick(path, readers, key or next(iter(label_columns or ()), ""), ("labels", "label", "y", "targets"))
        _check_count(path, values.shape, activations)
        targets = as_targets(values, task, positive=positive)
        if name := group_column or ("groups" if "groups" in readers else ""):
            ids = _pick(path, readers, name, ())
            if ids.shape != (len(targets),):
                raise InputError(f"{name!r} in {path} is {list(ids.shape)}, but there are {len(targets):,} labels.")
            groups = link(ids)
            notes.append(f"Examples with the same {name!r} share a fold.")
    else:
        table = read_table(path, [*(label_columns or ()), *([group_column] if group_column else [])], sheet)
        _check_count(path, (len(table),), activations)
        taken = [i for i, name in enumerate(table.header) if name_key(name) in TEXT_NAMES - set(label_columns or ())]
        taken = [table.find(text_column)] if text_column else taken
        keys = [[text_key(text) or None for text in columns.read_text_column(table, i)] for i in taken[:1]]
        notes += [*table.notes, *(f"Rows with the same {table.header[i]!r} share a fold." for i in taken[:1])]
        if group_column:
            keys.append(columns.read_groups(table, group_column))
            taken.append(table.find(group_column))
            notes.append(f"Rows with the same {group_column!r} share a fold.")
        chosen = columns.find_label_columns(table, label_columns, taken)
        targets = columns.read_targets(table, chosen, task, positive)
        groups = link(*keys) if keys else None
        notes.append(f"Labels come from {listed([table.header[i] for i in chosen])}.")
    if unlabelled := int(np.isnan(targets.values).all(axis=1).sum()):
        notes.append(f"{unlabelled:,} examples have no label.")
    return Labels(targets, groups, (*notes, describe(targets)))


def _check_count(path: Path, shape: tuple[int, ...], activations: Activations | None) -> None:
    if activations is None or shape[:1] == activations.values.shape[1:2]:
        return
    layers, examples, width = activations.values.shape
    advice = "Give one row of labels for each example, in the same order."
    if shape[:1] in ((layers,), (width,)):
        advice = "The axes of the activations seem to be in another order: transpose them."
    elif shape[1:] == (examples,):
        advice = "The labels seem to be [labels, examples]: transpose them."
    raise InputError(
        f"The labels in {path} have shape {list(shape)}, but the activations are {[layers, examples, width]}, "
        f"which is read as [layers, examples, width]. {advice}"
    )


def _parse_source(source: str | os.PathLike[str]) -> tuple[Path, str]:
    keyed = re.fullmatch(r"(.*\.(?:npz|safetensors)):(.+)", os.fspath(source), re.IGNORECASE)
    path = Path(keyed[1] if keyed else source).expanduser()
    refuse_pickle(path, ".npy, .npz or .safetensors")
    return path, keyed[2] if keyed else ""


def _pick(path: Path, readers: _Readers, key: str, usual: Sequence[str]) -> np.ndarray:
    if key and key not in readers:
        raise InputError(f"{path} has no array {key!r}.{suggest(key, readers)} It holds {listed(list(readers))}.")
    names = [key] if key else [name for name in readers if name.lower() in usual] or list(readers)
    if len(names) != 1:
        raise InputError(f"Cannot tell which array of {path} to take: {listed(names)}. Name it as {path}:NAME.")
    return readers[names[0]]()


def _open(path: Path) -> _Readers:
    """A reader for each array, so that one that is not wanted is never touched."""
    if not os.path.exists(path):
        raise missing_file(path)
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"{path} is not one of {', '.join(_SUFFIXES)}. Save it with numpy.save or safetensors.")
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


def _list_npy(path: Path) -> _Readers:
    return {"array": partial(_map_npy, path, 0)}


def _list_npz(path: Path) -> _Readers:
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


def _list_tensors(path: Path) -> _Readers:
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
