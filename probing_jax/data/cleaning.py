"""From a source's rows to a dataset: what is left out, and the notes that say so."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from probing_jax.data.dataset import Dataset, make_dataset
from probing_jax.data.groups import text_key
from probing_jax.data.limits import MAX_TEXT_CHARS
from probing_jax.data.targets import Targets, as_targets
from probing_jax.errors import InputError
from probing_jax.support.phrases import listed


@dataclass
class Rows:
    """Every row of a source, before any is left out."""

    texts: Sequence[str]
    targets: Targets | None = None  # None where the labels come from the lexicon.
    groups: Any = None
    split: Any = None
    positions: Any = None  # Each row's position in the source, where that is not its own.
    identities: Targets | None = None  # The source's own labels for identity groups, beside other targets.
    mentions: Sequence[str] | None = None  # What the lexicon reads, where that is not the text.
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    place: Callable[[int], str] = "row {}".format


def warn_of(name: str, doubts: Sequence[str]) -> tuple[str, ...]:
    """Warns of each doubt about a source, and returns the warnings' words."""
    sentences = tuple(f"{name}: {doubt}" for doubt in doubts)
    for sentence in sentences:
        warnings.warn(sentence, stacklevel=3)
    return sentences


def clean_texts(name: str, rows: Rows, *, trim: bool) -> tuple[list[str], np.ndarray, list[str]]:
    """All texts, a mask of those that are not blank, and notes. Adds to the warnings of `rows`."""
    for row, text in enumerate(rows.texts):
        if len(text) > MAX_TEXT_CHARS:
            raise InputError(
                f"{rows.place(row)}: the text has {len(text):,} characters, and the limit is {MAX_TEXT_CHARS:,}. "
                "Shorten or remove it."
            )
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError(f"{rows.place(row)}: the text holds half of a Unicode character. Remove it.") from None
    trimmed = [text.strip() for text in rows.texts]
    filled = np.array([bool(text) for text in trimmed], dtype=bool)
    if not filled.any():
        raise InputError(f"Every text in {name} is blank. Name the column of texts with text_column (--text_column).")
    notes = _left_out(rows, ~filled, "a blank text")
    kept = [(text, short) for text, short in zip(rows.texts, trimmed, strict=True) if short]
    if trim and (count := sum(len(text) != len(short) for text, short in kept)):
        notes.append(f"Texts trimmed of outer whitespace: {count:,}.")
    if not trim and (count := sum(text[-1].isspace() for text, _ in kept)):
        rows.warnings.append(
            f"{count:,} of {len(kept):,} texts end in whitespace, so their last token is a space or a line break. "
            "Set trim (--trim) to remove it."
        )
    return trimmed if trim else list(rows.texts), filled, notes


def to_dataset(name: str, rows: Rows, targets: Targets, *, trim: bool, deduplicate: bool) -> Dataset:
    texts, keep, notes = clean_texts(name, rows, trim=trim)
    unlabelled = keep & np.isnan(targets.values).all(axis=1)
    notes += _left_out(rows, unlabelled, "a missing label")
    index = np.flatnonzero(keep & ~unlabelled)
    first, conflicting = _repeats([texts[i] for i in index], targets.values[index])
    if not first.all():
        notes.append(
            f"Duplicate rows, letter case and spacing aside: {(~first).sum():,}. "
            f"Texts with conflicting labels: {(first & conflicting).sum():,}. "
            + (
                "The duplicates and the conflicts were left out."
                if deduplicate
                else "All copies are kept, in one fold."
            )
        )
    if deduplicate:
        index = index[first & ~conflicting]
    elif conflicting.any():
        rows.warnings.append(
            f"{conflicting.sum():,} of {len(index):,} rows have a text that also occurs with another label (the first "
            f"is {rows.place(index[conflicting.argmax()])}). No probe can get these conflicting labels all right; "
            "deduplicate (--deduplicate) leaves them out."
        )
    targets = replace(targets, values=targets.values[index])
    _require_classes(name, targets)

    def take(column: Any) -> Any:
        return None if column is None else np.asarray(column, dtype=object)[index]

    return make_dataset(
        name,
        [texts[i] for i in index],
        targets,
        groups=take(rows.groups),
        split=take(rows.split),
        rows=index if rows.positions is None else take(rows.positions),
        notes=[*rows.notes, *notes, describe(targets)],
        warnings=warn_of(name, rows.warnings),
    )


def describe(targets: Targets) -> str:
    """One sentence on the task and its classes."""
    values, count = targets.values, len(targets)
    if targets.task == "regression":
        return f"{count:,} examples, with {listed(targets.label_names)} as numbers to predict."
    if targets.task == "multilabel":
        missing = int(np.isnan(values).sum())
        return (
            f"{count:,} examples with {len(targets.label_names):,} yes/no labels, of which "
            f"{(~(values == 1).any(axis=1)).sum():,} examples have none"
            + (f"; {missing:,} cells are missing." if missing else ".")
        )
    sizes = [f"{name!r} ({(values == i).sum():,})" for i, name in enumerate(targets.classes[:12])]
    if targets.task == "binary":
        return f"{count:,} examples. The positive class is {sizes[1]} and the negative one is {sizes[0]}."
    more = " and more" if len(targets.classes) > len(sizes) else ""
    doubt = " If -1 means unknown, empty those cells." if targets.classes[0] == "-1" else ""
    return f"{count:,} examples in {len(targets.classes):,} classes: {', '.join(sizes)}{more}.{doubt}"


def _left_out(rows: Rows, mask: np.ndarray, cause: str) -> list[str]:
    if not mask.any():
        return []
    return [f"Rows left out for {cause}: {mask.sum():,} (the first is {rows.place(int(mask.argmax()))})."]


def _repeats(texts: list[str], values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Masks of each text's first row, and of all rows of a text whose labels disagree."""
    codes = pd.factorize(np.array([text_key(text) for text in texts], dtype=object))[0]
    by_text = pd.DataFrame(values).groupby(codes)
    return ~pd.Series(codes).duplicated().to_numpy(), (by_text.max() > by_text.min()).any(axis=1).to_numpy()[codes]


def _require_classes(name: str, targets: Targets) -> None:
    """Leaving rows out may have taken the last example of a class."""
    if not len(targets):
        raise InputError(f"No row of {name} is left that has both a text and a label.")
    try:
        frame = pd.DataFrame(targets.values, columns=list(targets.label_names))
        as_targets(frame, targets.task)
    except InputError as error:
        raise InputError(f"{name}, among the rows that have both a text and a label: {error}") from None
