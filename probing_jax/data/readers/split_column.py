"""The publisher's split: which rows of a table are for training, development and testing."""

import re
from collections.abc import Callable, Sequence

from probing_jax.data.label_values import is_flag, is_yes, label_value
from probing_jax.data.readers.columns import PARTS, SPLITS, named_columns
from probing_jax.data.readers.table import Table, name_key
from probing_jax.errors import InputError


def read_split(table: Table, asked: Sequence[int]) -> list[str | None] | None:
    """Each row's part, by the column that was asked for or else by one called "split"."""
    found = asked or named_columns(table, range(len(table.header)), {"split"})
    if not found:
        return None
    name, cells = table.header[found[0]], table.columns[found[0]]
    parts = parts_of(name, cells, table.place) if asked else [SPLITS.get(str(cell).strip().lower()) for cell in cells]
    if None in parts:
        if any(parts):
            place = table.place(parts.index(None))
            table.doubts.append(f"The column {name!r} is not used, since it holds no train, dev or test at {place}.")
        return None
    sizes = ", ".join(f"{parts.count(part):,} {part}" for part in ("train", "dev", "test") if part in parts)
    table.notes.append(
        f"The column {name!r} gives the official split ({sizes}), which a transfer goes by. A sweep does so with "
        "--folds=official, and otherwise makes folds of all rows."
    )
    return parts


def parts_of(name: str, cells: Sequence[object], place: Callable[[int], str]) -> list[str | None]:
    """Train, dev or test for every cell of a column that the user has named."""
    if None in (parts := _parts(name, cells)):
        row = parts.index(None)
        raise InputError(
            f"{place(row)}: {name!r}, the split_column (--split_column), holds {str(cells[row])[:40]!r}. Write train, "
            "dev or test in every row, or yes and no in a column that is called is_test or is_train."
        )
    return parts


def _parts(name: str, cells: Sequence[object]) -> list[str | None]:
    """A column of yes and no marks the training rows or the held-out ones, as its name says."""
    marked = re.findall(r"train|test|dev|val|h[oe]ld_?out", name_key(name))
    values = [label_value(cell) for cell in cells]
    if len(marked) == 1 and any(map(is_flag, values)):
        sides = ("test", "train") if marked == ["train"] else ("train", "test")
        return [sides[is_yes(value)] if is_flag(value) and value != -1 else None for value in values]
    keys = [name_key(cell).replace("_", "") for cell in cells]
    # Beside a test set, "eval" is the development set.
    known = PARTS | ({"eval": "dev"} if any(PARTS.get(key) == "test" for key in set(keys) - {"eval"}) else {})
    return [known.get(key) for key in keys]
