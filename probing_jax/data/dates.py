"""Dates as regression targets, in years: the middle of 1960 is 1960.5."""

import re
from dataclasses import replace

import pandas as pd

from probing_jax.data.label_values import LabelColumn
from probing_jax.errors import InputError

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(uary|ruary|ch|il|e|y|ust|t|t?ember|ober)?\.?"
_DATE = re.compile(
    rf"\d{{4}}([-/.])\d\d?\1\d\d?([T ].*)?|\d{{4}}-(0[1-9]|1[0-2])|\d\d?([-/.])\d\d?\4\d{{4}}( .*)?|\d\d?/\d\d?/\d\d"
    rf"|(\d\d?\w{{0,2}}\.?[ -])?{_MONTH}[ -](\d\d?\w{{0,2}},? )?(\d\d)?\d\d",
    re.IGNORECASE,
)
_DAY_AND_MONTH = r"^(\d\d?)[-/.](\d\d?)[-/.]"


def in_years(column: LabelColumn) -> LabelColumn:
    """A column of dates as numbers, and any other as it is. Whether days or months come first must show in it."""
    cells = pd.Series(column.spellings, dtype=object)
    if (dated := cells.str.fullmatch(_DATE)).sum() <= len(cells) / 2:
        return column

    def refuse(faulty: pd.Series, fault: str) -> None:
        if faulty.any():
            raise InputError(
                f"{column.name!r} holds dates, and {column.first(int(faulty.argmax()))}, {fault}. Write dates as "
                "YYYY-MM-DD, leave unknown ones empty, or set task (--task) to multiclass."
            )

    # pandas would guess the order for each cell apart, so all are rewritten with the month first.
    first, second = (numbers for _, numbers in cells.str.extract(_DAY_AND_MONTH).astype(float).items())
    day_first, month_first = (first > 12).any(), (second > 12).any()
    if day_first == month_first:
        refuse((first - second).abs() > 0, "in which either the day or the month may come first")
    ordered = cells.str.replace(_DAY_AND_MONTH, r"\2/\1/" if day_first else r"\1/\2/", regex=True)
    # pandas would also move a year such as 44 or 0044 into our own time, unless it comes first.
    whole = dated & cells.str.contains(r"^\d{4}|\b(?!00)\d{4}\b")
    dates = pd.to_datetime(ordered.where(whole), format="mixed", utc=True, errors="coerce").dt
    oldest = " (years before 1678 need pandas 3)" if pd.__version__.startswith("2.") else ""
    refuse(dates.year.isna(), f"which is not a whole date like the others, with a year of four digits{oldest}")
    days = dates.day_of_year - 1 + (dates.hour + dates.minute / 60 + dates.second / 3600) / 24
    days += dates.microsecond / 86_400e6
    return replace(column, levels=(dates.year + days / (365 + dates.is_leap_year)).tolist())
