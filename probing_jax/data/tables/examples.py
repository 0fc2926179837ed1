"""Signs that a row of a table is not one whole example: a total, a word of a sentence, or half of an exchange."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from probing_jax.data.label_values import label_value
from probing_jax.data.tables.columns import free_columns, is_bookkeeping, looks_like_text
from probing_jax.data.tables.grid import Table, is_blank, name_key
from probing_jax.support.phrases import listed

_TOTAL = re.compile(
    r"(grand ?|sub ?|overall )?totals?|total général|totale|gesamt(summe|ergebnis)?|итого|合计|总计|合計"
)
_STATISTIC = re.compile(
    r"(overall |grand )?(sum|mean|average|avg|median)|overall|all|count|min(imum)?|max(imum)?|sd|st ?d(ev)?|"
    r"standard deviation|summe|mittelwert|durchschnitt|somme|moyenne|suma|promedio|" + _TOTAL.pattern
)
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
_FEW_ROWS = 10  # Among fewer, one number is often the sum of the others by chance.


def summary_rows(table: Table, texts: Sequence[str], columns: Sequence[int]) -> np.ndarray:
    """A mask of the rows that sum up the others. "Average" may be a review, so the numbers in `columns` must agree."""
    header = {word for name in table.header for word in name_key(name).split("_")}
    # The title stands in place of the text, or of an id in the first column.
    ids = table.columns[0] if is_bookkeeping(table.header[0]) else texts
    titles = [_title(key, header) or _title(text, header) for key, text in zip(ids, texts, strict=True)]
    titled, total = np.array(list(map(bool, titles))), np.array([bool(_TOTAL.fullmatch(title)) for title in titles])
    if np.mean([" " in text.strip() for text in texts]) < 0.5:
        total[:] = False  # In a list of words, "total" is one more.
    found = np.zeros(len(table), bool)
    for cells in (table.columns[i] for i in columns):
        numbers = _numbers(cells)
        foot = titled & np.logical_and.accumulate((titled | list(map(is_blank, cells)))[::-1])[::-1]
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


def _title(cell: object, header: set[str]) -> str:
    """The statistic that a cell names, if any. "Mean score (n=40):" names the mean, where "score" is a column."""
    if not isinstance(cell, str) or len(cell) > 50 or not _STATISTIC.search(cell.lower()):
        return ""
    words = re.findall(r"[^\W_]+", re.sub(r"\(.*\)", "", cell.lower()))
    title = " ".join(words[:1] + [word for word in words[1:] if word not in header])
    return title if _STATISTIC.fullmatch(title) else ""


def _numbers(cells: Iterable[object]) -> np.ndarray:
    codes, distinct = pd.factorize(np.array(list(map(str, cells)), dtype=object))
    return np.array([value if isinstance(value, float) else np.nan for value in map(label_value, distinct)])[codes]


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
        return varies.mean() > 0.5 and np.isnan(_numbers(cells)).all()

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
