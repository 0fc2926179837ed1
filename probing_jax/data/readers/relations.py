"""How words relate: each word's head, and the edge-probing layout of Tenney et al."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from probing_jax.data.cleaning import RawData
from probing_jax.data.label_values import label_value
from probing_jax.data.readers.cells import as_list
from probing_jax.data.readers.columns import read_text_column
from probing_jax.data.readers.inputs import read_inputs
from probing_jax.data.readers.json_files import from_records
from probing_jax.data.readers.options import ColumnOptions
from probing_jax.data.readers.table import Span, Table, is_blank
from probing_jax.data.targets import Targets
from probing_jax.data.texts import Spans, Text
from probing_jax.data.trees import check_trees, numbered
from probing_jax.errors import InputError
from probing_jax.support.phrases import listed

_OFFSETS = {"span1": ("span1_start", "span1_end"), "span2": ("span2_start", "span2_end")}


def second_spans(table: Table, options: ColumnOptions, taken: Sequence[int]) -> Spans:
    """Read as the first spans are; or, for words, their heads'. `taken` are the columns that hold no texts."""
    if table.spans is not None:
        return np.array(_head_spans(table, table.find(",".join(options.second_span_column), "second_span_column")))
    if not options.span_column:
        raise InputError("second_span_column (--second_span_column) needs a first span. Give span_column too.")
    second = read_inputs(replace(table, notes=[]), replace(options, span_column=options.second_span_column), taken)
    table.notes.append(f"Second spans come from {listed(table.header[i] for i in second.marks)}.")
    return np.array(second.spans)


def _head_spans(table: Table, column: int) -> list[Span]:
    """In a table of words, the span of each word's head. It is empty for a root, and where the cell is."""
    spans = table.spans or ()
    ids, heads = _word_ids(table, table["text"], np.array(spans)), _numbers(table, column)
    sentences = np.cumsum(ids == 1)
    sound = np.isin(heads, np.arange(ids.max() + 1)) & (heads <= np.bincount(sentences)[sentences]) & (heads != ids)
    if len(wrong := np.flatnonzero(~sound & ~np.isnan(heads))):
        raise InputError(
            f"{table.place(wrong[0])}: {table.header[column]!r} is {table.columns[column][wrong[0]]!r:.40}, which is "
            "no other word of this sentence. For words, second_span_column (--second_span_column) names a column such "
            "as head, which counts a sentence's words from 1, with 0 for the root."
        )
    table.notes.append(f"Each word is paired with its {table.header[column]!r}. A root has none.")
    return [spans[row + int(head) - ids[row]] if head > 0 else (0, 0) for row, head in enumerate(heads)]


def read_trees(table: Table, asked: list[int], rows: RawData) -> list[int]:
    """Gives the rows of a table of words their heads, ids and punctuation. Returns the column of the heads."""
    chosen = asked or table.named({"head", "heads"})
    if rows.spans is None or rows.second_spans is not None or len(chosen) != 1:
        raise InputError(
            f"A tree task needs a row for each word of {table.name}, as CoNLL-U and lists of tokens give, and one "
            "column of heads. Name it with label_columns (--label_columns), and give no second_span_column."
        )
    heads = _numbers(table, chosen[0])
    check_trees(number_words(table, rows), heads, table.place)
    rows.targets = Targets(heads[:, None].astype(np.float32), "tree", (table.header[chosen[0]],))
    if not np.any(rows.punctuation):
        rows.notes.append("No word has PUNCT in a column 'upos', so any punctuation is scored like a word.")
    return chosen


def number_words(table: Table, rows: RawData) -> np.ndarray:
    """Gives the rows their ids, which it returns, and marks their punctuation."""
    tags = table.named({"upos", "upostag"})
    names = table.class_names.get(table.header[tags[0]], []) if tags else []
    marks = ["PUNCT", *(str(code) for code, name in enumerate(names) if name == "PUNCT")]
    rows.punctuation = np.isin(list(map(str, table.columns[tags[0]])) if tags else [""] * len(table), marks)
    rows.word_ids = _word_ids(table, rows.texts, np.asarray(rows.spans))
    return rows.word_ids


def _numbers(table: Table, column: int) -> np.ndarray:
    """NaN for an empty cell, and infinity for any other that holds no number."""
    values = [None if cell == "_" else label_value(cell) for cell in table.columns[column]]
    return np.array([value if isinstance(value, float | None) else np.inf for value in values], float)


def _word_ids(table: Table, texts: Sequence[Text], spans: Spans) -> np.ndarray:
    """A sentence starts with each new text, and where a repeated text starts again."""
    if "id" in table.header:  # Only their ids tell words that share a multiword token's span from a repeated word.
        ids = _numbers(table, table.find("id"))
        if ids.max() > 1 and np.array_equal(ids, numbered(ids == 1)):
            return ids.astype(np.int64)
    new_text = np.array([text != last for last, text in itertools.pairwise([None, *texts])])
    return numbered(new_text | (np.diff(spans[:, 0], prepend=0) <= 0))


def has_edges(table: Table) -> bool:
    if not {"text", "targets"} <= set(table.header):
        return False
    first = next((item for cell in table["targets"] for item in as_list(cell) or ()), None)
    return isinstance(first, dict) and "span1" in first


def row_for_each_edge(table: Table, options: ColumnOptions) -> tuple[Table, ColumnOptions]:
    """Each of a text's `targets` has a `label`, `span1` and perhaps `span2`, which are slices of `text.split()`."""
    if options.second_span_column:
        raise InputError(
            f"The targets of {table.name} give its spans. Remove second_span_column (--second_span_column)."
        )
    owners, records = [], []
    for row, (text, cell) in enumerate(zip(read_text_column(table, table.find("text")), table["targets"], strict=True)):
        words = [found.span() for found in re.finditer(r"\S+", text)]
        for target in [] if is_blank(cell) else [cell] if as_list(cell) is None else as_list(cell) or ():
            if not isinstance(target, dict):
                raise InputError(f"{table.place(row)}: a target is {target!r:.60}. Give objects with span1 and label.")
            record = {key: value for key, value in target.items() if key not in _OFFSETS}
            for key, names in _OFFSETS.items():
                if target.get(key) is not None or key == "span1":
                    record |= zip(names, _in_characters(target.get(key), words, table.place(row)), strict=True)
            owners.append(row)
            records.append(record)
    edges = from_records(table.name, records, owners, table.unit)
    added = dict(zip(edges.header, edges.columns, strict=True))
    table.notes.append("Each of a text's 'targets' is an example.")
    table = replace(table.take(np.array(owners)), positions=()).with_columns(added, [table.find("targets")])
    return table, replace(
        options,
        text_column="text",
        label_columns=options.label_columns or ["label"] * ("label" in added),
        span_column=_OFFSETS["span1"],
        second_span_column=_OFFSETS["span2"] * ("span2_start" in added),
    )


def _in_characters(span: Any, words: list[Span], place: str) -> Span:
    bounds = [label_value(cell) for cell in as_list(span) or ()]
    if len(bounds) != 2 or not all(each in range(len(words) + 1) for each in bounds) or bounds[0] >= bounds[1]:  # type: ignore[operator]
        shown = str(span).replace("'", "")  # A table holds a list's numbers as text.
        raise InputError(
            f"{place}: {shown:.40} is no span of a text of {len(words):,} words. Give [start, end], counting the "
            "words between spaces from 0, and ending after the last one."
        )
    return words[int(bounds[0])][0], words[int(bounds[1]) - 1][1]  # type: ignore[arg-type]
