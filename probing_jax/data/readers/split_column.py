"""The publisher's split: which rows of a table are for training, development and testing."""

import re
from collections.abc import Sequence

from probing_jax.data.label_values import NO, is_yes, label_value
from probing_jax.data.readers.table import Table, name_key
from probing_jax.errors import InputError

PARTS = {
    **dict.fromkeys(["train", "training", "tr", "trn"], "train"),
    **dict.fromkeys(["dev", "val", "valid", "validation", "va", "eval"], "dev"),
    **dict.fromkeys(["test", "testing", "te", "tst", "holdout", "heldout", "held_out"], "test"),
}


def read_split(table: Table, asked: Sequence[int]) -> list[str | None] | None:
    """Each row's part, by the column that was asked for or else by one called "split"."""
    if not (found := asked or table.named({"split"})):
        return None
    name, cells = table.header[found[0]], table.columns[found[0]]
    parts = [PARTS.get(name_key(cell)) for cell in cells]
    # A column of yes and no marks the training rows or the held-out ones, as its name says.
    marked = re.findall(r"train|test|dev|val|h[oe]ld_?out", name_key(name))
    if len(marked) == 1 and not any(parts):
        yes, no = ("train", "test") if marked == ["train"] else ("test", "train")
        values = map(label_value, cells)
        parts = [yes if is_yes(value) else no if value in NO or value == 0 else None for value in values]
    if None in parts:
        row = parts.index(None)
        if asked:
            raise InputError(
                f"{table.place(row)}: {name!r}, the split_column (--split_column), holds {str(cells[row])[:40]!r}. "
                "Write train, dev or test in every row, or yes and no in a column that is called is_test or is_train."
            )
        if any(parts):
            table.doubts.append(f"{name!r} is not used, since it holds no train, dev or test at {table.place(row)}.")
        return None
    sizes = ", ".join(f"{parts.count(part):,} {part}" for part in ("train", "dev", "test") if part in parts)
    table.notes.append(
        f"The official split has {sizes} rows. A transfer goes by it. A sweep does so with --folds=official, and "
        "otherwise makes folds of all rows."
    )
    return parts
