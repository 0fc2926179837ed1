"""Activations and labels made elsewhere."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import psutil
from jaxtyping import Float

from probing_jax.activations.array_files import SUFFIXES, Readers, open_arrays
from probing_jax.data.cleaning import RawData, as_dataset
from probing_jax.data.dataset import Dataset
from probing_jax.data.label_values import Label
from probing_jax.data.limits import MAX_FILE_BYTES
from probing_jax.data.readers.formats import read_table, refuse_pickle
from probing_jax.data.readers.group_column import NO_GROUPS, find_row_groups
from probing_jax.data.readers.options import ColumnOptions
from probing_jax.data.readers.parts import read_parts
from probing_jax.data.readers.rows import read_label_table
from probing_jax.data.readers.split_column import read_split
from probing_jax.data.readers.table import GROUP_NAMES, Table, name_key
from probing_jax.data.targets import as_targets
from probing_jax.errors import InputError
from probing_jax.support.files import StrPath
from probing_jax.support.phrases import listed, suggest

# The usual names of arrays. The first of each goes before the others.
_ACTIVATIONS = ("activations", "x", "hidden_states", "embeddings", "features")
_LABELS = ("labels", "label", "y", "targets")
_LAYER_STEM = re.compile(r".*(layer|block|hidden|resid).*|(act|acts|activations?|[hl])?[\W_]*", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class StoredActivations:
    """`values` is in the file's own type. `layers` numbers its first axis. It is indexed as an array is."""

    values: Float[np.ndarray, "layers *heads examples width"]
    layers: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.values[index]


