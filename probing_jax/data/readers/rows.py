"""From a user's table to its examples, labels, groups and split."""

import os
import re
from collections.abc import Sequence
from itertools import compress
from pathlib import Path

import numpy as np

from probing_jax.data.cleaning import RawData, filled_texts, left_out
from probing_jax.data.label_values import Label
from probing_jax.data.readers import choices, columns, pairs, saved, words
from probing_jax.data.readers.conll import is_conll
from probing_jax.data.readers.formats import Source, read_table
from probing_jax.data.readers.group_column import NO_GROUPS, set_groups
from probing_jax.data.readers.inputs import Inputs, read_inputs, read_texts
from probing_jax.data.readers.labels import find_targets
from probing_jax.data.readers.options import ColumnOptions
from probing_jax.data.readers.split_column import read_split
from probing_jax.data.readers.table import GROUP_NAMES, TEXT_NAMES, Table, name_key
from probing_jax.data.readers.totals import summary_rows
from probing_jax.data.targets import Targets
from probing_jax.data.texts import flatten
from probing_jax.data.user_files import decode, read_bytes
from probing_jax.errors import InputError
from probing_jax.support.phrases import listed

_RESHAPING = ("span_column", "turn_columns", "text_format", "pair_columns", "choice_column")


def read_unlabelled(source: Source, options: ColumnOptions) -> RawData:
    """A .txt file holds a text on each line, unless columns are named or it is a CoNLL file."""
    is_text_file = isinstance(source, str | os.PathLike) and str(source).lower().endswith((".txt", ".txt.gz"))
    if is_text_file and not options.names:
        content, _ = decode(read_bytes(Path(str(source)).expanduser()), str(source))
        if not is_conll(".txt", content):
            lines = re.split(r"\r\n|\r|\n", content.rstrip("\r\n"))
            return RawData(lines, place=lambda row: f"{source}, line {row + 1}")
    return read_rows(source, options)


def read_rows(
    source: Source,
    options: ColumnOptions,
    task: str | None = None,
    positive: Label | None = None,
    labelled: bool = False,
) -> RawData:
    """The examples in a table, with their targets if `labelled`."""
    table, options = saved.opened(read_table(source, options.names, options.sheet, options.text_column), options)
    table = _row_for_each_example(table, options, task, labelled)
    if options.choice_column:
        table, options, questions = choices.row_for_each_choice(table, options, labelled)
    group, split, asked = _named(table, options)
    inputs = read_inputs(table, options, group + split + asked)
    taken = [*inputs.sources, *group, *split, *(i for i in inputs.marks if i not in asked)]
    if table.saved and not asked and not columns.free_columns(table, taken):
        labelled = False
    labels_rows = labelled and table.spans is None and not options.pair_columns and not options.choice_column

    # Rows that are no examples go first, so that nothing in them becomes a class.
    may_hold_totals = (asked or columns.free_columns(table, taken)) if labels_rows else []
    rows, kept = _examples(table, inputs, may_hold_totals, bool(options.text_format))
    table = table.take(kept)
    rows.place = table.place
    rows.split = read_split(table, split)
    for i in group:
        set_groups(rows, table.header[i], table.columns[i])

    chosen: list[int] = []
    if options.pair_columns:
        pairs.label_pairs(table, options.pair_columns, rows, kept)
    elif labelled:
        rows.targets, chosen = find_targets(table, asked, taken, task, positive)
    if options.choice_column:
        choices.group_questions(table, inputs.sources, rows, questions[kept])
    whole = inputs.sources if len(inputs.sources) == 1 and not options.text_format else []
    rows.columns = columns.other_columns(table, whole + chosen)
    saved.restore(table, options, rows)

    unused = [table.header[i] for i in np.setdiff1d(range(len(table.header)), taken + chosen)]
    unused = [name for name in unused if name_key(name) not in ("", "split", *GROUP_NAMES, *table.saved)]
    if labels_rows and unused:
        rows.notes.append(f"Not used: {listed(unused)}.")
        if not {"text_column", *_RESHAPING} & set(options.given):
            rows.warnings += columns.unread_texts(table, inputs.sources, taken + chosen)
    return rows


def _examples(table: Table, inputs: Inputs, summed: Sequence[int], formatted: bool) -> tuple[RawData, np.ndarray]:
    """The rows that have a text and hold no totals of the `summed` columns, and their positions."""
    filled = filled_texts(table.name, inputs.texts)
    titles = [str(cell or "") for cell in table.columns[inputs.sources[0]]] if formatted else inputs.texts
    totals = summary_rows(table, list(map(flatten, titles)), filled, summed)
    kept = np.flatnonzero(filled & ~totals)
    rows = RawData([inputs.texts[i] for i in kept.tolist()], positions=kept, notes=table.notes, warnings=table.doubts)
    rows.spans = None if inputs.spans is None else np.array(inputs.spans, np.int64)[kept]
    rows.notes += left_out(table.place, ~filled, "a blank text")
    if named := listed(map(flatten, compress(titles, totals))):
        rows.warnings.append(f"Left out, as they seem to sum up the other rows: {named}. Reword one to keep it.")
    return rows, kept


def read_label_table(
    table: Table, options: ColumnOptions, task: str | None, positive: Label | None
) -> tuple[Targets, RawData]:
    """The labels of stored activations. Every row is kept, and there need be no texts."""
    table, options = saved.opened(table, options)
    table = words.from_rows(table, options)
    group, split, asked = _named(table, options)
    rows = RawData([], notes=table.notes, warnings=table.doubts, place=table.place)
    named = options.text_column if table.spans is None else "text"
    texts = [table.find(named, "text_column")] if named else columns.named_texts(table, group + split + asked)
    if texts:
        rows.texts = read_texts(table, texts[0])
        rows.spans = None if table.spans is None else np.array(table.spans, np.int64)
        rows.notes.append(f"Rows with the same {table.header[texts[0]]!r} share a fold.")
        texts += columns.named_columns(table, range(len(table.header)), TEXT_NAMES)
    rows.split = read_split(table, split)
    for i in group:
        set_groups(rows, table.header[i], table.columns[i])
    taken = [i for i in group + split + texts if i not in asked]
    targets, chosen = find_targets(table, asked, taken, task, positive)
    rows.columns = columns.other_columns(table, chosen)
    saved.restore(table, options, rows)
    return targets, rows


def _named(table: Table, options: ColumnOptions) -> tuple[list[int], list[int], list[int]]:
    """The columns that the user has named for the groups, the split and the labels."""
    group = [table.find(options.group_column, "group_column")] if options.group_column not in (None, NO_GROUPS) else []
    split = [table.find(options.split_column, "split_column")] if options.split_column else []
    return group, split, [table.find(name, "label_columns") for name in options.label_columns]


def _row_for_each_example(table: Table, options: ColumnOptions, task: str | None, labelled: bool) -> Table:
    reshaping = [option for option in _RESHAPING if option in options.given]
    if table.spans is not None and reshaping:
        raise InputError(
            f"{table.name} is a CoNLL file, with an example for each word. Remove {reshaping[0]} (--{reshaping[0]})."
        )
    if labelled and not reshaping and not options.label_columns:
        choices.refuse_unasked(table)
    if options.pair_columns:
        return pairs.in_turn(table, options.pair_columns)
    if table.spans is None and not reshaping and not (task == "multilabel" and len(options.label_columns) < 2):
        return words.from_rows(words.from_lists(table, options, labelled), options)
    return table
