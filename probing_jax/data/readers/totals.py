"""Rows of totals and means, which spreadsheets have beside their examples."""

import re
from collections.abc import Sequence
from functools import cache

import numpy as np

from probing_jax.data.label_values import label_value
from probing_jax.data.readers.columns import is_bookkeeping
from probing_jax.data.readers.table import Table
from probing_jax.support.phrases import listed

_TOTAL = r"(grand|sub|overall)?[ _-]?totals?|total général|totale|gesamt(summe|ergebnis)?|итого|合计|总计|合計"
_STATISTIC = (
    r"(overall |grand )?(sum|mean|average|avg|median)|overall|all|count|min(imum)?|max(imum)?|sd|std|std?\.? ?dev|"
    r"standard deviation|summe|mittelwert|durchschnitt|somme|moyenne|suma|promedio|" + _TOTAL
)
_FEW_ROWS = 10  # Among fewer, one number is often the sum of the others by chance.


def summary_rows(table: Table, titles: int, filled: np.ndarray, columns: Sequence[int]) -> np.ndarray:
    """A mask of the `filled` rows that sum up the others. "Average" may be a review, unless it comes last."""
    if not columns:
        return np.zeros(len(table), bool)
    texts = [str(cell or "") for cell in table.columns[titles]]
    ids = is_bookkeeping(table.header[0], table.columns[0])
    tail = "|".join(map(re.escape, [*table.header, "of", "rating", "score"]))  # As in "Mean price (n=40):".

    def called(words: str) -> np.ndarray:
        # The title stands in place of the text, or of an id in the first column.
        title = re.compile(rf"\W*({words})( ({tail}))*( ?\(.*\))?\W*", re.IGNORECASE)
        cells = zip(map(str, table.columns[0]), texts, strict=True)
        return np.array([bool(title.fullmatch(text) or (ids and title.fullmatch(key))) for key, text in cells])

    titled = called(_STATISTIC) & filled
    total = called(_TOTAL) & (np.mean([" " in text for text in texts]) >= 0.5)  # In a list of words, it is one more.
    found = np.zeros(len(table), bool)
    for column in columns:
        values = map(cache(label_value), map(str, table.columns[column]))
        numbers = np.where(filled, [value if isinstance(value, float) else np.nan for value in values], np.nan)
        plain = np.flatnonzero(~titled & np.isfinite(numbers))
        foot = titled & (np.arange(len(table)) > max(plain, default=len(table)))
        found |= np.isfinite(numbers) & (foot | (total & ~np.isin(numbers, numbers[plain])))
        # A sum gives itself away under any title, above the data or below.
        for end in plain[[0, -1]] if len(plain) > _FEW_ROWS else ():
            others = numbers[plain[plain != end]]
            found[end] |= abs(numbers[end]) > 3 * abs(others).max() and np.isclose(numbers[end], others.sum(), 1e-3, 0)
    if named := listed(texts[row] for row in np.flatnonzero(found)):
        table.doubts.append(f"Left out, as they seem to sum up the other rows: {named}. Reword one to keep it.")
    return found
