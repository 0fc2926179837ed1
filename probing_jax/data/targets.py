"""Turns labels, however they are written, into the numbers that probes are fitted to."""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from probing_jax.data.limits import MAX_LABELS
from probing_jax.errors import InputError

TASKS = ("binary", "multilabel", "multiclass", "regression")

_YES = frozenset({"true", "t", "yes", "y", "positive", "pos"})
_NO = frozenset({"false", "f", "no", "n", "negative", "neg"})
_MISSING = frozenset({"", "na", "n/a", "nan", "null", "<na>", "#n/a", "#div/0!", "#name?", "#ref!", "#value!"})
# The class that is looked for, where the two classes have names of their own.
_SOUGHT = _YES | {"toxic", "hateful", "hate", "rude", "offensive", "abusive", "spam", "correct"}
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?|[+-]?inf")
_FEW_CLASSES = 20


@dataclass(frozen=True, eq=False)
class Targets:
    """Labels as numbers.

    `values` is float32 [examples, labels]: 0 or 1, a class index for multiclass, and NaN, in any task, where a label is
    missing. `classes` names the indices (negative, then positive); it is empty for multi-label and regression targets.
    """

    values: np.ndarray
    task: str
    label_names: tuple[str, ...]
    classes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.values)


@dataclass(frozen=True)
class _Column:
    """One column of labels as its distinct values, in order, and each row's index among them (-1 where missing)."""

    name: str
    codes: np.ndarray
    levels: list[float | str]
    spellings: list[str]

    @property
    def numeric(self) -> bool:
        return all(isinstance(level, float) for level in self.levels)

    def mapped(self, numbers: Sequence[Any]) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.array([*numbers, np.nan], np.float32)[self.codes]

    def shown(self) -> str:
        more = f" and {len(self.levels) - 6} more" if len(self.levels) > 6 else ""
        return ", ".join(repr(spelling[:40]) for spelling in self.spellings[:6]) + more


def as_targets(labels: Any, task: str | None = None, *, positive: Any = None) -> Targets:
    """Reads an array, list, Series or DataFrame of shape [examples] or [examples, labels].

    Without `task`, one column with two values is binary; one with more names, with up to 20 whole numbers or with the
    codes 0..k-1 is multiclass; several yes/no columns are multi-label; other numbers are regression targets.
    `positive` names the positive class, and sets it against all the others if there are several.
    """
    if task is not None and task not in TASKS:
        raise InputError(f"Unknown task {task!r}. Set task (--task) to one of {', '.join(TASKS)}.")
    if isinstance(labels, Targets):
        if task in (None, labels.task) and positive is None:
            return labels
        labels = pd.DataFrame(labels.values, columns=list(labels.label_names))
    columns = [_read_column(name, cells) for name, cells in _split_columns(labels)]
    names = tuple(column.name for column in columns)
    task = task or _infer_task(columns, positive)
    if task == "multilabel":
        values = np.stack([_flags(column, positive) for column in columns], axis=1)
        if not ((values == 0).any(axis=0) & (values == 1).any(axis=0)).any():
            raise InputError(
                f"Every label has one class only ({', '.join(names[:6])}), so a probe has nothing to tell apart. "
                "At least one label needs both positive and negative examples. An empty cell means unknown, not no."
            )
        return Targets(values, task, names)
    for column in columns:
        _require_variety(column)
    if task == "regression":
        return Targets(np.stack([_numbers(column) for column in columns], axis=1), task, names)
    if len(columns) > 1:
        raise InputError(f"A {task} task takes one column of labels, but there are {len(columns)}. Pass one of them.")
    values, classes = _binary(columns[0], positive) if task == "binary" else _multiclass(columns[0])
    return Targets(values[:, None], task, names, classes)


