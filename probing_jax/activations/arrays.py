"""Activations and labels made elsewhere."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from probing_jax.activations.array_files import SUFFIXES, Readers, open_arrays
from probing_jax.data.cleaning import describe, warn_of
from probing_jax.data.groups import link, text_key
from probing_jax.data.tables import columns
from probing_jax.data.tables.formats import read_table, refuse_pickle
from probing_jax.data.tables.grid import TEXT_NAMES, name_key
from probing_jax.data.targets import Targets, as_targets
from probing_jax.errors import InputError
from probing_jax.support.files import StrPath
from probing_jax.support.phrases import listed, suggest


@dataclass(frozen=True, eq=False)
class StoredActivations:
    """`values` is [layers, examples, width], in the file's own type. `layers` numbers its first axis."""

    values: np.ndarray
    layers: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Labels:
    """One row for each example, in the file's order, with NaN where a label is missing."""

    targets: Targets
    groups: np.ndarray | None
    notes: tuple[str, ...]
    warnings: tuple[str, ...] = ()  # What weakens any result on these labels.


def read_activations(source: StrPath) -> StoredActivations:
    """Reads [layers, examples, width] or [examples, width]. "FILE:NAME" picks one array of several.

    Arrays named like layer_0, layer_1, ... are stacked, which takes memory, as does a compressed .npz.
    """
    path, key = _parse_source(source)
    readers = open_arrays(path)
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
    return StoredActivations(values, layers or tuple(range(len(values))))


def read_labels(
    source: StrPath,
    activations: StoredActivations | None = None,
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
    groups, notes, doubts = None, [], []
    if path.suffix.lower() in SUFFIXES:
        readers = open_arrays(path)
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
        _check_count(path, (len(table),), activations, table.notes)
        taken = [i for i, name in enumerate(table.header) if name_key(name) in TEXT_NAMES - set(label_columns or ())]
        taken = [table.find(text_column)] if text_column else taken
        keys = [[text_key(text) or None for text in columns.read_text_column(table, i)] for i in taken[:1]]
        notes += [*table.notes, *(f"Rows with the same {table.header[i]!r} share a fold." for i in taken[:1])]
        if group_column:
            keys.append(columns.read_groups(table, group_column))
            taken.append(table.find(group_column))
            notes.append(columns.describe_groups(group_column, keys[-1]))
            doubts += columns.group_doubts(table, group_column, keys[-1])
        chosen = columns.find_label_columns(table, label_columns, taken)
        targets = columns.read_targets(table, chosen, task, positive)
        groups = link(*keys) if keys else None
        notes.append(f"Labels come from {listed([table.header[i] for i in chosen])}.")
    if unlabelled := int(np.isnan(targets.values).all(axis=1).sum()):
        notes.append(f"{unlabelled:,} examples have no label.")
    return Labels(targets, groups, (*notes, describe(targets)), warn_of(path.name, doubts))


def _check_count(
    path: Path, shape: tuple[int, ...], activations: StoredActivations | None, notes: Sequence[str] = ()
) -> None:
    if activations is None or shape[:1] == activations.values.shape[1:2]:
        return
    layers, examples, width = activations.values.shape
    advice = " ".join([*notes, "Give one row of labels for each example, in the same order, with NA where unknown."])
    if shape[:1] in ((layers,), (width,)):
        advice = "The axes of the activations seem to be in another order: transpose them."
    elif shape[1:] == (examples,):
        advice = "The labels seem to be [labels, examples]: transpose them."
    raise InputError(
        f"The labels in {path} have shape {list(shape)}, but the activations are {[layers, examples, width]}, "
        f"which is read as [layers, examples, width]. {advice}"
    )


def _parse_source(source: StrPath) -> tuple[Path, str]:
    keyed = re.fullmatch(r"(.*\.(?:npz|safetensors)):(.+)", os.fspath(source), re.IGNORECASE)
    path = Path(keyed[1] if keyed else source).expanduser()
    refuse_pickle(path, ".npy, .npz or .safetensors")
    return path, keyed[2] if keyed else ""


def _pick(path: Path, readers: Readers, key: str, usual: Sequence[str]) -> np.ndarray:
    if key and key not in readers:
        raise InputError(f"{path} has no array {key!r}.{suggest(key, readers)} It holds {listed(list(readers))}.")
    names = [key] if key else [name for name in readers if name.lower() in usual] or list(readers)
    if len(names) != 1:
        raise InputError(f"Cannot tell which array of {path} to take: {listed(names)}. Name it as {path}:NAME.")
    return readers[names[0]]()
