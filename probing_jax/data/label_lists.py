"""Several labels in one cell: a list, or names joined by a separator, as in "price#delivery" and "8,11"."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from probing_jax.data.label_values import Label, label_value
from probing_jax.data.limits import MAX_LABELS
from probing_jax.errors import InputError

_SEPARATORS = "|;#,"
_IDS = re.compile(r"(0|[1-9]\d*)(, ?(0|[1-9]\d*))*")


def split_joined(name: str, cells: np.ndarray, task: str | None) -> list[list[str] | None] | None:
    """Each row's labels (None where unknown) if the column joins several in a cell, and else None."""
    if task not in (None, "multilabel") or cells.dtype.kind not in "OU":
        return None
    texts = [str(cell).strip() if np.isscalar(cell) else "" for cell in cells]
    counts = {text: count for text, count in Counter(texts).items() if label_value(text) is not None}
    for separator in sorted(_SEPARATORS, key=lambda mark: -_share_alone(counts, mark)):
        if any(len(_parts(text, separator)) > 1 for text in counts):
            joined = task or _is_joined(name, counts, separator)
            return [_parts(text, separator) if text in counts else None for text in texts] if joined else None
    return None


def indicator_frame(lists: Sequence[Sequence[object] | None], positive: Label | None = None) -> pd.DataFrame:
    """A yes/no column for each label in the lists, or only for `positive`. A row without a list is NaN."""
    spellings: dict[object, str] = {}  # As in a column of classes, "Price" and "price" are one label.
    names = {}
    for item in dict.fromkeys(str(item) for items in lists for item in items or ()):
        value = label_value(item)
        names[item] = spellings.setdefault(value if isinstance(value, str) else item, item)
    if len(spellings) > MAX_LABELS:
        raise InputError(f"There are {len(spellings):,} labels, and the limit is {MAX_LABELS:,}.")
    position = {name: i for i, name in enumerate(sorted(spellings.values()))}
    values = np.full((len(lists), len(position)), np.nan, np.float32)
    for row, items in enumerate(lists):
        if items is not None:
            values[row] = 0
            values[row, [position[names[str(item)]] for item in items]] = 1
    frame = pd.DataFrame(values, columns=list(position))
    if positive is None:
        return frame
    if not (wanted := [name for name in position if label_value(name) == label_value(positive)]):
        raise InputError(f"positive (--positive) is {positive!r}, but no row has that label.")
    return frame[wanted[:1]]


def _parts(text: str, separator: str) -> list[str]:
    return [part.strip() for part in text.split(separator) if part.strip()]


def _share_alone(counts: dict[str, int], separator: str) -> float:
    """Of the parts of joined cells, the share that also fills a cell alone."""
    joined = {part for text in counts if separator in text for part in _parts(text, separator)}
    return len(joined & counts.keys()) / max(len(joined), 1)


def _is_joined(name: str, counts: dict[str, int], separator: str) -> bool:
    """Whether the separator joins labels. It may instead be a decimal comma, or part of a class's name."""
    example = next(text for text in counts if len(_parts(text, separator)) > 1)
    uses = Counter(part for text in counts for part in _parts(text, separator))
    if separator == "," and sum(bool(re.fullmatch(r"[\W\d]+", text)) for text in counts) > len(counts) / 2:
        bare = sum(count for text, count in counts.items() if "," not in text)
        if not all(map(_IDS.fullmatch, counts)) or (4 * bare < sum(counts.values()) and len(uses) > len(counts) / 2):
            return False
    elif _share_alone(counts, separator) > 0.5:
        return True
    elif max(uses.values()) == 1 or len(uses) > len(counts) > 20:  # Names of classes, or free text.
        return False
    raise InputError(
        f"{name!r} holds {example[:60]!r}. If that is several labels joined by {separator!r}, set task (--task) to "
        "multilabel. If it names one class, set it to multiclass; if the comma marks thousands or "
        "decimals, to regression."
    )
