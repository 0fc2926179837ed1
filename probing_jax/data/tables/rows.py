"""From a user's table to its texts, labels, groups and split."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from probing_jax.data.cleaning import Rows, conflicts, filled_texts, left_out
from probing_jax.data.label_values import Label
from probing_jax.data.tables import columns, misfits
from probing_jax.data.tables.formats import Source, read_table
from probing_jax.data.tables.labels import read_targets
from probing_jax.support.phrases import listed


def read_rows(
    source: Source,
    sheet: str | None,
    text_column: str | None,
    label_columns: Sequence[str] = (),
    group_column: str | None = None,
    task: str | None = None,
    positive: Label | None = None,
    labelled: bool = False,
) -> Rows:
    """Rows that are no examples go first, so that nothing in them becomes a class."""
    table = read_table(source, [name for name in (text_column, group_column, *label_columns) if name], sheet)
    group = [table.find(group_column, "group_column")] if group_column else []
    asked = [table.find(name, "label_columns") for name in label_columns]
    text = columns.find_text_column(table, text_column, group + asked)
    texts, taken = columns.read_text_column(table, text), [text, *group]
    filled = filled_texts(table.name, texts)
    numbered = (asked or columns.free_columns(table, taken)) if labelled else []
    totals = misfits.summary_rows(table, texts, filled, numbered)
    notes = [*table.notes, *left_out(table.place, ~filled, "a blank text")]
    notes += [*left_out(table.place, totals, "being a total or the like"), f"Texts come from {table.header[text]!r}."]
    doubts = []
    if titles := listed(compress(texts, totals)):
        doubts.append(f"Left out, as they seem to sum up the other rows: {titles}. If one is an example, reword it.")
    kept = np.flatnonzero(filled & ~totals)
    table = table.take(kept)
    rows = Rows([texts[i] for i in kept.tolist()], positions=kept, notes=notes, warnings=doubts, place=table.place)

    if None in (split := columns.read_split(table)):
        place = table.place(split.index(None))
        doubts.append(f"The column 'split' is not used, since it holds no train, dev or test at {place}.")
    elif split:
        rows.split = split
        notes.append(
            "The column 'split' gives the train and test parts under --experiment=transfer. A sweep ignores it, and "
            "makes folds of all rows."
        )
    if group_column:
        rows.groups = keys = columns.read_groups(table, group_column)
        described = columns.describe_groups(table, group_column, keys)
        notes += described
        doubts += described[1:]
    if labelled:
        chosen = columns.find_label_columns(table, asked, taken, task)
        rows.targets, used = read_targets(table, chosen, task, positive), taken + chosen
        notes.append(f"Labels come from {listed([table.header[i] for i in chosen])}.")
        doubts += misfits.not_whole(table, text, rows.texts)
        if unused := [name for i, name in enumerate(table.header) if i not in used and name not in ("", "split")]:
            notes.append(f"Not used: {listed(unused)}.")
            conflicting = conflicts(rows.texts, rows.targets.values)
            doubts += misfits.unused_texts(table, text, used, conflicting, guessed=text_column is None)
    return rows
