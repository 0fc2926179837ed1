"""What the cells of a column of labels mean, however they are spelt."""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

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

    @cached_property
    def numeric(self) -> bool:
        return all(isinstance(level, float) for level in self.levels)

    def mapped(self, numbers: Sequence[float | str], dtype: type = np.float32) -> np.ndarray:
        return np.array([*numbers, np.nan], dtype)[self.codes]

    def shown(self) -> str:
        return listed(self.spellings, 6)

    def first(self, level: int) -> str:
        """A value and its place, for a message."""
        return f"{self.spellings[level][:40]!r} (first in row {np.argmax(self.codes == level)}, counted from 0)"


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
    """With `as_names`, 1.1 and 1.10 stay apart, as do 1, TRUE and yes."""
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
    doubts = []
    words = {value for value in values if value is not None}
    others = words - {0.0} if 1.0 in words else words
    if not as_names and len(words) > 2 and any(others <= pair for pair in _ONE_PAIR):
        values = [None if value is None else float(is_yes(value)) for value in values]
    spelt: dict[float | str | None, list[str]] = {}
    for cell, value in zip(distinct, values, strict=True):
        spelt.setdefault(value, []).append(_spell(cell, value))
    levels = sorted((level for level in spelt if level is not None), key=lambda level: (isinstance(level, str), level))
    names = [level for level in levels if as_names or not is_flag(level)]
    if several := next((spelt[level] for level in names if len(set(spelt[level])) > 1), None):
        doubts.append(f"{listed(dict.fromkeys(several))} in {name!r} count as one class. If they differ, rename one.")
    if (marks := list(filter(str.isalpha, spelt.get(None, ())))) and any(isinstance(level, str) for level in names):
        doubts.append(f"{listed(marks)} in {name!r} is read as a missing label. If it is a class, rename it.")
    position: dict[object, int] = {level: i for i, level in enumerate(levels)}
    recode = np.array([position.get(value, -1) for value in values] + [-1])
    return LabelColumn(name, recode[codes], levels, [spelt[level][0] for level in levels], doubts)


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
