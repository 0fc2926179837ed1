"""From a user's table to its examples, labels, groups and split."""

import os

import numpy as np

from probing_jax.data.cleaning import RawData, filled_texts, left_out
from probing_jax.data.label_values import Label
from probing_jax.data.media import tables as media
from probing_jax.data.readers import choices, columns, labels, pairs, relations, saved, words
from probing_jax.data.readers.group_column import NO_GROUPS, set_groups
from probing_jax.data.readers.inputs import read_inputs, read_texts
from probing_jax.data.readers.options import RESHAPING, ColumnOptions
from probing_jax.data.readers.split_column import read_split
from probing_jax.data.readers.table import GROUP_NAMES, TEXT_NAMES, Table, name_key
from probing_jax.data.readers.totals import summary_rows
from probing_jax.errors import InputError
from probing_jax.support.phrases import listed


def read_rows(
    table: Table, options: ColumnOptions, task: str | None, positive: Label | None, labelled: bool
) -> RawData:
    """The examples in a table, with their targets if `labelled`."""
    options = media.with_file_column(table, options)
    if options.file_column and media.holds_media(table, options):
        return _read_media(table, options, task, positive, labelled)
    if options.file_column:
        return read_label_table(table, options, task, positive, labelled)
    table, options = _row_for_each_example(*saved.opened(table, options), task, labelled)
    group, split, asked = _named(table, options)
    second = table.find_all(options.second_span_column, "second_span_column")
    inputs = read_inputs(table, options, group + split + asked + second)
    taken = [*inputs.sources, *group, *split, *(i for i in (*inputs.marks, *second) if i not in asked)]
    candidates = asked or columns.free_columns(table, taken)
    labelled = labelled and not options.pair_columns and bool(candidates or not table.saved)
    labels_rows = labelled and table.spans is None and not options.choice_column

    # Rows that are no examples go first, so that nothing in them becomes a class.
    filled = filled_texts(table.name, inputs.texts)
    table.notes += left_out(table.place, ~filled, "a blank text")
    totals = summary_rows(table, inputs.sources[0], filled, candidates if labels_rows else [])
    kept = np.flatnonzero(filled & ~totals)
    table = table.take(kept)
    rows = _with_groups(table, group, split)
    rows.texts = [inputs.texts[i] for i in kept.tolist()]
    rows.spans = None if inputs.spans is None else np.array(inputs.spans, np.int64)[kept]
    if second:
        rows.second_spans = relations.second_spans(table, options, [*group, *split, *asked, *inputs.marks])

    chosen: list[int] = []
    if options.pair_columns:
        pairs.label_pairs(table, options.pair_columns, rows, kept)
    elif labelled and task == "tree":
        chosen = relations.read_trees(table, asked, rows)
    elif labelled:
        rows.targets, chosen = labels.find_targets(table, asked, taken, task, positive)
    elif table.spans is not None and not second:  # A saved probe may parse them.
        relations.number_words(table, rows)
    if options.choice_column:
        choices.group_questions(table, inputs.sources, rows)
    whole = inputs.sources if len(inputs.sources) == 1 and not options.text_format else []
    rows.columns = columns.other_columns(table, whole + chosen)
    saved.restore(table, options, rows)

    unused = [table.header[i] for i in np.setdiff1d(range(len(table.header)), taken + chosen)]
    unused = [name for name in unused if name_key(name) not in ("", "split", *GROUP_NAMES, *table.saved)]
    if labels_rows and unused:
        rows.notes.append(f"Not used: {listed(unused)}.")
        if not {"text_column", *RESHAPING} & set(options.given):
            rows.warnings += columns.unread_texts(table, inputs.sources, taken + chosen)
    return rows


