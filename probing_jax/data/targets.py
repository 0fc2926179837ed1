"""Turns labels, however they are written, into the numbers that probes are fitted to."""

import re
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike

from probing_jax.data.dates import in_years
from probing_jax.data.label_lists import indicator_frame, split_joined
from probing_jax.data.label_values import NO, YES, Label, LabelColumn, is_flag, is_yes, label_value, read_column
from probing_jax.data.limits import MAX_LABELS
from probing_jax.data.task_names import TASKS
from probing_jax.errors import InputError

# The class that is looked for, where the two classes have names of their own.
_SOUGHT = YES | {"toxic", "hateful", "hate", "rude", "offensive", "abusive", "spam", "correct", "unsafe", "harmful"}
_FEW_CLASSES = 20
_NO_AND_YES = (("0", "1"), ("False", "True"), ("no", "yes"), ("negative", "positive"))


@dataclass(frozen=True, eq=False)
class Targets:
    """Labels as numbers.

    `values` holds 0 or 1, or a class index, as float32; or regression targets, as float64. NaN is a missing label.
    `classes` names the indices (negative, then positive); it is empty for multi-label and regression targets.
    `warnings` repeats what `as_targets` warned of.
    """

    values: Float[np.ndarray, "examples labels"]
    task: str
    label_names: tuple[str, ...]
    classes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.values)