def label_value(cell: Any) -> float | str | None:
    """What a cell means: a number, a lower-case word, or None where the label is missing."""
    if cell is None or cell is pd.NA or cell is pd.NaT:
        return None
    if isinstance(cell, bool | int | float | np.bool_ | np.number):
        return None if math.isnan(cell) else float(cell)
    word = " ".join(unicodedata.normalize("NFKC", _text(cell)).casefold().split())
    if word in _MISSING:
        return None
    return float(word.replace(",", ".")) if _NUMBER.fullmatch(word) else word


def is_flag(value: float | str | None) -> bool:
    """Whether a result of `label_value` says yes or no."""
    return value in _YES or value in _NO or value in (0.0, 1.0, -1.0)


def _split_columns(labels: Any) -> list[tuple[str, np.ndarray]]:
    if isinstance(labels, pd.Series):
        labels = labels.to_frame("label" if labels.name is None else labels.name)
    if isinstance(labels, pd.DataFrame):
        shape, array = labels.shape, None
    else:
        if hasattr(labels, "detach"):  # A PyTorch tensor, which may be on a GPU or in bfloat16.
            labels = labels.detach().cpu().double()
        array = np.asarray(labels, dtype=object if isinstance(labels, list | tuple) else None)
        shape = (len(array), 1) if array.ndim == 1 else array.shape
    if len(shape) != 2 or 0 in shape:
        raise InputError(f"Labels must have shape [examples] or [examples, labels], but theirs is {list(shape)}.")
    if shape[1] > MAX_LABELS:
        raise InputError(f"There are {shape[1]:,} labels, and the limit is {MAX_LABELS:,}. Are the axes swapped?")
    if array is None:
        return [(str(name), cells.to_numpy()) for name, cells in labels.items()]
    return [(f"label_{i}" if shape[1] > 1 else "label", cells) for i, cells in enumerate(array.reshape(shape).T)]


def _read_column(name: str, cells: np.ndarray) -> _Column:
    if cells.dtype.kind not in "OUSbiu" and cells.dtype != np.float32:
        cells = cells.astype(np.float64)
    try:
        codes, distinct = pd.factorize(cells)
    except TypeError:
        raise InputError(
            f"The labels in {name!r} are lists or other nested values. Give one value per example and label."
        ) from None
    values = [label_value(cell) for cell in distinct]
    commas = [cell.strip() for cell in distinct if isinstance(cell, str) and "," in cell]
    if commas and all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell) for cell in commas):
        raise InputError(
            f"{name!r} holds {commas[0]!r}, whose comma could mark thousands or decimals. Write it without one."
        )
    # 1, TRUE and yes are one class, however they are mixed.
    words = {value for value in values if value is not None}
    if len(words) > 2 and all(map(is_flag, words)) and not {0.0, -1.0} <= words:
        values = [None if value is None else float(value in _YES or value == 1) for value in values]
    spellings: dict[float | str, str] = {}
    for value, cell in zip(values, distinct, strict=True):
        if value is not None:
            spellings.setdefault(value, _spell(cell, value))
    levels = sorted(spellings, key=lambda level: (isinstance(level, str), level))
    position = {level: i for i, level in enumerate(levels)}
    recode = np.array([-1 if value is None else position[value] for value in values] + [-1])
    return _Column(name, recode[codes], levels, [spellings[level] for level in levels])


def _spell(cell: Any, value: float | str) -> str:
    if isinstance(value, float) and value.is_integer() and not isinstance(cell, bool | np.bool_):
        return str(int(value))
    return _text(cell).strip()


def _text(cell: Any) -> str:
    return cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)


