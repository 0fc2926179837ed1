"""Which columns of a user's table hold the texts, labels, groups and split, and what is in them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from probing_jax.data.label_values import is_flag, label_value
from probing_jax.data.limits import MAX_LABELS
from probing_jax.data.tables.grid import LABEL_NAMES, TEXT_NAMES, Table, is_blank, name_key
from probing_jax.data.targets import Targets, as_targets
from probing_jax.errors import InputError
from probing_jax.support.phrases import listed

_INDEX_NAME = re.compile(r"|unnamed.*|_index_level.*|level_0|(.*[_.])?(id|idx|index)|row(_?(number|no))?|no\.?|nr\.?")
_SPLITS = {"train": "train", "dev": "dev", "val": "dev", "valid": "dev", "validation": "dev", "test": "test"}
_LIST_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,\[\]]+)""")
_NESTED = (list, tuple, np.ndarray)
_SAMPLE = 2000


def find_text_column(table: Table, name: str | None, taken: Sequence[int]) -> int:
    if name is not None:
        return table.find(name, "text_column")
    free = _free_columns(table, [*taken, *_named(table, range(len(table.header)), LABEL_NAMES)])
    choices = (
        _named(table, [i for i in range(len(table.header)) if i not in taken], {"text"})
        or _named(table, free, TEXT_NAMES)
        or [i for i in free if _looks_like_text(table.columns[i])]
        or [i for i in free if not _looks_like_flags(table.columns[i])]
    )
    if len(choices) != 1:
        raise InputError(
            f"Cannot tell which column of {table.name} holds the texts: "
            f"{listed([table.header[i] for i in choices] or table.header)}. Name it with text_column (--text_column)."
        )
    return choices[0]


def read_text_column(table: Table, column: int) -> list[str]:
    """The cells as texts, with "" for an empty one."""
    texts = []
    for row, cell in enumerate(table.columns[column]):
        if isinstance(cell, (*_NESTED, dict, bytes)):
            raise InputError(
                f"{table.place(row)}: {table.header[column]!r} holds a {type(cell).__name__}, not a text. "
                "Name the column of texts with text_column (--text_column)."
            )
        texts.append(str(cell) if isinstance(cell, str) or not is_blank(cell) else "")
    return texts


def read_groups(table: Table, name: str) -> list[Any]:
    """The cells as group keys, with None for an empty one."""
    cells = table.columns[table.find(name, "group_column")]
    keys = ("" if is_blank(cell) else unicodedata.normalize("NFKC", str(cell)).strip() for cell in cells)
    return [re.sub(r"^(\d+)\.0$", r"\1", key) or None for key in keys]


def group_doubts(table: Table, name: str, keys: Sequence[str | None]) -> list[str]:
    """Warnings, where what `read_groups` found ties less together than it seems to."""
    if blank := keys.count(None):
        return [
            f"{name!r} is empty in {blank:,} of {len(keys):,} rows (first at {table.place(keys.index(None))}), and "
            "each counts as a group of its own. If they belong to the row above, fill them in."
        ]
    return [f"No two rows have the same {name!r}, so it keeps nothing together."] if len(set(keys)) == len(keys) else []


def describe_groups(name: str, keys: Sequence[str | None]) -> str:
    return f"Rows with the same {name!r} share a fold; it has {len(set(keys) - {None}):,} values."


def read_split(table: Table) -> list[str] | None:
    """The column "split", if all of it names a train, dev or test part."""
    for column in _named(table, range(len(table.header)), {"split"}):
        parts = [_SPLITS.get(str(cell).strip().lower(), "") for cell in table.columns[column]]
        if all(parts):
            return parts
    return None


def find_label_columns(table: Table, names: Sequence[str] | None, taken: Sequence[int]) -> list[int]:
    if names:
        columns = list(dict.fromkeys(table.find(name, "label_columns") for name in names))
        if both := [table.header[i] for i in columns if i in taken]:
            raise InputError(f"{listed(both)} cannot be a label as well as the texts or groups of {table.name}.")
        return columns
    free = [i for i in _free_columns(table, taken) if name_key(table.header[i]) != "split"]
    flags = [i for i in free if _looks_like_flags(table.columns[i])]
    varied = [i for i in flags if len({label_value(cell) for cell in set(table.columns[i])} - {None}) > 1]
    named = _named(table, free, {"label", "labels"}) or _named(table, free, LABEL_NAMES)
    if len(named) == 1 and (set(varied) <= set(named) or name_key(table.header[named[0]]).startswith("label")):
        return named
    if not named and (varied or len(flags) == len(free) > 0):
        return varied if len(varied) == 1 else flags
    if len(free) == 1:
        return free
    choices = [table.header[i] for i in sorted({*named, *varied}) or free]
    if not choices:
        raise InputError(
            f"{table.name} has no filled column of labels among {listed(table.header)}. Add one, or check that "
            "the columns are separated by commas, semicolons or tabs."
        )
    raise InputError(
        f"Cannot tell which columns of {table.name} hold the labels: {listed(choices)}. "
        "Name them with label_columns (--label_columns)."
    )


