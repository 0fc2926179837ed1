"""The labels in a table's columns: single values, coded classes or lists."""

import re
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from probing_jax.data.label_lists import indicator_frame
from probing_jax.data.label_values import Label, is_flag, label_value
from probing_jax.data.readers.cells import NESTED, as_list
from probing_jax.data.readers.columns import find_label_columns, looks_like_flags
from probing_jax.data.readers.table import Table, is_blank
from probing_jax.data.readers.words import find_tags, task_of_tags
from probing_jax.data.targets import Targets, as_targets
from probing_jax.errors import InputError
from probing_jax.support.phrases import listed

_TRAILING = 10  # So many empty lists at the end of a file, and none before, are no chance.


def find_targets(
    table: Table, asked: Sequence[int], taken: Sequence[int], task: str | None, positive: Label | None
) -> tuple[Targets, list[int]]:
    """The labels, and the columns that they come from. Without columns `asked` for, they are guessed."""
    of_words = table.spans is not None
    chosen = find_label_columns(table, asked or (find_tags(table) if of_words else []), taken, task)
    if of_words and len(chosen) == 1 and task is None and positive is None:
        task = task_of_tags(table, chosen[0])
    targets = read_targets(table, chosen, task, positive)
    table.notes.append(f"Labels come from {listed([table.header[i] for i in chosen])}.")
    return targets, chosen


def read_targets(table: Table, columns: Sequence[int], task: str | None, positive: Label | None) -> Targets:
    """The labels of every row, with NaN where one is missing."""
    first = table.header[columns[0]]
    names = table.class_names.get(first) if len(columns) == 1 else None
    frame = pd.concat([pd.Series(table.columns[i], dtype=object, name=table.header[i]) for i in columns], axis=1)
    if len(columns) > 1:
        if all(looks_like_flags(table.columns[i]) for i in columns):
            task = task or "multilabel"
    elif lists := _lists(table.columns[columns[0]], task):
        frame, task = _spread(table, first, lists, task, positive)
        positive = positive if task != "binary" or first in frame else None
    elif names:
        frame = frame.where(frame != -1)  # Hugging Face's code for a missing label.
        if positive is not None:
            # A name goes before a code: among the classes "1" to "5", 1 has the code 0.
            positive = next((i for i, name in enumerate(names) if label_value(name) == label_value(positive)), positive)
        elif frame[first].nunique() > 2:
            task = task or "multiclass"
    try:
        targets = as_targets(frame, task, positive=positive, one_class=bool(table.saved))
    except InputError as error:
        coded = f" Its codes stand for {listed(names)}." if names else ""
        raise InputError(f"{table.name}: {error}{coded}") from None
    if task is None and not names and targets.values.shape[1] == 1:
        _refuse_stray(table, columns[0], targets)
    if names:
        known = {str(code): name for code, name in enumerate(names)}
        spelt = [re.sub(r"\d+$", lambda code: known.get(code[0], code[0]), name) for name in targets.classes]
        targets = replace(targets, classes=tuple(spelt))
    return targets


def _refuse_stray(table: Table, column: int, targets: Targets) -> None:
    """A typing error would turn two classes into three without a word."""
    values = pd.Series(targets.values[:, 0]).dropna()
    rare = values.drop_duplicates(keep=False)
    if values.nunique() - len(rare) == 2 and 0 < len(rare) < len(values) / 5:
        raise InputError(
            f"{table.place(rare.index[0])}: the label {str(table.columns[column][rare.index[0]])[:40]!r} occurs only "
            f"here, and without such labels {table.header[column]!r} has two classes. Correct or remove it, or set "
            "task (--task) to multiclass or regression."
        )


def _lists(cells: Sequence[object], task: str | None) -> dict[int, list[object]]:
    """Each filled row's list, if the column holds lists, or their spelling as in a CSV file: "['a', 'b']"."""
    filled = {row: cell for row, cell in enumerate(cells) if not is_blank(cell)}
    if any(isinstance(cell, NESTED) for cell in filled.values()):
        return {row: list(cell) if isinstance(cell, NESTED) else [cell] for row, cell in filled.items()}
    lists = {}
    for row, cell in filled.items():
        if (items := as_list(cell)) is None or (len(items) > 1 and task in ("binary", "multiclass")):
            return {}
        lists[row] = items
    return lists


def _spread(
    table: Table, name: str, lists: dict[int, list[object]], task: str | None, positive: Label | None
) -> tuple[pd.DataFrame, str]:
    """A column of lists as one column per label, and its task. A list is a vector, or names the labels that apply."""
    for row, items in lists.items():
        if any(isinstance(item, (*NESTED, dict)) for item in items):
            raise InputError(
                f"{table.place(row)}: the labels are nested too deeply: {items!r:.100}. Give a flat list of names, or "
                "a path of keys and positions as label_columns (--label_columns), such as Label Studio's "
                f"'{name}.0.result.0.value.choices'."
            )
    names = {str(item) for items in lists.values() for item in items}
    meanings = [value for value in map(label_value, names) if value is not None]
    lengths = set(map(len, lists.values()))
    even = len(lengths) == 1
    if task in ("binary", "multiclass") and max(lengths) == 1:
        return pd.DataFrame({name: [(lists.get(row) or [None])[0] for row in range(len(table))]}, dtype=object), task
    if even and all(isinstance(value, float) for value in meanings) and any(float(value) % 1 for value in meanings):
        task = task or "regression"
    if even and (task not in (None, "multilabel") or all(map(is_flag, meanings))):
        vectors = pd.DataFrame(list(lists.values()), index=list(lists)).add_prefix(f"{name}_")
        return vectors.reindex(range(len(table))), task or "multilabel"
    repeats = [row for row, items in lists.items() if len(set(map(str, items))) < len(items)]
    if task != "multilabel" and (task or len(repeats) > len(lists) / 10):
        raise InputError(
            f"{table.place((repeats or list(lists))[0])}: {name!r} seems to hold a label for each word or rater, not "
            "for the whole text. Give one label in each row, or the words as a list of the same length in a column "
            "'tokens', or set task (--task) to multilabel to ask which names occur in a row's list."
        )
    if task is None and len(names) > 1:
        _refuse_unannotated(table, name, lists)
    frame = indicator_frame([lists.get(row) for row in range(len(table))], positive)
    return frame, "multilabel" if positive is None else "binary"


def _refuse_unannotated(table: Table, name: str, lists: dict[int, list[object]]) -> None:
    """Annotation tools export [] for a row that nobody has seen yet, which is no negative example."""
    empty = [row for row, items in lists.items() if not items]
    if empty and max(map(len, lists.values())) == 1:
        sign, remedy = "every other row has exactly one label", "set it to multiclass, which leaves them out"
    elif len(empty) >= _TRAILING and empty == list(lists)[-len(empty) :]:
        sign, remedy = "these are the last rows", "remove them, or write null in place of []"
    else:
        return
    raise InputError(
        f"{table.place(empty[0])}: {name!r} is an empty list in {len(empty):,} rows, and {sign}. If no label applies "
        f"to them, set task (--task) to multilabel. If they are unlabelled, as in an unfinished annotation, {remedy}."
    )