def _infer_task(columns: list[_Column], positive: Any) -> str:
    if len(columns) > 1:
        if all(len(column.levels) <= 2 for column in columns) or not all(column.numeric for column in columns):
            return "multilabel"
        if all(is_flag(level) for column in columns for level in column.levels):
            raise InputError(
                "The labels hold -1, 0 and 1. If one of them means 'unknown', replace it by NaN or an empty cell; "
                "if they are quantities, set task (--task) to regression."
            )
        return "regression"
    column = columns[0]
    count = len(column.levels)
    if count <= 2 or positive is not None:
        return "binary"
    if not column.numeric:
        numbers = sum(isinstance(level, float) for level in column.levels)
        if numbers >= 2 and numbers > count / 2:
            stray = column.spellings[numbers]
            raise InputError(
                f"{column.name!r} holds numbers, but also {stray[:40]!r} (first in row "
                f"{np.argmax(column.codes == numbers)}, counted from 0). Correct or empty those cells, or set task "
                "(--task) to multiclass if they are a class."
            )
        return "multiclass"
    whole = all(float(level).is_integer() for level in column.levels)
    codes = column.levels == list(range(count)) and len(column.codes) >= 2 * count
    return "multiclass" if whole and (count <= _FEW_CLASSES or codes) else "regression"


def _require_variety(column: _Column) -> None:
    if not column.levels:
        raise InputError(f"Every label in {column.name!r} is missing. Check that this is the column of labels.")
    if len(column.levels) == 1:
        raise InputError(
            f"There is one class only: all {(column.codes >= 0).sum():,} labels in {column.name!r} are "
            f"{column.shown()}. A probe needs at least two. "
            + ("An empty cell means unknown, not no." if (column.codes < 0).any() else "Is this part of a sorted file?")
        )


def _positive_index(column: _Column, positive: Any) -> int:
    if positive is not None:
        wanted = label_value(positive)
        if wanted not in column.levels and is_flag(wanted):
            wanted = float(wanted in _YES)
        if wanted not in column.levels:
            raise InputError(
                f"positive (--positive) is {positive!r}, but the classes of {column.name!r} are {column.shown()}."
            )
        return column.levels.index(wanted)
    first, second = column.levels
    if second in _SOUGHT:
        return 1
    denies_first = re.fullmatch(rf"(non|not|no|un|in|im)[ _-]?{re.escape(str(first))}", str(second))
    return 0 if isinstance(second, str) and (first in _SOUGHT or first == 1 or second in _NO or denies_first) else 1


def _binary(column: _Column, positive: Any) -> tuple[np.ndarray, tuple[str, ...]]:
    count = len(column.levels)
    if count > 2 and positive is None:
        raise InputError(
            f"A binary task has two classes, but {column.name!r} has {count}: {column.shown()}. "
            "Name the positive one with positive (--positive), or set task (--task) to multiclass."
        )
    index = _positive_index(column, positive)
    name = column.spellings[index]
    other = column.spellings[1 - index] if count == 2 else f"not {name}"
    return column.mapped([i == index for i in range(count)]), (other, name)


def _multiclass(column: _Column) -> tuple[np.ndarray, tuple[str, ...]]:
    if len(column.levels) > MAX_LABELS:
        raise InputError(
            f"{column.name!r} has {len(column.levels):,} classes, and the limit is {MAX_LABELS:,}. "
            "Check that this is the column of labels, and not of texts or ids."
        )
    return column.mapped(range(len(column.levels))), tuple(column.spellings)


def _flags(column: _Column, positive: Any) -> np.ndarray:
    if len(column.levels) == 2 and (positive is not None or not column.numeric):
        return _binary(column, positive)[0]
    if positive is not None and len(column.levels) < 2:
        return column.mapped([level == label_value(positive) for level in column.levels])
    if len(column.levels) > 2 or not all(map(is_flag, column.levels)) or column.levels == [-1, 0]:
        raise InputError(
            f"Each of several labels must be yes or no, but {column.name!r} holds {column.shown()}. Probe it on its "
            "own, leave it out of label_columns (--label_columns), or name its yes with positive (--positive)."
        )
    return column.mapped([level in _YES or level == 1 for level in column.levels])


def _numbers(column: _Column) -> np.ndarray:
    if not column.numeric:
        raise InputError(f"Regression needs numbers, but {column.name!r} holds {column.spellings[-1][:40]!r}.")
    values = column.mapped(column.levels)
    if np.isinf(values).any():
        raise InputError(f"{column.name!r} is infinite in row {np.argmax(np.isinf(values))}. Correct or empty it.")
    return values
