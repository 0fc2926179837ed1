"""An example for each word: where words lie in their sentence, and records with lists of tokens and tags."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from probing_jax.data.label_values import label_value
from probing_jax.data.readers import columns
from probing_jax.data.readers.cells import as_list
from probing_jax.data.readers.options import ColumnOptions
from probing_jax.data.readers.table import LABEL_NAMES, TEXT_NAMES, WORD_NAMES, Span, Table, is_blank, name_key
from probing_jax.errors import InputError
from probing_jax.support.phrases import listed

_TAGS = re.compile(r"tag|label|class|chunk|(\b|_)([ux]?pos|ner)(\b|_)")
_SENTENCE_ID = re.compile(r"sent(ence)?(_?(id|idx|index|no|number))?_?")
_IGNORED = "-100"  # The tag that PyTorch's losses skip.


def locate(words: Sequence[str], text: str | None) -> list[Span] | None:
    """Each word's span, if the text is these words with nothing but whitespace between them."""
    if text is None:
        return None
    spans, end = [], 0
    for word in map(str.strip, words):
        start = text.find(word, end)
        if start < 0 or text[end:start].strip():
            return None
        spans.append((start, end := start + len(word)))
    return spans


def word_table(table: Table, words: Sequence[str], texts: Sequence[str], spans: Sequence[Span]) -> Table:
    """A table with a row for each word gains its sentence as "text", and the word itself as "word"."""
    return replace(table.with_columns({"text": texts, "word": words}), spans=spans, positions=())


def in_sentences(table: Table, word: int, sizes: Sequence[int], given: Sequence[str | None]) -> Table:
    """The `word_table` of sentences of these sizes. A sentence is its `given` text if the words spell that."""
    words = columns.read_text_column(table, word)
    texts: list[str] = []
    spans: list[Span] = []
    joined = 0
    for size, text in zip(sizes, given, strict=True):
        own = words[len(texts) : len(texts) + size]
        if (found := locate(own, text)) is None:
            joined += text is not None
            found = locate(own, text := " ".join(filter(None, map(str.strip, own))))
        texts += [text or ""] * size
        spans += found or []
    if joined:
        table.notes.append(f"In {joined:,} sentences the words do not spell the text, so they are joined by spaces.")
    return word_table(table, words, texts, spans)


def refuse_rows_of_words(table: Table, options: ColumnOptions, remedy: str) -> None:
    """The words of one sentence would be read without it, and could fall on both sides of a split."""
    named = (
        [table.find(options.text_column, "text_column")] if options.text_column else table.named({"text", *WORD_NAMES})
    )
    words = [str(cell) for cell in table.columns[named[0] if named else 0]]
    firsts = [str(table[name][0]) for name in table.header if _SENTENCE_ID.fullmatch(name_key(name))]
    ids = any(cell[-1:].isdigit() and len(cell.split()) <= 2 for cell in firsts)  # A sentence may end in a number too.
    gaps = np.count_nonzero(np.diff(table.lines) > 1)
    in_sentences = ids or (max(3, len(words) / 60) < gaps < len(words) / 2 and len(set(words)) < 0.9 * len(words))
    if in_sentences and sum(len(word.split()) > 1 for word in words) <= len(words) / 10:
        raise InputError(
            f"{table.name} seems to hold a word in each row. Save it as .conll, with tabs between the cells and an "
            f"empty line after each sentence, or {remedy}."
        )


def from_lists(table: Table, options: ColumnOptions, labelled: bool) -> Table:
    """A row for each word, if the records hold lists of tokens and the labels are not for whole texts."""
    lists = {i: found for i, cells in enumerate(table.columns) if (found := _lists(cells))}
    named = None if options.text_column is None else table.find(options.text_column, "text_column")
    tokens = [i for names in (WORD_NAMES, TEXT_NAMES) for i in lists if name_key(table.header[i]) in names]
    if named is not None and named in lists:
        tokens = [named]
    if not tokens or (named is not None and named not in lists and not labelled):
        return table
    word, sizes = tokens[0], [len(items) for items in lists[tokens[0]]]
    parallel = [i for i in lists if np.equal(sizes, list(map(len, lists[i])))[np.flatnonzero(sizes)].mean() > 0.5]
    tags = [i for i in parallel if i != word]
    sentences = [named] if named is not None and named != word else columns.named_texts(table, list(lists))[:1]
    if not _labels_words(table, options, tags, [*lists, *sentences]) and (labelled or sentences):
        return table

    for i in tags:
        for row, (size, items) in enumerate(zip(sizes, lists[i], strict=True)):
            if len(items) not in (size, 0):
                raise InputError(
                    f"{table.place(row)}: {table.header[word]!r} has {size} items, but {table.header[i]!r} has "
                    f"{len(items)}. Give one for each word."
                )
    given = columns.read_text_column(table, sentences[0]) if sentences else [""] * len(table)
    spread = replace(table.take(np.repeat(np.arange(len(table)), sizes)), tags=[table.header[i] for i in tags])
    for i in parallel:
        items = [item for size, own in zip(sizes, lists[i], strict=True) for item in own or [None] * size]
        spread.columns[i] = items if i == word else [None if str(item) == _IGNORED else item for item in items]
    return in_sentences(spread, word, sizes, [text or None for text in given])


def find_tags(table: Table) -> list[int]:
    """The column of a word table's labels, where the user has named none."""
    named = [name for name in table.tags if name_key(name) in LABEL_NAMES]
    if len(choices := named or table.tags) != 1:
        raise InputError(
            f"{table.name} has an example for each word. Name the words' labels with label_columns (--label_columns): "
            f"{listed(choices, 40) or 'it has no column of them'}."
        )
    return [table.find(choices[0])]


def task_of_tags(table: Table, column: int) -> str | None:
    """Tags such as "." and "N" are classes like any other, and so are the codes of tags, however many."""
    if table.columns[column] == table["word"]:
        raise InputError(
            f"The column {table.header[column]!r} of {table.name} holds the words themselves. Name one of "
            f"{listed(table.tags)} with label_columns (--label_columns), or set task (--task) to multiclass."
        )
    values = {label_value(cell) for cell in set(map(str, table.columns[column])) - {"None"}} - {None}
    numbers = [value for value in values if isinstance(value, float)]
    coded = _TAGS.search(name_key(table.header[column])) and all(number.is_integer() for number in numbers)
    return "multiclass" if len(values) > 2 and (coded or len(numbers) <= len(values) / 2) else None


def _labels_words(table: Table, options: ColumnOptions, tags: Sequence[int], taken: Sequence[int]) -> bool:
    if options.label_columns:
        return any(table.find(name, "label_columns") in tags for name in options.label_columns)
    labels = [i for i, name in enumerate(table.header) if name_key(name) in LABEL_NAMES]
    flags = [i for i in columns.free_columns(table, taken) if columns.looks_like_flags(table.columns[i])]
    return bool(set(labels) & set(tags) if labels else tags and not flags)


def _lists(cells: Sequence[object]) -> list[list[object]] | None:
    """Each row's list, if the column holds flat lists and some are filled."""
    lists = []
    for cell in cells:
        if (items := [] if is_blank(cell) else as_list(cell)) is None or any(isinstance(i, dict) for i in items):
            return None
        lists.append(items)
    return lists if any(lists) else None
