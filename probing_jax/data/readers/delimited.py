"""CSV and TSV, whatever their separator."""

import csv
import io
import re
import statistics
from collections import Counter
from collections.abc import Collection
from typing import Any

from probing_jax.data.readers.header import HEADER_ROWS, Grid, from_grid, known_names
from probing_jax.data.readers.table import Table
from probing_jax.errors import InputError

_SEPARATORS = "\t;|,"  # On a tie the earlier wins, since texts are full of commas.
_ONE_COLUMN = "\x1f"  # A separator that texts do not contain.
_DECIMAL = re.compile(r"^-?\d+\.\d+$")  # Measurements seldom recur, so all count as one value.


def read_delimited(name: str, text: str, wanted: Collection[str]) -> Table:
    text = re.sub(r'\A"?sep=."?[,;\t]*(?=[\r\n])', "", text.rstrip("\x1a"))  # What Excel and old Windows tools add.
    previous = csv.field_size_limit(2**31 - 1)  # It is global, and lower than our limit on a text.
    try:
        return from_grid(name, _parse(text, _find_separator(text[: 2**16], wanted)), wanted, "line")
    except csv.Error as error:
        raise InputError(
            f"{name}, line {error}: a cell opens with a double quote that does not close at its end. Enclose the whole "
            'cell in quotes and double those inside it (""), or check that the file is complete.'
        ) from None
    finally:
        csv.field_size_limit(previous)


def _rows(text: str, separator: str, **dialect: Any) -> Grid:
    """Each filled row with the line on which it starts. A fault in the quotes raises csv.Error(line)."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, **dialect)
    rows, line = [], 1
    try:
        for cells in reader:
            rows.append((line, cells))
            line = reader.line_num + 1
    except csv.Error:
        raise csv.Error(line) from None
    return [row for row in rows if "".join(row[1]).strip()]


def _find_separator(text: str, wanted: Collection[str]) -> str:
    """The one that uncovers a header that we know, or else splits the most rows evenly."""
    shares = {}
    for separator in _SEPARATORS:
        rows = _rows(text, separator, skipinitialspace=True)
        widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
        known = any(known_names(cells, wanted) > 1 for _, cells in rows[:HEADER_ROWS])
        shares[separator] = known + max(widths.values(), default=0) / max(len(rows), 1)
    best = max(shares, key=shares.__getitem__)
    return best if shares[best] > 0.5 and not known_names(text.splitlines()[:1], wanted) else _ONE_COLUMN


def _parse(text: str, separator: str) -> Grid:
    # Many programs write tab-separated texts without any quoting.
    plain = _rows(text, separator, quoting=csv.QUOTE_NONE) if separator == "\t" else []
    may_be_plain = len({len(cells) for _, cells in plain if len(cells) > 1 or '"' in cells[0]}) == 1
    # A space after every separator, in the header too, belongs to the separator.
    sample = [cells for _, cells in _rows(text[: 2**16], separator) if len(cells) > 1]
    spaced = all(cell.startswith(" ") for cells in sample[:1] for cell in cells[1:]) and bool(sample)
    spaced = spaced and all(cells[-1].startswith(" ") or not cells[-1] or '"' in cells[-1] for cells in sample)
    try:
        rows = _rows(text, separator, strict=True, skipinitialspace=spaced)
    except csv.Error:
        if may_be_plain:
            return plain
        raise
    if may_be_plain and [len(cells) for _, cells in plain] != [len(cells) for _, cells in rows]:
        return plain
    _refuse_swallowed(rows, separator)
    return rows


def _refuse_swallowed(rows: Grid, separator: str) -> None:
    """Two stray quotes make one cell of the rows between them. Those show by a first or last cell that others have."""
    width = statistics.mode([len(cells) for _, cells in rows] or [0])
    if short := [line for line, cells in rows if len(cells) < width and separator in cells]:
        raise csv.Error(short[0])
    broken = [(line, cells) for line, cells in rows if len(cells) > 1 and "\n" in "".join(cells)]
    for end in (0, -1) if broken else ():
        seen = {_DECIMAL.sub("0.0", cells[end]) for _, cells in rows}
        for line, cells in broken:
            parts = [part.split(separator) for part in separator.join(cells).splitlines()]
            if all(len(part) == len(cells) and _DECIMAL.sub("0.0", part[end]) in seen for part in parts):
                raise csv.Error(line)