def read_activations(source: StrPath) -> StoredActivations:
    """Reads activations, with or without axes of layers and heads. "FILE:NAME" picks one array of several.

    Arrays named like layer_0, layer_1, ... are stacked, which takes memory, as does a compressed .npz.
    """
    path, key = _parse_source(source)
    readers = open_arrays(path, psutil.virtual_memory().available // 2)
    layers = {} if key else _layer_names(path, readers)
    if layers:
        names = list(layers)
        parts = [readers[name]() for name in names]
        if len({part.shape for part in parts}) > 1 or parts[0].ndim != 2:
            shapes = ", ".join(f"{name} is {list(part.shape)}" for name, part in zip(names, parts, strict=True))
            raise InputError(f"The layers in {path} must all be [examples, width], but {shapes}.")
        values = np.stack(parts)
    else:
        values = readers[_pick(path, readers, key, _ACTIVATIONS)]()
    if values.ndim not in (2, 3, 4) or not values.size:
        raise InputError(
            "Activations must be [layers, examples, width], [examples, width] or [layers, heads, examples, width], but "
            f"{path} holds {list(values.shape)}. If one axis is for tokens, pool over it first."
        )
    if values.dtype.kind != "f" and values.dtype != ml_dtypes.bfloat16:
        raise InputError(f"Activations must be floating-point numbers, but {path} holds {values.dtype}. Convert them.")
    values = values[None] if values.ndim == 2 else values
    return StoredActivations(values, tuple(layers.values()) or tuple(range(len(values))))


def read_labels(
    source: StrPath,
    activations: StoredActivations | None = None,
    *,
    task: str | None = None,
    positive: Label | None = None,
    other_columns: Sequence[str] = (),
    **columns: object,
) -> Dataset:
    """Reads labels from an array or a table, and checks that there is one row for each example of `activations`.

    No row is left out: a missing label is NaN. The dataset has texts only if the file has. `columns` are the options
    of `load_dataset`. In a file of several arrays they name arrays, and one called "groups" is used. A table gives all
    its other columns, and a file of arrays only `other_columns`, since any other array may be huge.
    """
    path, key = _parse_source(source)
    options = ColumnOptions.of(**columns)
    if path.suffix.lower() in SUFFIXES:
        if options.file_column:
            raise InputError(f"file_column (--file_column) needs a table of labels, such as a CSV file, not {path}.")
        values, rows = _from_arrays(path, key, options, other_columns)
        _check_count(path, values.shape, activations)
        for name, cells in rows.columns.items():
            if cells.shape != values.shape[:1]:
                raise InputError(f"{name!r} in {path} is {list(cells.shape)}, but there are {len(values):,} labels.")
        rows.targets = as_targets(values, task, positive=positive)
    else:
        table = read_parts(path, options, lines=False) or read_table(path, options)
        _check_count(path, (len(table),), activations, table.notes)
        rows = read_label_table(table, options, task, positive)
    if options.group_column is None and rows.groups is None:
        find_row_groups(str(path), rows)
    assert rows.targets is not None
    if unlabelled := int(np.isnan(rows.targets.values).all(axis=1).sum()):
        rows.notes.append(f"{unlabelled:,} examples have no label.")
    return as_dataset(path.name, rows, np.arange(len(rows.targets)))


def _from_arrays(path: Path, key: str, options: ColumnOptions, others: Sequence[str]) -> tuple[np.ndarray, RawData]:
    """The array of labels, and what the other arrays say of the examples."""
    readers = open_arrays(path, MAX_FILE_BYTES)
    if len(names := {key, *options.label_columns} - {""}) > 1:
        raise InputError(f"Only one array of {path} can be the labels, not {listed(sorted(names))}. Stack them.")
    name = _pick(path, readers, next(iter(names), ""), _LABELS)
    group = None if options.group_column == NO_GROUPS else options.group_column
    found = [other for other in readers if name_key(other) in GROUP_NAMES and other != name]
    if options.group_column is not None:
        found = []
    elif "groups" in found:
        group = "groups"
    wanted = filter(None, (group, options.text_column, options.split_column, *found, *others))
    arrays = {other: np.atleast_1d(readers[_pick(path, readers, other, ())]()) for other in wanted}
    rows = RawData([], columns=arrays, place=lambda row: f"{path}, row {row}")
    rows.notes += [f"Labels come from {name!r}."] * (len(readers) > 1)
    if group:
        rows.groups = arrays[group]
        rows.notes.append(f"Examples with the same {group!r} share a fold.")
    if options.text_column:
        rows.texts = [
            text.decode(errors="replace") if isinstance(text, bytes) else str(text)
            for text in arrays[options.text_column]
        ]
    if options.split_column:
        cells = arrays[options.split_column].tolist()
        rows.split = read_split(Table(str(path), [options.split_column], [cells], range(len(cells)), "row"), [0])
    return readers[name](), rows


def _check_count(
    path: Path, shape: tuple[int, ...], activations: StoredActivations | None, notes: Sequence[str] = ()
) -> None:
    if activations is None or shape[:1] == activations.values.shape[-2:-1]:
        return
    axes = "layers, heads, examples, width" if activations.values.ndim == 4 else "layers, examples, width"
    raise InputError(
        f"The labels in {path} have shape {list(shape)}, but the activations are {list(activations.values.shape)}, "
        f"which is read as [{axes}]. If the axes are in another order, transpose them; if one is for tokens, pool over "
        f"it. Give one row of labels for each example, in the same order, with NA where unknown. {' '.join(notes)}"
    )


def _parse_source(source: StrPath) -> tuple[Path, str]:
    keyed = re.fullmatch(r"(.*\.(?:npz|safetensors)):(.+)", os.fspath(source), re.IGNORECASE)
    path = Path(keyed[1] if keyed else source).expanduser()
    refuse_pickle(path, ".npy, .npz or .safetensors")
    return path, keyed[2] if keyed else ""


def _layer_names(path: Path, readers: Readers) -> dict[str, int]:
    """The arrays that are one layer each, with their numbers, in order. A digit alone, as in umap2d, makes no layer."""
    usual = {name.lower() for name in readers} & set(_ACTIVATIONS)
    if "activations" in usual:
        return {}
    series: dict[tuple[str, str], dict[str, int]] = {}
    for name in readers:
        if (match := re.fullmatch(r"(\D*)(\d+)(\D*)", name)) and match[1] != "arr_":
            series.setdefault((match[1], match[3]), {})[name] = int(match[2])
    found = [one for (stem, _), one in series.items() if _LAYER_STEM.fullmatch(stem) and (len(one) > 1 or not usual)]
    if len(found) > 1:
        raise InputError(
            f"{path} holds several series of layers, such as {listed(min(members) for members in found)}. "
            f"Save one series on its own, or name one array as {path}:NAME."
        )
    if found and (negative := [name for name in found[0] if re.search(r"(^|[\W_])-\d", name)]):
        raise InputError(f"{path} counts layers from the end ({listed(negative)}). Number them from the first, as 0.")
    return dict(sorted(found[0].items(), key=lambda item: item[1])) if found else {}


def _pick(path: Path, readers: Readers, key: str, usual: Sequence[str]) -> str:
    if key and key not in readers:
        raise InputError(f"{path} has no array {key!r}.{suggest(key, readers)} It holds {listed(list(readers))}.")
    if key:
        return key
    names = [name for name in readers if name.lower() == usual[0]] or [n for n in readers if n.lower() in usual]
    if not names and len(readers) == 1:
        names = [name for name in readers if name.lower() not in ("activations", "labels")]
    if len(names) != 1:
        raise InputError(
            f"Cannot tell which array of {path} holds the {usual[0]}: {listed(names or readers)}. "
            f"Name it as {path}:NAME. Arrays that are a layer each must be called layer_0, layer_1 and so on."
        )
    return names[0]
