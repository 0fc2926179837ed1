"""Tables whose rows are images or clips."""

import os
from dataclasses import replace

from probing_jax.data.cleaning import RawData
from probing_jax.data.media.decoding import SUFFIXES
from probing_jax.data.media.examples import survey
from probing_jax.data.media.in_memory import MediaFile, is_temporary
from probing_jax.data.readers.options import RESHAPING, ColumnOptions
from probing_jax.data.readers.table import Table
from probing_jax.errors import InputError
from probing_jax.support.phrases import listed

_NEARLY_BLACK = 17  # Of 255. The largest value of 12 bits comes to 16.


def with_file_column(table: Table, options: ColumnOptions) -> ColumnOptions:
    """A column that held images or clips is the one of files, unless the options ask for texts."""
    if {"file_column", "text_column", *RESHAPING} & set(options.given):
        return options
    firsts = (next((cell for cell in cells if cell is not None), None) for cells in table.columns)
    found = [name for name, cell in zip(table.header, firsts, strict=True) if isinstance(cell, MediaFile)]
    if found[1:]:
        raise InputError(
            f"{table.name} has images or clips in {listed(found)}. Choose one with file_column (--file_column)."
        )
    return replace(options, file_column=found[0]) if found else options


def holds_media(table: Table, options: ColumnOptions) -> bool:
    """Whether the files are images or clips, by their names. Those of stored activations are not."""
    cells = table.columns[table.find(options.file_column or "", "file_column")]
    return any(
        isinstance(cell, MediaFile) or os.path.splitext(str(cell).strip())[1].lower() in SUFFIXES for cell in cells
    )


def add_media(table: Table, rows: RawData) -> None:
    """Decodes each row's file. It is named by its path from the table's folder."""
    paths, folder = rows.files or [], os.path.join(os.path.abspath(table.folder), "")
    names = [table.place(row) if is_temporary(path) else path.removeprefix(folder) for row, path in enumerate(paths)]
    names = [name.encode(errors="replace").decode() for name in names]  # A file's name need not be UTF-8.
    rows.media = survey(paths, names)
    rows.place = names.__getitem__
    if rows.media[0].kind == "image" and max(each.sketch.max() for each in rows.media) < _NEARLY_BLACK:
        rows.warnings.append("Every image is nearly black. If they use 12 bits or fewer of 16, scale them to all 16.")
