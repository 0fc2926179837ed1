"""From a source's rows to a dataset: what is left out, and the notes that say so."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from probing_jax.data.dataset import RELATIONS, Dataset, make_dataset
from probing_jax.data.groups import Column, text_key
from probing_jax.data.limits import MAX_SPAN_CHARS, MAX_TEXT_CHARS
from probing_jax.data.media.examples import Media
from probing_jax.data.targets import Targets, as_targets
from probing_jax.data.texts import Columns, Spans, Text, contents, flatten, show, trimmed
from probing_jax.data.token_ids import TokenIds
from probing_jax.data.trees import whole_sentences
from probing_jax.errors import InputError
from probing_jax.support.phrases import listed


@dataclass
class RawData:
    """Every row of a source, before any is left out."""

    texts: Sequence[Text]
    targets: Targets | None = None  # None where the labels come from the lexicon.
    groups: Column | None = None
    split: Column | None = None
    positions: Column | None = None  # Each row's position in the source, where that is not its own.
    spans: Spans | None = None
    second_spans: Spans | None = None
    word_ids: np.ndarray | None = None
    punctuation: np.ndarray | None = None
    pairs: np.ndarray | None = None
    sides: bool | None = None
    files: list[str] | None = None
    media: list[Media] | None = None
    token_ids: list[TokenIds | None] | None = None
    columns: Columns = field(default_factory=dict)
    identities: Targets | None = None  # The source's own labels for identity groups, beside other targets.
    mentions: Sequence[str] | None = None  # What the lexicon reads, where that is not the text.
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    place: Callable[[int], str] = "row {}".format


def left_out(place: Callable[[int], str], mask: np.ndarray, cause: str) -> list[str]:
    if not mask.any():
        return []
    return [f"Rows left out for {cause}: {mask.sum():,} (the first is {place(int(mask.argmax()))})."]


def filled_texts(name: str, texts: Sequence[Text]) -> np.ndarray:
    filled = np.array([any(map(str.strip, contents(text))) for text in texts], dtype=bool)
    if not filled.any():
        raise InputError(f"Every text in {name} is blank. Name the column of texts with text_column (--text_column).")
    return filled


def conflicts(keys: Sequence[str], values: np.ndarray) -> np.ndarray:
    """A mask of the rows whose text also occurs with another label."""
    codes = pd.factorize(np.array(keys, dtype=object))[0]
    by_text = pd.DataFrame(values).groupby(codes)
    return (by_text.max() > by_text.min()).any(axis=1).to_numpy()[codes]


def _clean_texts(name: str, rows: RawData, *, trim: bool) -> np.ndarray:
    """Checks the texts, and trims them and their spans. Returns a mask of those that are not blank."""
    if rows.files:
        return np.ones(len(rows.files), bool)
    if rows.spans is not None and sum(map(len, rows.texts)) > MAX_SPAN_CHARS:
        row = max(range(len(rows.texts)), key=lambda row: len(rows.texts[row]))
        raise InputError(
            f"Each word or span of {name} brings its whole text, and together these pass the limit of "
            f"{MAX_SPAN_CHARS:,} characters. The longest has {len(rows.texts[row]):,}, at {rows.place(row)}. Split "
            "the texts into sentences (in a CoNLL file, by empty lines), or take a part of the file."
        )
    for row, text in enumerate(map(flatten, rows.texts)):
        if len(text) > MAX_TEXT_CHARS:
            raise InputError(
                f"{rows.place(row)}: the text has {len(text):,} characters, and the limit is {MAX_TEXT_CHARS:,}. "
                "Shorten or remove it."
            )
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError(f"{rows.place(row)}: the text holds half of a Unicode character. Remove it.") from None
    if trim and not rows.token_ids:  # Generated texts stay what their ids spell.
        if rows.spans is not None:
            margins = np.array([[len(text) - len(text.lstrip()), len(text.strip())] for text in map(str, rows.texts)])
            rows.spans = np.clip(rows.spans - margins[:, :1], 0, margins[:, 1:])
            if rows.second_spans is not None:
                rows.second_spans = np.clip(rows.second_spans - margins[:, :1], 0, margins[:, 1:])
        rows.texts = list(map(trimmed, rows.texts))
    filled = filled_texts(name, rows.texts)
    rows.notes += left_out(rows.place, ~filled, "a blank text")
    for spans, cause in ((rows.spans, "a blank span"), (rows.second_spans, "having no second span")):
        if spans is not None:
            marked = np.array([bool(str(text[a:b]).strip()) for text, (a, b) in zip(rows.texts, spans, strict=True)])
            rows.notes += left_out(rows.place, filled & ~marked, cause)
            filled &= marked
    return filled


def as_dataset(name: str, rows: RawData, index: np.ndarray) -> Dataset:
    """The rows at `index`, with the notes and warnings. `rows.targets` holds only those rows."""

    def take(column: Column | None) -> np.ndarray | None:
        return None if column is None else np.asarray(column, dtype=object)[index]

    if rows.targets is not None:
        rows.warnings += lone_classes(rows.targets, lambda row: rows.place(index[row]))
        rows.notes.append(describe(rows.targets))
    doubts = [f"{name}: {doubt}" for doubt in rows.warnings]
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=4)
    data = make_dataset(
        name,
        [rows.texts[int(i)] for i in index] if rows.texts else [],
        rows.targets,
        groups=take(rows.groups),
        split=take(rows.split),
        rows=index if rows.positions is None else take(rows.positions),
        notes=rows.notes,
        warnings=[*(rows.targets.warnings if rows.targets else ()), *doubts],
        spans=None if rows.spans is None else rows.spans[index],
        pairs=take(rows.pairs),
        sides=rows.sides,
        token_ids=take(rows.token_ids),
        files=take(rows.files),
        media=take(rows.media),
        columns={key: cells[index] for key, cells in rows.columns.items()},
    )
    return replace(data, **{name: own[index] for name in RELATIONS if (own := getattr(rows, name)) is not None})


def to_texts(name: str, rows: RawData, *, trim: bool) -> Dataset:
    """Every row that has a text, with whatever labels it has."""
    index = np.flatnonzero(_clean_texts(name, rows, trim=trim))
    if rows.targets is not None:
        rows.targets = replace(rows.targets, values=rows.targets.values[index])
    return as_dataset(name, rows, index)


def to_dataset(name: str, rows: RawData, task: str | None, *, trim: bool, deduplicate: bool) -> Dataset:
    """Leaves out the rows without a text or a label."""
    if (targets := rows.targets) is None:  # Saved, and not labelled yet.
        return to_texts(name, rows, trim=trim)
    keep = _clean_texts(name, rows, trim=trim)
    digests = [each.digest for each in rows.media or ()]
    texts, spans, notes = digests or rows.files or rows.texts, rows.spans, rows.notes
    unlabelled = keep & np.isnan(targets.values).all(axis=1)
    notes += left_out(rows.place, unlabelled, "a missing label")
    index = np.flatnonzero(keep & ~unlabelled)
    shown = show([texts[int(i)] for i in index], *(own[index] for own in (spans, rows.second_spans) if own is not None))
    if rows.word_ids is not None:  # The words of a multiword token may share a span.
        shown = [f"{number} {text}" for number, text in zip(rows.word_ids[index], shown, strict=True)]
    keys = shown if rows.files else list(map(text_key, shown))
    first = ~pd.Index(keys, dtype=object).duplicated()
    conflicting = conflicts(keys, targets.values[index])
    unit = "file" if rows.files else "text" if spans is None else "span"
    if not first.all():
        fate = "The duplicates and the conflicts were left out." if deduplicate else "All copies are kept, in one fold."
        notes.append(
            f"Duplicate rows{'' if rows.files else ', letter case and spacing aside'}: {(~first).sum():,}. "
            f"{unit.capitalize()}s with conflicting labels: {(first & conflicting).sum():,}. {fate}"
        )
    if deduplicate:
        index = index[first & ~conflicting]
    elif conflicting.any():
        context = "If they depend on another column, add it with text_format (--text_format). Otherwise deduplicate"
        rows.warnings.append(
            f"{conflicting.sum():,} of {len(index):,} rows have a {unit} that also occurs with another label (the "
            f"first is {rows.place(index[conflicting.argmax()])}). No probe can get these conflicting labels all "
            f"right. {'deduplicate' if rows.files else context} (--deduplicate) leaves them out."
        )
    if rows.word_ids is not None:
        whole = whole_sentences(rows.word_ids, np.isin(np.arange(len(keep)), index))[index]
        notes += left_out(lambda row: rows.place(index[row]), ~whole, "having lost another word of their sentence")
        index = index[whole]
    if rows.pairs is not None:
        lone = np.bincount(rows.pairs[index])[rows.pairs[index]] < 2
        notes += left_out(lambda row: rows.place(index[row]), lone, "having lost the other member of their pair")
        index = index[~lone]
    if rows.split is not None and (gone := set(rows.split) - set(np.asarray(rows.split)[index])):
        rows.warnings.append(f"No row of {listed(sorted(map(str, gone)))} is left that has both a text and a label.")
    remaining = _remaining(name, targets, index, task)
    rows.targets = replace(remaining, warnings=targets.warnings)
    return as_dataset(name, rows, index)


def describe(targets: Targets) -> str:
    """One sentence on the task and its classes."""
    values, count = targets.values, len(targets)
    if targets.task == "tree":
        return f"{count:,} words in {(values == 0).sum():,} trees."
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


def lone_classes(targets: Targets, place: Callable[[int], str]) -> list[str]:
    """A warning of classes with one example, which are often typing errors or a footer."""
    values = pd.Series(targets.values[:, 0]).dropna()
    lone = values.drop_duplicates(keep=False)
    if targets.task != "multiclass" or lone.empty:
        return []
    return [
        f"Classes with one example, which no probe can both learn and be tested on: "
        f"{listed(targets.classes[int(value)] for value in lone)} (the first is at {place(lone.index[0])})."
    ]


def _remaining(name: str, targets: Targets, index: np.ndarray, task: str | None) -> Targets:
    """Those at `index`. Leaving rows out may have taken the last example of a class."""
    had_one_class = pd.DataFrame(targets.values).nunique().max() == 1
    targets = replace(targets, values=targets.values[index])
    if not len(targets):
        raise InputError(f"No row of {name} is left that has both a text and a label.")
    if targets.task == "tree":
        return targets
    try:
        as_targets(
            pd.DataFrame(targets.values, columns=list(targets.label_names)), targets.task, one_class=had_one_class
        )
    except InputError as error:
        raise InputError(f"{name}, among the rows that have both a text and a label: {error}") from None
    if targets.task != "multiclass":
        return targets
    present, values = np.unique(targets.values[:, 0], return_inverse=True)
    classes = tuple(targets.classes[int(i)] for i in present)
    targets = replace(targets, values=values[:, None].astype(np.float32), classes=classes)
    return as_targets(targets, "binary") if len(classes) == 2 and task is None else targets