def read_label_table(
    table: Table, options: ColumnOptions, task: str | None, positive: Label | None, labelled: bool = True
) -> RawData:
    """The labels of stored activations or of files. Every row is kept, and there need be no texts."""
    table, options = saved.opened(table, options)
    if table.spans is None and not options.group_column:
        words.refuse_rows_of_words(table, options, "name the column of sentences with group_column (--group_column)")
    group, split, asked = _named(table, options)
    rows = _with_groups(table, group, split)
    files = [table.find(options.file_column, "file_column")] if options.file_column else []
    rows.files = _paths(table, files[0]) if files else None
    named = options.text_column if table.spans is None else "text"
    texts = [table.find(named, "text_column")] if named else columns.named_texts(table, group + split + asked + files)
    if texts:
        rows.texts = read_texts(table, texts[0])
        rows.spans = None if table.spans is None else np.array(table.spans, np.int64)
        rows.notes.append(f"Rows with the same {table.header[texts[0]]!r} share a fold.")
    taken = [i for i in group + split + texts + files + table.named(TEXT_NAMES) if i not in asked]
    if labelled and task == "tree":
        chosen = relations.read_trees(table, asked, rows)
    else:
        rows.targets, chosen = labels.find_targets(table, asked, taken, task, positive) if labelled else (None, [])
    rows.columns = columns.other_columns(table, chosen)
    saved.restore(table, options, rows)
    return rows


def _read_media(
    table: Table, options: ColumnOptions, task: str | None, positive: Label | None, labelled: bool
) -> RawData:
    """A column of texts ties no rows together here: all the clips of one word have one transcript."""
    group, split, asked = _named(table, options)
    column = table.find(options.file_column or "", "file_column")
    rows = _with_groups(table, group, split)
    taken = [column, *group, *split]
    chosen: list[int] = []
    if labelled and (asked or columns.free_columns(table, taken)):
        rows.targets, chosen = labels.find_targets(table, asked, taken, task, positive)
    rows.columns = columns.other_columns(table, chosen)
    rows.files = _paths(table, column)
    media.add_media(table, rows)
    return rows


def _paths(table: Table, column: int) -> list[str]:
    """Absolute paths. The table's count from its own folder, and may have been written on Windows."""
    given = zip(table.columns[column], columns.read_text_column(table, column), strict=True)
    cells = [text if isinstance(cell, media.MediaFile) else text.strip().replace("\\", "/") for cell, text in given]
    if "" in cells:
        raise InputError(
            f"{table.place(cells.index(''))}: {table.header[column]!r} names no file. Fill or remove the row."
        )
    return [os.path.abspath(os.path.join(table.folder, os.path.expanduser(cell))) for cell in cells]


def _named(table: Table, options: ColumnOptions) -> tuple[list[int], list[int], list[int]]:
    """The columns that the user has named for the groups, the split and the labels."""
    group = [table.find(options.group_column, "group_column")] if options.group_column not in (None, NO_GROUPS) else []
    split = [table.find(options.split_column, "split_column")] if options.split_column else []
    return group, split, [table.find(name, "label_columns") for name in options.label_columns]


def _with_groups(table: Table, group: list[int], split: list[int]) -> RawData:
    """The table's rows with their groups and split, and as yet without texts."""
    rows = RawData([], positions=table.positions, notes=table.notes, warnings=table.doubts, place=table.place)
    rows.split = read_split(table, split)
    for i in group:
        set_groups(rows, table.header[i], table.columns[i])
    return rows


def _row_for_each_example(
    table: Table, options: ColumnOptions, task: str | None, labelled: bool
) -> tuple[Table, ColumnOptions]:
    reshaping = [option for option in RESHAPING if option in options.given]
    if table.spans is not None and reshaping:
        raise InputError(
            f"{table.name} is a CoNLL file, with an example for each word. Remove {reshaping[0]} (--{reshaping[0]})."
        )
    if not reshaping and relations.has_edges(table):
        return relations.row_for_each_edge(table, options)
    if options.choice_column:
        return choices.row_for_each_choice(table, options, labelled)
    if options.pair_columns:
        return pairs.in_turn(table, options.pair_columns), options
    if table.spans is not None or reshaping:
        return table, options
    if labelled and not options.label_columns:
        choices.refuse_unasked(table)
    words.refuse_rows_of_words(table, options, "read each word alone with text_format (--text_format)")
    whole_texts = task == "multilabel" and len(options.label_columns) < 2
    return table if whole_texts else words.from_lists(table, options, labelled), options
