"""From the rows of a file or a sheet to a table: titles and empty rows are skipped, and the header is found."""

from collections.abc import Collection, Sequence
from typing import Any

from probing_jax.data.label_values import label_value
from probing_jax.data.readers.table import LABEL_NAMES, TEXT_NAMES, Table, is_blank, name_key
from probing_jax.errors import InputError

HEADER_ROWS = 50  # How far down a header is sought.


def known_names(row: Sequence[Any], wanted: Collection[str]) -> int:
    """How many cells of a row are names that we expect in a header."""
    keys = {name_key(cell) for cell in row if isinstance(cell, str) and len(cell) < 200}
    return len(keys & {*TEXT_NAMES, *LABEL_NAMES, *map(name_key, wanted)})


def names_positions(wanted: Collection[str], first: Sequence[Any], width: int) -> bool:
    """Whether columns are named by their numbers, which says that there is no header.

    A first row that holds all those numbers may be a header all the same.
    """
    cells = [str(cell).strip() for cell in first if not is_blank(cell)]
    numbers = {str(i + 1) for i in range(width)}
    return set(wanted) <= numbers and not set(wanted) <= set(cells)


def from_grid(name: str, grid: list[tuple[int, list[Any]]], wanted: Collection[str], unit: str) -> Table:
    """A table from numbered rows of cells, among which are titles, empty rows and usually a header."""
    rows = [(line, cells) for line, cells in grid if not all(map(is_blank, cells))]
    if not rows:
        raise InputError(f"{name} is empty.")
    headerless = names_positions(wanted, rows[0][1], max(len(cells) for _, cells in rows))
    start = _header_position(rows, wanted, headerless)
    first_line, first = rows[start]
    width = len(first)
    notes = [f"Skipped what stands above {unit} {first_line}, as a title."] if start else []
    if headerless or _is_data(first, [cells for _, cells in rows[start + 1 : start + 1000]], wanted):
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


def _header_position(rows: list[tuple[int, list[Any]]], wanted: Collection[str], headerless: bool) -> int:
    top = [cells for _, cells in rows[:HEADER_ROWS]]
    filled = [sum(not is_blank(cell) for cell in cells) for cells in top]
    usual = sorted(filled)[len(filled) // 2]
    # A title fills fewer cells than the data does. A header may leave one empty, above an index.
    first = next(i for i, count in enumerate(filled) if count >= max(min(usual, 2), usual - 1))
    for i, cells in enumerate([] if headerless else top):
        known = known_names(cells, wanted)
        if not known or filled[i] < min(usual, 2):
            continue
        # Further down, a cell that reads "text" may be data: ask for a second sign that this is the header.
        apart = rows[i][0] > rows[i - 1][0] + 1 or all(str(above[0]).startswith("#") for above in top[:i])
        if i <= first or ((known > 1 or apart) and not _has_values(cells, top[i + 1 :])):
            return i
    return first


def _is_data(row: list[Any], below: list[list[Any]], wanted: Collection[str]) -> bool:
    cells = [str(cell) for cell in row if not is_blank(cell)]
    numbered = len(row) > 1 and cells == [str(i) for i in range(len(cells))]  # The default header of pandas.
    if numbered or known_names(row, [name for name in wanted if not name.isdigit() or int(name) > len(row)]):
        return False
    if len(row) == 1 and len(words := cells[0].split()) > 1:
        return len(words) > 2 or not known_names(words, ())
    # "remark,toxic" above whole sentences is a header, even though "toxic" is a class too.
    phrases = sum(any(" " in str(cell) for cell in other) for other in below)
    return _has_values(row, below) and not (all(map(str.isidentifier, cells)) and phrases > 0.9 * len(below))


def _has_values(row: list[Any], below: list[list[Any]]) -> bool:
    """Whether a row holds a number, or a value that recurs in its column."""
    others = [cells for cells in below if cells != row]
    return any(
        isinstance(label_value(cell), float) or any(cells[i : i + 1] == [cell] for cells in others or below)
        for i, cell in enumerate(row)
        if not is_blank(cell) and not known_names([cell], ())
    )