def read_targets(table: Table, columns: Sequence[int], task: str | None, positive: Any) -> Targets:
    """The labels of every row, with NaN where one is missing."""
    first = table.header[columns[0]]
    names = table.class_names.get(first) if len(columns) == 1 else None
    frame = pd.concat([pd.Series(table.columns[i], dtype=object, name=table.header[i]) for i in columns], axis=1)
    if len(columns) == 1 and (lists := _lists(table.columns[columns[0]], task)):
        frame, task = _spread(table, first, lists), task or "multilabel"
    elif names:
        frame = frame.where(frame != -1)  # Hugging Face's code for a missing label.
        positive = names.index(positive) if positive in names else positive
    elif task is None and positive is None and len(columns) == 1:
        _refuse_stray(table, columns[0])
    if task is None and len(columns) > 1 and all(_looks_like_flags(table.columns[i]) for i in columns):
        task = "multilabel"
    try:
        targets = as_targets(frame, task, positive=positive)
    except InputError as error:
        raise InputError(f"{table.name}: {error}") from None
    if names:
        spelt = [re.sub(r"\d+$", lambda code: names[int(code[0])], name) for name in targets.classes]
        targets = replace(targets, classes=tuple(spelt))
    return targets


def _free_columns(table: Table, taken: Sequence[int]) -> list[int]:
    """The columns that are not yet used, not empty, and not an index."""
    return [
        i
        for i, name in enumerate(table.header)
        if i not in taken and not _INDEX_NAME.fullmatch(name_key(name)) and not all(map(is_blank, table.columns[i]))
    ]


def _named(table: Table, columns: Sequence[int], names: set[str] | frozenset[str]) -> list[int]:
    """The columns with one of the names. A nested key counts by its last part, unless that is a mere letter."""
    return [i for i in columns if re.sub(r".*\.(?=..)", "", name_key(table.header[i])) in names]


def _sample(cells: Sequence[Any]) -> list[Any]:
    return [cell for cell in cells[:: len(cells) // _SAMPLE + 1] if not is_blank(cell)]


def _looks_like_text(cells: Sequence[Any]) -> bool:
    sample = _sample(cells)
    phrases = {cell for cell in sample if isinstance(cell, str) and re.search(r"[^\W\d]\S* +\S*[^\W\d]", cell[:200])}
    return len(phrases) > len(sample) / 3


def _looks_like_flags(cells: Sequence[Any]) -> bool:
    """Nearly all yes or no: a label with a typing error must be refused, not passed over."""
    try:
        counts = [(label_value(cell), count) for cell, count in Counter(cells).items()]
    except TypeError:
        return False
    flags = sum(count for value, count in counts if is_flag(value))
    others = sum(count for value, count in counts if value is not None) - flags
    return flags > 0 and others <= min(flags // 5, 1 + flags // 100)


def _refuse_stray(table: Table, column: int) -> None:
    """A typing error or a row of totals would turn two classes into three without a word."""
    values = [label_value(cell) for cell in table.columns[column]]
    counts = Counter(value for value in values if value is not None)
    rare = [value for value, count in counts.items() if count == 1 and not is_flag(value)]
    common = counts.keys() - set(rare)
    if rare and (len(common) == 2 or all(map(is_flag, common))) and counts.total() > 5 * len(rare):
        row = values.index(rare[0])
        raise InputError(
            f"{table.place(row)}: the label {str(table.columns[column][row])[:40]!r} occurs only here, and without "
            f"such labels {table.header[column]!r} has two classes. Correct or remove it, or set task (--task) to "
            "multiclass or regression."
        )


def _lists(cells: Sequence[Any], task: str | None) -> dict[int, Any]:
    """Each filled row's list, if the column holds lists, or their spelling as in a CSV file: "['a', 'b']"."""
    filled = {row: cell for row, cell in enumerate(cells) if not is_blank(cell)}
    if any(isinstance(cell, _NESTED) for cell in filled.values()):
        return {row: cell if isinstance(cell, _NESTED) else [cell] for row, cell in filled.items()}
    if task in (None, "multilabel") and all(str(cell)[0] + str(cell)[-1] == "[]" for cell in filled.values()):
        return {row: ["".join(item) for item in _LIST_ITEM.findall(cell)] for row, cell in filled.items()}
    return {}


def _spread(table: Table, name: str, lists: dict[int, Any]) -> pd.DataFrame:
    """A column of lists as one column per label: each list is a vector of 0 and 1, or names the labels that apply."""
    for row, items in lists.items():
        if any(isinstance(item, (*_NESTED, dict)) for item in items):
            raise InputError(f"{table.place(row)}: the labels are nested too deeply. Give a flat list of names.")
    names = sorted({str(item) for items in lists.values() for item in items})
    lengths = {len(items) for items in lists.values()}
    if len(lengths) == 1 and all(is_flag(label_value(name)) or label_value(name) is None for name in names):
        vectors = pd.DataFrame(list(lists.values()), index=list(lists)).add_prefix(f"{name}_")
        return vectors.reindex(range(len(table)))
    if len(names) > MAX_LABELS:
        raise InputError(f"{table.name} has {len(names):,} labels, and the limit is {MAX_LABELS:,}.")
    position = {name: i for i, name in enumerate(names)}
    values = np.full((len(table), len(names)), np.nan, np.float32)
    for row, items in lists.items():
        values[row] = 0
        values[row, [position[str(item)] for item in items]] = 1
    return pd.DataFrame(values, columns=names)
