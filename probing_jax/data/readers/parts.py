"""A file for each part of the publisher's split, as in {"train": "a.csv", "test": "b.csv"} or a folder of them."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from probing_jax.data.readers.formats import Source, read_table
from probing_jax.data.readers.options import ColumnOptions
from probing_jax.data.readers.split_column import PARTS
from probing_jax.data.readers.table import Table, name_key, stacked
from probing_jax.errors import InputError
from probing_jax.support.phrases import listed

_DATA_FILE = re.compile(r"[^.~].*\.(csv|tsv|jsonl?|ndjson|parquet|xlsx|txt|conllu?|train|dev|test)(\.gz)?")
_SHARD = re.compile(r"-\d+-of-\d+")
_STEMS = {"train": "train(ing)?", "dev": "dev(el(opment)?)?|val(id|idation)?", "test": "test(ing)?"}


def read_parts(source: Source, options: ColumnOptions, lines: bool) -> Table | None:
    """The parts' rows in turn, with a column "split". None if the source is one table."""
    if isinstance(source, str | os.PathLike) and (folder := Path(source).expanduser()).is_dir():
        name, parts = folder.resolve().name, _in_folder(folder)
    elif isinstance(source, Mapping) and source and all(map(_is_table, source.values())):
        paths = [Path(each).name for each in source.values() if isinstance(each, str | os.PathLike)]
        name, parts = "+".join(paths) or "data", [(_part(key), each) for key, each in source.items()]
    else:
        return None
    if options.split_column:
        raise InputError(f"The files of {name} give its split. Remove split_column (--split_column).")
    tables = [read_table(each, options, lines) for _, each in parts]
    if len({str(table.class_names) for table in tables}) > 1:
        raise InputError(f"The parts of {name} number their classes differently. Write the classes' names.")
    if options.file_column and len({table.folder for table in tables}) > 1:
        raise InputError(f"The paths in file_column count from the tables' folder, so put those of {name} in one.")
    marked = (
        table.with_columns({"split": [part] * len(table)}) for (part, _), table in zip(parts, tables, strict=True)
    )
    table = stacked(name, list(marked))
    table.class_names = tables[0].class_names
    if files := [f"{Path(each).name} ({part})" for part, each in parts if isinstance(each, str | os.PathLike)]:
        table.notes.insert(0, f"Read {', '.join(files)}.")
    return table


def _is_table(value: object) -> bool:
    return isinstance(value, str | os.PathLike) or hasattr(value, "columns") or hasattr(value, "num_rows")


def _part(key: object) -> str:
    if name_key(key) not in PARTS:
        raise InputError(f"A dict of files or tables is a split, whose keys are train, dev and test, not {key!r}.")
    return PARTS[name_key(key)]


def _in_folder(folder: Path) -> list[tuple[str, Source]]:
    """A part's name as a whole word goes before one inside a word, since "latest" and "devices" are no parts."""
    names = sorted(file.name for file in folder.iterdir() if file.is_file() and _DATA_FILE.fullmatch(file.name.lower()))
    names = [name for name in names if ".conllu" in name] or names  # A treebank comes with its plain texts.
    for edge in (r"(?<![a-z])({})(?![a-z])", "{}"):
        found = {part: [n for n in names if re.search(edge.format(stem), n.lower())] for part, stem in _STEMS.items()}
        if sum(map(bool, found.values())) > 1:
            break
    else:
        raise InputError(
            f"{folder} is a folder, and needs a file for each part of a split, named like train.csv, dev.csv and "
            f"test.csv. It holds {listed(names) or 'no table'}. Rename them, or name one file."
        )
    for part, own in found.items():
        others = {name for other in found.keys() - {part} for name in found[other]}
        if len({_SHARD.sub("", name) for name in own}) > 1 or others.intersection(own):
            raise InputError(
                f"Cannot tell which file of {folder} is its {part} part: {listed(own)}. Leave one for each part in the "
                'folder, or name them in Python, as in {"train": "a.csv", "test": "b.csv"}.'
            )
    return [(part, folder / name) for part, own in found.items() for name in own]
