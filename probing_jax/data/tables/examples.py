"""Signs that a row of a table is not one whole example: a total, a word of a sentence, or half of an exchange."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from probing_jax.data.label_values import label_value
from probing_jax.data.tables.columns import free_columns, looks_like_text
from probing_jax.data.tables.grid import Table, name_key
from probing_jax.support.phrases import listed

_TOTAL = re.compile(
    r"(grand ?|sub ?|overall )?totals?|total général|totale|gesamt(summe|ergebnis)?|итого|合计|总计|合計"
)
_STATISTIC = re.compile(
    r"(overall |grand )?(sum|mean|average|avg|median)|overall|all|count|min(imum)?|max(imum)?|sd|st ?d(ev)?|"
    r"standard deviation|summe|mittelwert|durchschnitt|somme|moyenne|suma|promedio"
)
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
_FEW_ROWS = 10  # Among fewer, one number is often the sum of the others by chance.


def summary_rows(table: Table, texts: Sequence[str], columns: Sequence[int]) -> np.ndarray:
    """A mask of the rows that sum up the others. "Average" may be a review, so the numbers in `columns` must agree."""
    header = {word for name in table.header for word in name_key(name).split("_")} - {"total", "mean", "count"}
    titles = [_title(text, header) if len(text) < 50 else "" for text in texts]
    total = np.array([bool(_TOTAL.fullmatch(title)) for title in titles])
    titled = total | [bool(_STATISTIC.fullmatch(title)) for title in titles]
    foot = np.logical_and.accumulate(titled[::-1])[::-1]
    if np.mean([" " in text.strip() for text in texts]) < 0.5:
        total[:] = False  # In a list of words, "total" is one more.
    found = np.zeros(len(table), bool)
    for column in columns:
        numbers = np.array([_number(cell) for cell in table.columns[column]])
        body = numbers[~titled & np.isfinite(numbers)]
        telling = np.isfinite(numbers) & ~np.isin(numbers, body)
        found |= total & telling
        if len(body) > 1:
            telling |= np.abs(numbers - body.mean()) < 0.01 * body.std()
        found |= foot & (foot & telling).any()
        # A sum gives itself away under any title, above the data or below.
        for end in (0, len(table) - 1):
            others = np.delete(numbers, end)[~np.delete(titled, end)]
            others = others[np.isfinite(others)]
            if len(others) > _FEW_ROWS and abs(numbers[end]) > 3 * np.abs(others).max():
                found[end] |= np.isclose(numbers[end], others.sum(), rtol=1e-3, atol=0)
    return found


def _title(text: str, header: set[str]) -> str:
    """A text without asides and column names, so that "Mean score (n=40):" gives the title "mean"."""
    return " ".join(word for word in re.findall(r"[^\W_]+", re.sub(r"\(.*\)", "", text.lower())) if word not in header)


def _number(cell: object) -> float:
    value = label_value(cell) if np.isscalar(cell) else None
    return value if isinstance(value, float) else np.nan


def misfit(table: Table, column: int, texts: Sequence[str]) -> str | None:
    """What the cells of a column seem to be, if not whole texts, and what to do about it."""
    name = table.header[column]
    if sum(bool(_MESSAGES.match(text)) for text in texts) > len(texts) / 2:
        return (
            f"{name!r} holds conversations, whose JSON would reach the model as it stands. Save a column with the "
            "text that the model should read."
        )
    gaps = int((np.diff(table.lines) > 1).sum())
    if max(2, len(table) / 60) < gaps < len(table) / 2 and all(len(text.split()) == 1 for text in texts):
        return (
            f"{name!r} holds the words of sentences that empty rows part, as in CoNLL, and each word would be read "
            "without its sentence. Save a table with a row for each word, whose text is the sentence up to it."
        )
    return None


def unused_texts(table: Table, text: int, used: Sequence[int], conflicts: np.ndarray, guessed: bool) -> list[str]:
    """A warning of columns that may be the other half of each example, as a reply is of its prompt.

    `conflicts` numbers the texts that have conflicting labels, and is -1 in all other rows.
    """

    def tells_apart(column: int) -> bool:
        cells = pd.Series(table.columns[column], dtype=object)[conflicts >= 0].map(str)
        varies = cells.groupby(conflicts[conflicts >= 0]).nunique() > 1
        return varies.mean() > 0.5 and cells.map(_number).isna().all()

    names = [
        table.header[i]
        for i in free_columns(table, used)
        if (guessed and looks_like_text(table.columns[i])) or ((conflicts >= 0).mean() > 0.05 and tells_apart(i))
    ]
    if not names:
        return []
    return [
        f"The model reads only {table.header[text]!r}, and not the texts in {listed(names)}. If the labels depend on "
        "those, join the columns into one. Name the column to read with text_column (--text_column)."
    ]