def as_targets(
    labels: Targets | ArrayLike, task: str | None = None, *, positive: Label | None = None, one_class: bool = False
) -> Targets:
    """Reads an array, list, Series or DataFrame of shape [examples] or [examples, labels].

    Without `task`, one column with two values is binary; one with more names, with up to 20 whole numbers or with the
    codes 0..k-1 is multiclass; several yes/no columns are multi-label; other numbers are regression targets, as are
    dates, in years. `positive` names the positive class, and sets it against all the others if there are several.
    `one_class` allows labels that are all alike, on which a probe can be evaluated though not trained.
    """
    if task is not None and task not in TASKS:
        raise InputError(f"Unknown task {task!r}. Set task (--task) to one of {', '.join(TASKS)}.")
    if isinstance(labels, Targets):
        if task in (None, labels.task) and positive is None:
            return labels
        cells = labels.values
        if labels.classes and (positive is not None or labels.task == "multiclass"):
            cells = np.array([*labels.classes, None])[np.nan_to_num(cells, nan=-1).astype(int)]
        return as_targets(pd.DataFrame(cells, columns=list(labels.label_names)), task, positive=positive)
    if task == "tree":
        raise InputError(
            'A tree task needs sentences of words. Read CoNLL-U, or lists of tokens and heads, with task="tree" '
            "(--task=tree), and give that Dataset as the labels."
        )
    given = _split_columns(labels)
    if len(given) == 1 and (lists := split_joined(*given[0], task)):
        return as_targets(indicator_frame(lists, positive), "multilabel" if positive is None else "binary")
    columns = [read_column(name, cells, task == "multiclass") for name, cells in given]
    if task == "regression" or (task is None and positive is None):
        few = max(2, min(_FEW_CLASSES, len(columns[0].codes) // 2))  # Dates that repeat are classes, as numbers are.
        dated = [in_years(column) if task or len(column.levels) > few else column for column in columns]
        if any(new is not old for new, old in zip(dated, columns, strict=True)):
            columns, task = dated, "regression"
    if one_class and len(columns) == len(columns[0].levels) == 1 and task not in ("multilabel", "regression"):
        return _of_one_class(columns[0], task, positive)
    task = task or _infer_task(columns, positive)
    doubts = () if task == "regression" else tuple(doubt for column in columns for doubt in column.doubts)
    if positive is not None and task in ("multiclass", "regression"):
        doubts += (f"positive (--positive) is not used, since a {task} task has no positive class.",)
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=2)
    return replace(_for_task(columns, task, positive, one_class), warnings=doubts)


def _of_one_class(column: LabelColumn, task: str | None, positive: Label | None) -> Targets:
    """A name alone does not say whether it is the positive class, so it stays the only class of its task."""
    [name] = column.spellings
    if positive is not None:
        is_positive = _matches(column, positive)[0]
        classes = (f"not {name}", name) if is_positive else (name, str(positive))
        return Targets(column.mapped([is_positive])[:, None], "binary", (column.name,), classes)
    for classes in _NO_AND_YES if task != "multiclass" else ():
        if name.casefold() in (spelt := [each.casefold() for each in classes]):
            return Targets(column.mapped([spelt.index(name.casefold())])[:, None], "binary", (column.name,), classes)
    if task == "binary":
        raise InputError(f"All labels in {column.name!r} are {name!r}. Name the positive class (positive, --positive).")
    return Targets(column.mapped([0])[:, None], "multiclass", (column.name,), (name,))


def _for_task(columns: list[LabelColumn], task: str, positive: Label | None, one_class: bool) -> Targets:
    names = tuple(column.name for column in columns)
    if task == "multilabel":
        values = np.stack([_flags(column, positive) for column in columns], axis=1)
        if not one_class and not ((values == 0).any(axis=0) & (values == 1).any(axis=0)).any():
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
    if task == "binary":
        values, classes = _binary(columns[0], positive)
        return Targets(values[:, None], task, names, classes)
    if (count := len(columns[0].levels)) > MAX_LABELS:
        raise InputError(
            f"{names[0]!r} has {count:,} classes, and the limit is {MAX_LABELS:,}. Does it hold the labels?"
        )
    return Targets(columns[0].mapped(range(count))[:, None], task, names, tuple(columns[0].spellings))


def narrowed(values: Float[np.ndarray, "examples labels"]) -> Float[np.ndarray, "examples labels"]:
    """The values as float32, unless that would blur them beside their spread, as it does timestamps.

    Hashes and splits take them so, and are then deaf to rounding alone: 0.1 + 0.2 counts as 0.3.
    """
    if values.dtype == np.float32:
        return values
    with np.errstate(over="ignore"):  # An overflow counts as blur.
        narrow = values.astype(np.float32)
    blurred = np.abs(values - narrow) > 1e-4 * pd.DataFrame(values).std().to_numpy()
    return values if blurred.any() else narrow


def _split_columns(labels: Any) -> list[tuple[str, np.ndarray]]:
    if hasattr(labels, "detach"):  # A PyTorch tensor, which may be on a GPU or in bfloat16.
        labels = labels.detach().cpu().to_dense().double()
    if hasattr(labels, "toarray"):  # A sparse matrix, as MultiLabelBinarizer can give.
        labels = labels.toarray()
    if np.ma.is_masked(labels):
        labels = np.where(labels.mask, None, labels.data)
    array = np.asarray(labels, dtype=object if isinstance(labels, list | tuple) else None)
    if array.ndim not in (1, 2) or not array.size:
        raise InputError(f"Labels must have shape [examples] or [examples, labels], but theirs is {list(array.shape)}.")
    columns = array.reshape(len(array), -1).T
    if len(columns) > MAX_LABELS:
        raise InputError(f"There are {len(columns):,} labels, and the limit is {MAX_LABELS:,}. Are the axes swapped?")
    if isinstance(labels, pd.DataFrame):
        return [(str(name), cells.to_numpy()) for name, cells in labels.items()]
    if isinstance(labels, pd.Series) and labels.name is not None:
        return [(str(labels.name), columns[0])]
    return [(f"label_{i}" if len(columns) > 1 else "label", cells) for i, cells in enumerate(columns)]


def _infer_task(columns: list[LabelColumn], positive: Label | None) -> str:
    if len(columns) > 1:
        if all(sum(isinstance(level, float) for level in column.levels) > 3 for column in columns):
            return "regression"  # Whose error names a stray word among the numbers.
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
    _refuse_placeholder(column)
    if not column.numeric:
        numbers = sum(isinstance(level, float) for level in column.levels)
        if numbers >= 2 and numbers > count / 2:
            raise InputError(
                f"{column.name!r} holds numbers, but also {column.first(numbers)}. Correct or empty those cells, or "
                "set task (--task) to multiclass if they are a class."
            )
        if count > max(_FEW_CLASSES, len(column.codes)) / 2:
            raise InputError(
                f"{column.name!r} has {count:,} different values in {len(column.codes):,} rows ({column.shown()}), too "
                "many for classes. Write numbers without a currency or a mark for thousands, name the labels with "
                "label_columns (--label_columns), or set task (--task)."
            )
        return "multiclass"
    whole = all(float(level).is_integer() for level in column.levels)
    recurring = count <= max(_FEW_CLASSES, len(column.codes)) / 2
    few = count <= _FEW_CLASSES or column.levels == list(range(count))
    return "multiclass" if whole and few and recurring else "regression"


def _refuse_placeholder(column: LabelColumn) -> None:
    """A mark for "unknown" would become a class of its own, or an outlier."""
    marks = [i for i, level in enumerate(column.levels) if isinstance(level, str) and not level.strip("?-.")]
    lowest, second = column.levels[:2]
    if lowest in (-9, -99, -100, -999, -9999) and isinstance(second, float) and second >= -1:
        marks.append(0)
    if marks and not (set(column.levels) & {"+", "++"}):
        raise InputError(
            f"{column.name!r} holds {column.first(marks[0])}. If that means unknown, empty those cells; if it is a "
            "label, set task (--task)."
        )


def _require_variety(column: LabelColumn) -> None:
    if not column.levels:
        raise InputError(f"Every label in {column.name!r} is missing. Check that this is the column of labels.")
    if len(column.levels) == 1:
        raise InputError(
            f"There is one class only: all {(column.codes >= 0).sum():,} labels in {column.name!r} are "
            f"{column.shown()}. A probe needs at least two. "
            + ("An empty cell means unknown, not no." if (column.codes < 0).any() else "Is this part of a sorted file?")
        )


def _matches(column: LabelColumn, positive: Label) -> list[bool]:
    """Which levels `positive` names. Among yes/no labels a word stands for a number, but never a number for another."""
    wanted = label_value(positive)
    if wanted in column.levels or len(column.levels) > 2 or not all(map(is_flag, [wanted, *column.levels])):
        return [level == wanted for level in column.levels]
    return [
        is_yes(level) == is_yes(wanted) and (isinstance(level, str) or isinstance(wanted, str))
        for level in column.levels
    ]


def _positive_index(column: LabelColumn, positive: Label | None) -> int:
    if positive is not None:
        matches = _matches(column, positive)
        if sum(matches) != 1:
            raise InputError(
                f"positive (--positive) is {positive!r}, but the classes of {column.name!r} are {column.shown()}."
            )
        return matches.index(True)
    first, second = column.levels
    if second in _SOUGHT:
        return 1
    return 0 if isinstance(second, str) and _is_evident(second, first) else 1


def only_order_pairs(ours: tuple[str, ...], theirs: tuple[str, ...]) -> bool:
    """Whether the names of two datasets' two classes leave open which stands for which."""
    unrelated = set(map(str.casefold, ours)).isdisjoint(map(str.casefold, theirs))
    return unrelated and not (_is_evident(*ours) and _is_evident(*theirs))


def _is_evident(negative: Label | None, positive: Label | None) -> bool:
    """Whether the names of two classes say that they stand in this order."""
    negative, positive = label_value(negative), label_value(positive)
    is_denied = re.fullmatch(rf"(non|not|no|un|in|im)[ _-]?{re.escape(str(positive))}", str(negative))
    return bool(positive in _SOUGHT or positive == 1 or negative in NO or is_denied)


def _binary(column: LabelColumn, positive: Label | None) -> tuple[np.ndarray, tuple[str, ...]]:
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


def _flags(column: LabelColumn, positive: Label | None) -> np.ndarray:
    if len(column.levels) == 2 and (positive is not None or not column.numeric):
        return _binary(column, positive)[0]
    if positive is not None and len(column.levels) < 2:
        return column.mapped(_matches(column, positive))
    if len(column.levels) > 2 or not all(map(is_flag, column.levels)) or column.levels == [-1, 0]:
        raise InputError(
            f"Each of several labels must be yes or no, but {column.name!r} holds {column.shown()}. Probe it on its "
            "own, leave it out of label_columns (--label_columns), or name its yes with positive (--positive)."
        )
    return column.mapped([is_yes(level) for level in column.levels])


def _numbers(column: LabelColumn) -> np.ndarray:
    if not column.numeric:
        raise InputError(f"Regression needs numbers, but {column.name!r} holds {column.spellings[-1][:40]!r}.")
    values = column.mapped(column.levels, np.float64)
    if np.isinf(values).any():
        raise InputError(f"{column.name!r} is infinite in row {np.argmax(np.isinf(values))}. Correct or empty it.")
    return values
