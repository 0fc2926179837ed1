"""What the model is to read in each row of a table: a text, a conversation or several cells, and perhaps a span."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from probing_jax.data.readers import columns, conversations
from probing_jax.data.readers.options import ColumnOptions
from probing_jax.data.readers.spans import read_spans
from probing_jax.data.readers.table import Span, Table, name_key
from probing_jax.data.texts import Text
from probing_jax.errors import InputError
from probing_jax.support.phrases import listed


@dataclass
class Inputs:
    """`sources` are the columns that the texts are made of, and `marks` those that give the spans."""

    texts: Sequence[Text]
    sources: list[int]
    spans: Sequence[Span] | None = None
    marks: Sequence[int] = ()


def read_inputs(table: Table, options: ColumnOptions, taken: Sequence[int]) -> Inputs:
    """`taken` are columns with another use, which are not guessed to hold the texts."""
    if table.spans is not None:
        table.notes.append("Each word is an example, in its sentence.")
        return Inputs(table["text"], [table.find("text")], table.spans)
    if options.turn_columns:
        sources = [table.find(name, "turn_columns") for name in options.turn_columns]
        return Inputs(conversations.from_turns(table, sources), sources)
    marks = table.find_all(options.span_column, "span_column")
    if options.text_format is not None:
        return _formatted(table, options, taken, marks)
    column = text_column(table, options.text_column, [*taken, *marks])
    table.notes.append(f"Texts come from {table.header[column]!r}.")
    texts = read_texts(table, column)
    if marks and not isinstance(texts[0], str):
        raise InputError("span_column (--span_column) is for texts. Pick a part of a conversation with role (--role).")
    return Inputs(texts, [column], read_spans(table, marks, list(map(str, texts))) if marks else None, marks)


def read_texts(table: Table, column: int) -> Sequence[Text]:
    if conversations.holds_conversations(table.columns[column]):
        return conversations.read_conversations(table, column)
    return columns.read_text_column(table, column)


def text_column(table: Table, name: str | None, taken: Sequence[int]) -> int:
    if name is None and not columns.named_texts(table, taken):
        chats = [i for i in columns.free_columns(table, taken) if conversations.holds_conversations(table.columns[i])]
        if len(chats) == 1:
            return chats[0]
    return columns.find_text_column(table, name, taken)


def _formatted(table: Table, options: ColumnOptions, taken: Sequence[int], marks: Sequence[int]) -> Inputs:
    """Texts by `text_format`, in which {text} is the column of texts. Offsets count within that cell."""
    names = [name for _, name in options.pieces if name is not None]
    found = {name: table.find(name, "text_format") for name in names if name_key(name) != "text"}
    text = None
    if len(found) < len(set(names)):
        text = text_column(table, options.text_column, [*taken, *found.values(), *marks])
    elif options.text_column or len(marks) == 2:
        raise InputError("With text_column or offsets, text_format (--text_format) needs {text}.")
    marked = text if len(marks) == 2 else next(iter(marks), None)

    texts = [""] * len(table)
    spans = None
    filled = {}
    for literal, name in options.pieces:
        texts = [start + literal for start in texts]
        if name is None:
            continue
        column = found.get(name, text or 0)
        cells = columns.read_text_column(table, column)
        if column == marked:
            if spans is not None:
                raise InputError(f"text_format (--text_format) holds {{{name}}} twice, so its span is unclear.")
            inner = zip(map(len, texts), read_spans(table, marks, cells), strict=True)
            spans = [(shift + start, shift + end) for shift, (start, end) in inner]
        texts = [start + cell for start, cell in zip(texts, cells, strict=True)]
        filled[column] = np.array([bool(cell.strip()) for cell in cells])

    whole = np.any(list(filled.values()), axis=0) if text is None else filled[text]
    for column, own in filled.items():
        if len(gaps := np.flatnonzero(whole & ~own)):
            table.doubts.append(
                f"{len(gaps):,} texts have a gap for an empty cell, first {table.header[column]!r} at "
                f"{table.place(gaps[0])}."
            )
    texts = [each if keep else "" for each, keep in zip(texts, whole, strict=True)]
    table.notes.append(f"Texts are made of {listed(table.header[i] for i in filled)}.")
    return Inputs(texts, list(filled), read_spans(table, marks, texts) if marks and spans is None else spans, marks)
