"""A file for each class."""

import bisect
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from probing_jax.data.cleaning import RawData
from probing_jax.data.readers.columns import as_array
from probing_jax.data.readers.options import ColumnOptions
from probing_jax.data.readers.rows import read_unlabelled
from probing_jax.data.targets import Targets
from probing_jax.errors import InputError
from probing_jax.support.files import StrPath


def class_names(files: Sequence[StrPath]) -> tuple[str, ...]:
    """The files' names without their suffixes, or their folders' where the names are the same."""
    paths = [Path(file).expanduser().absolute() for file in files]
    stems = [Path(path.name.removesuffix(".gz")).stem for path in paths]
    for names in (stems, [path.parent.name for path in paths]):
        if len(set(names)) == len(paths) > 1:
            return tuple(names)
    raise InputError(
        f"class_files (--class_files) takes two or more files with different names, one for each class, not {stems}."
    )


def read_class_files(files: Sequence[StrPath], options: ColumnOptions) -> RawData:
    """The rows of all files, counted through. Each file is read on its own, so their formats may differ."""
    if clash := [option for option in ("label_columns", "pair_columns", "choice_column") if option in options.given]:
        raise InputError(f"class_files (--class_files) and {clash[0]} (--{clash[0]}) both give the labels. Remove one.")
    classes, parts = class_names(files), [read_unlabelled(file, options) for file in files]
    if len({(part.spans is None, isinstance(part.texts[0], str)) for part in parts}) > 1:
        raise InputError(f"The files of {', '.join(classes)} must all hold texts, or conversations, or words.")
    sizes = [len(part.texts) for part in parts]
    starts = np.cumsum([0, *sizes]).tolist()

    def joined(attribute: str) -> list[object] | None:
        columns = [getattr(part, attribute) for part in parts]
        return None if any(column is None for column in columns) else [cell for column in columns for cell in column]

    def place(row: int) -> str:
        file = bisect.bisect_right(starts, row) - 1
        return parts[file].place(row - starts[file])

    def cells(name: str) -> np.ndarray:
        own = (part.columns.get(name, [None] * len(part.texts)) for part in parts)
        return as_array([cell for column in own for cell in column])

    positions: list[int] = []
    for part in parts:
        own = np.arange(len(part.texts)) if part.positions is None else np.asarray(part.positions)
        positions += (own + (positions[-1] + 1 if positions else 0)).tolist()
    values = np.repeat(np.arange(len(parts), dtype=np.float32), sizes)[:, None]
    return RawData(
        [text for part in parts for text in part.texts],
        Targets(values, "binary" if len(parts) == 2 else "multiclass", ("label",), classes),
        groups=joined("groups"),
        split=joined("split"),
        positions=positions,
        spans=None if parts[0].spans is None else np.concatenate([np.asarray(part.spans) for part in parts]),
        columns={name: cells(name) for part in parts for name in part.columns},
        notes=[f"{name}: {note}" for name, part in zip(classes, parts, strict=True) for note in part.notes],
        warnings=[doubt for part in parts for doubt in part.warnings],
        place=place,
    )
