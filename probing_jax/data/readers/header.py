"""From the rows of a file or a sheet to a table: titles and empty rows are skipped, and the header is found."""

import statistics
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

from probing_jax.data.label_values import label_value
from probing_jax.data.readers.table import LABEL_NAMES, TEXT_NAMES, Table, is_blank, name_key
from probing_jax.errors import InputError

HEADER_ROWS = 50  # How far down a header is sought.

Grid: TypeAlias = list[tuple[int, list[Any]]]  # Rows of cells, each with its line.


def known_names(row: Sequence[Any], wanted: Collection[str]) -> int:
    """How many cells of a row are names that we expect in a header."""
    keys = {name_key(cell) for cell in row if isinstance(cell, str) and len(cell) < 200}
    return len(keys & {*TEXT_NAMES, *LABEL_NAMES, *map(name_key, wanted)})


def from_grid(name: str, grid: Grid, wanted: Collection[str], unit: str) -> Table:
    """A table from rows among which are titles, empty rows and usually a header."""
    rows = [(line, cells) for line, cells in grid if not all(map(is_blank, cells))]
    if not rows:
        raise InputError(f"{name} is empty.")
    # Naming columns by number says that there is no header, unless the first row holds those numbers.
    numbered = all(map(str.isdigit, wanted)) and not set(wanted) <= set(map(str, rows[0][1]))
    start = _header_position(rows[:HEADER_ROWS], wanted, numbered)
    first_line, first = rows[start]
    width = len(first)
    notes = [f"Skipped what stands above {unit} {first_line}, as a title."] if start else []
    if numbered or _is_data(first, rows[start + 1 : start + 1000], wanted):
        header = [str(i + 1) for i in range(width)]
        body = rows[start:]
        notes.append("There is no header, so the columns are called 1, 2 and so on.")
    else:
        header = ["" if is_blank(cell) else str(cell).strip() for cell in first]
        body = [row for row in rows[start + 1 :] if row[1] != first or width == 1]  # Joined files repeat the header.
    for line, cells in body:
        if not all(map(is_blank, cells[width:])):
            raise InputError(
                f"{name}, {unit} {line} has {len(cells)} cells, but the header ({unit} {first_line}) has {width}. "
                "Put a text that contains the separator in double quotes, and give each column a name."
            )
    columns: list[Sequence[Any]] = [[cells[i] if i < len(cells) else None for _, cells in body] for i in range(width)]
    return Table(name, header, columns, [line for line, _ in body], unit, notes)


def _header_position(top: Grid, wanted: Collection[str], numbered: bool) -> int:
    """The first row that is as full as the data, or a later one with two known names, or one after an empty row."""
    filled = [sum(not is_blank(cell) for cell in cells) for _, cells in top]
    usual = statistics.median_high(filled)
    full = [i for i, count in enumerate(filled) if count >= max(min(usual, 2), usual - 1)]  # An index has no name.
    for i in () if numbered else full:
        line, cells = top[i]
        signs = known_names(cells, wanted) + (line > top[i - 1][0] + 1)
        if known_names(cells, wanted) and (i == full[0] or (signs > 1 and not _has_values(cells, top[i + 1 :]))):
            return i
    return full[0]


def _is_data(row: list[Any], below: Grid, wanted: Collection[str]) -> bool:
    cells = [str(cell) for cell in row if not is_blank(cell)]
    from_pandas = len(row) > 1 and cells == [str(i) for i in range(len(cells))]
    if from_pandas or known_names(row, wanted):
        return False
    # "remark,toxic" above whole sentences is a header, even though "toxic" is a class too.
    phrases = sum(any(" " in str(cell) for cell in other) for _, other in below)
    if all(map(str.isidentifier, cells)) and phrases > 0.9 * len(below):
        return False
    return _has_values(row, below) or (len(row) == 1 and " " in cells[0])


def _has_values(row: list[Any], below: Grid) -> bool:
    """Whether a row holds a number, or a value that recurs in its column."""
    others = [cells for _, cells in below if cells != row or len(row) == 1]
    return any(
        isinstance(label_value(cell), float) or any(cells[i : i + 1] == [cell] for cells in others)
        for i, cell in enumerate(row)
        if not is_blank(cell) and not known_names([cell], ())
    )
