"""What the cells of a column of labels mean, however they are spelt."""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from probing_jax.errors import InputError
from probing_jax.support.phrases import listed

Label = str | bytes | int | float | np.generic  # A class as a user names it.

YES = frozenset({"true", "t", "yes", "y", "positive", "pos"})
NO = frozenset({"false", "f", "no", "n", "negative", "neg"})
# Spellings that can only be one yes and one no. Beside T and F, or pos and neg, an N or a 0 is a third class.
_ONE_PAIR: tuple[set[float | str], ...] = (
    {"true", "t", "false", "f"},
    {"yes", "y", "no", "n"},
    {"positive", "pos", "negative", "neg"},
    {"true", "false", "yes", "no", 1.0},
)
_MISSING = frozenset({"", "na", "n/a", "nan", "null", "<na>", "#n/a", "#div/0!", "#name?", "#ref!", "#value!"})
_APART = "To keep them apart, set task (--task) to multiclass."
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?|[+-]?inf")


@dataclass(frozen=True)
class LabelColumn:
    """One column of labels as its distinct values, in order, and each row's index among them (-1 where missing).

    `doubts` say where cells that may be classes of their own were merged, or read as missing.
    """

    name: str
    codes: np.ndarray
    levels: list[float | str]
    spellings: list[str]
    doubts: list[str]

    @property
    def numeric(self) -> bool:
        return all(isinstance(level, float) for level in self.levels)

    def mapped(self, numbers: Sequence[float | str], dtype: type = np.float32) -> np.ndarray:
        return np.array([*numbers, np.nan], dtype)[self.codes]

    def shown(self) -> str:
        return listed(self.spellings, 6)


def label_value(cell: object) -> float | str | None:
    """What a cell means: a number, a lower-case word, or None where the label is missing."""
    if cell is None or cell is pd.NA or cell is pd.NaT:
        return None
    if isinstance(cell, bool | int | float | np.bool_ | np.number):
        return None if math.isnan(cell) else float(cell)
    word = " ".join(unicodedata.normalize("NFKC", _text(cell)).casefold().replace("\u2212", "-").split())
    if word in _MISSING:
        return None
    number = word.removesuffix("%").strip()
    return float(number.replace(",", ".")) / (1 if number == word else 100) if _NUMBER.fullmatch(number) else word


def is_flag(value: float | str | None) -> bool:
    """Whether a result of `label_value` says yes or no."""
    return value in YES or value in NO or value in (0.0, 1.0, -1.0)


def is_yes(value: float | str | None) -> bool:
    return value in YES or value == 1


def read_column(name: str, cells: np.ndarray, as_names: bool = False) -> LabelColumn:
    """With `as_names`, each spelling is a class, so that 1.1 and 1.10, or a and A, stay apart."""
    if cells.dtype.kind not in "OUSbiu" and cells.dtype != np.float32:
        cells = cells.astype(np.float64)
    try:
        codes, distinct = pd.factorize(cells)
    except TypeError:
        raise InputError(
            f"The labels in {name!r} are lists or other nested values. Give one value per example and label."
        ) from None
    values = [label_value(cell) for cell in distinct]
    if as_names:
        values = [
            cell.strip() if isinstance(cell, str) and isinstance(value, float) and not value.is_integer() else value
            for cell, value in zip(distinct, values, strict=True)
        ]
    else:
        _refuse_thousands(name, [cell.strip() for cell in distinct if isinstance(cell, str)])
    words = {value for value in values if value is not None}
    mixed = not as_names and len(words) > 2 and all(map(is_flag, words)) and not {0.0, -1.0} <= words
    plain = any(words - ({0.0} if 1.0 in words else set()) <= pair for pair in _ONE_PAIR)
    doubts = []
    if mixed and (plain or 1 < sum(map(is_yes, words)) < len(words) - 1):
        values = [None if value is None else float(is_yes(value)) for value in values]
        if not plain:
            doubts.append(f"{listed(sorted(map(_text, distinct)))} in {name!r} count as one yes and one no. {_APART}")
    spelt = [_spell(cell, value) for cell, value in zip(distinct, values, strict=True)]
    keys = [(isinstance(value, str), value, as_names and text) for value, text in zip(values, spelt, strict=True)]
    merged: dict[tuple[bool, float | str, object], dict[str, None]] = {}
    for (is_word, value, apart), text in zip(keys, spelt, strict=True):
        if value is not None:
            merged.setdefault((is_word, value, apart), {})[text] = None
    order = sorted(merged)
    position: dict[object, int] = {key: i for i, key in enumerate(order)}
    recode = np.array([position.get(key, -1) for key in keys] + [-1])
    levels = [value for _, value, _ in order]

    if several := [texts for (_, value, _), texts in merged.items() if len(texts) > 1 and not is_flag(value)]:
        doubts.append(f"{listed(several[0])} in {name!r} count as one class. {_APART}")
    if alike := [text for (_, value, text), (_, before, _) in zip(order[1:], order, strict=False) if value == before]:
        doubts.append(f"{alike[0]!r} in {name!r} is a class of its own, though another differs only in its spelling.")
    marks = [text for text, value in zip(spelt, values, strict=True) if value is None and text.isalpha()]
    if marks and any(isinstance(level, str) and (as_names or not is_flag(level)) for level in levels):
        doubts.append(f"{listed(marks)} in {name!r} is read as a missing label. If it is a class, rename it.")
    return LabelColumn(name, recode[codes], levels, [next(iter(merged[key])) for key in order], doubts)


def _refuse_thousands(name: str, cells: list[str]) -> None:
    for mark, word in ((",", "comma"), (".", "point")):
        marked = [cell for cell in cells if mark in cell]
        if not marked or not all(re.fullmatch(rf"-?[1-9]\d{{0,2}}[{mark}]\d{{3}}", cell) for cell in marked):
            continue
        # Decimals that keep their trailing zeros would not stand beside bare whole numbers.
        if mark == "," or (any(cell.endswith("0") for cell in marked) and any(map(str.isdigit, cells))):
            raise InputError(
                f"{name!r} holds {marked[0]!r}, whose {word} could mark thousands or decimals. Write thousands without "
                "a mark, and all decimals alike, with a point."
            )


def _spell(cell: object, value: float | str | None) -> str:
    text = _text(cell).strip()
    as_written = isinstance(cell, bool | np.bool_) or (text.isascii() and text.isdigit())
    return str(int(value)) if isinstance(value, float) and value.is_integer() and not as_written else text


def _text(cell: object) -> str:
    return cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)
