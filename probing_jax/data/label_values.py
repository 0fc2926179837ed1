"""What the cells of a column of labels mean, however they are spelt."""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from probing_jax.errors import InputError
from probing_jax.support.phrases import listed

YES = frozenset({"true", "t", "yes", "y", "positive", "pos"})
NO = frozenset({"false", "f", "no", "n", "negative", "neg"})
_MISSING = frozenset({"", "na", "n/a", "nan", "null", "<na>", "#n/a", "#div/0!", "#name?", "#ref!", "#value!"})
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?|[+-]?inf")


@dataclass(frozen=True)
class LabelColumn:
    """One column of labels as its distinct values, in order, and each row's index among them (-1 where missing)."""

    name: str
    codes: np.ndarray
    levels: list[float | str]
    spellings: list[str]

    @property
    def numeric(self) -> bool:
        return all(isinstance(level, float) for level in self.levels)

    def mapped(self, numbers: Sequence[float | str], dtype: type = np.float32) -> np.ndarray:
        return np.array([*numbers, np.nan], dtype)[self.codes]

    def shown(self) -> str:
        return listed(self.spellings, 6)


def label_value(cell: Any) -> float | str | None:
    """What a cell means: a number, a lower-case word, or None where the label is missing."""
    if cell is None or cell is pd.NA or cell is pd.NaT:
        return None
    if isinstance(cell, bool | int | float | np.bool_ | np.number):
        return None if math.isnan(cell) else float(cell)
    word = " ".join(unicodedata.normalize("NFKC", _text(cell)).casefold().split())
    if word in _MISSING:
        return None
    number = word.removesuffix("%").strip()
    return float(number.replace(",", ".")) / (1 if number == word else 100) if _NUMBER.fullmatch(number) else word


def is_flag(value: float | str | None) -> bool:
    """Whether a result of `label_value` says yes or no."""
    return value in YES or value in NO or value in (0.0, 1.0, -1.0)


def read_column(name: str, cells: np.ndarray, as_names: bool = False) -> LabelColumn:
    """With `as_names`, decimals count as they are spelt, so that the classes 1.1 and 1.10 stay apart."""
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
    # 1, TRUE and yes are one class, however they are mixed.
    words = {value for value in values if value is not None}
    if len(words) > 2 and all(map(is_flag, words)) and not {0.0, -1.0} <= words:
        values = [None if value is None else float(value in YES or value == 1) for value in values]
    spellings: dict[float | str, str] = {}
    for value, cell in zip(values, distinct, strict=True):
        if value is not None:
            spellings.setdefault(value, _spell(cell, value))
    levels = sorted(spellings, key=lambda level: (isinstance(level, str), level))
    position = {level: i for i, level in enumerate(levels)}
    recode = np.array([-1 if value is None else position[value] for value in values] + [-1])
    return LabelColumn(name, recode[codes], levels, [spellings[level] for level in levels])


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


def _spell(cell: Any, value: float | str) -> str:
    as_written = isinstance(cell, bool | np.bool_) or re.fullmatch(r"0[0-9]+", _text(cell).strip())
    if isinstance(value, float) and value.is_integer() and not as_written:
        return str(int(value))
    return _text(cell).strip()


def _text(cell: Any) -> str:
    return cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)
