"""From a user's table to its texts, labels, groups and split."""

from collections.abc import Sequence

import numpy as np

from probing_jax.data.cleaning import Rows, conflicts, filled_texts, left_out
from probing_jax.data.label_values import Label
from probing_jax.data.tables import columns, examples
from probing_jax.data.tables.formats import Source, read_table
from probing_jax.data.tables.labels import read_targets
from probing_jax.errors import InputError
from probing_jax.support.phrases import listed


class TableReader:
    """Fills `rows` from a table. Rows that are no examples go first, so that nothing in them becomes a class."""

    def __init__(
        self,
        source: Source,
        sheet: str | None,
        text_column: str | None,
        label_columns: Sequence[str] = (),
        group_column: str | None = None,
    ):
        self.table = table = read_table(source, [n for n in (text_column, group_column, *label_columns) if n], sheet)
        self.group = [table.find(group_column, "group_column")] if group_column else []
        self.labels = [table.find(name, "label_columns") for name in label_columns]
        self.text = columns.find_text_column(table, text_column, self.group + self.labels)
        self.guessed = text_column is None
        notes = [*table.notes, f"Texts come from {table.header[self.text]!r}."]
        texts = columns.read_text_column(table, self.text)
        self.rows = Rows(texts, positions=np.arange(len(table)), notes=notes, place=table.place)
        self._leave_out(~filled_texts(table.name, texts), "a blank text")

    def read_labels(self, task: str | None, positive: Label | None) -> None:
        rows, taken = self.rows, [self.text, *self.group]
        if misfit := examples.misfit(self.table, self.text, rows.texts):
            if self.guessed:
                raise InputError(f"{self.table.name}: {misfit} To read it as it is, set text_column (--text_column).")
            rows.warnings.append(misfit)
        totals = examples.summary_rows(self.table, rows.texts, self.labels or columns.free_columns(self.table, taken))
        if titles := listed(rows.texts[i] for i in np.flatnonzero(totals).tolist()):
            rows.warnings.append(
                f"Left out, as they seem to sum up the other rows: {titles}. If one is an example, move or reword it."
            )
        self._leave_out(totals, "being a total or the like")

        table = self.table
        chosen = columns.find_label_columns(table, self.labels, taken, task)
        rows.targets, rows.task = read_targets(table, chosen, task, positive), task
        rows.notes.append(f"Labels come from {listed([table.header[i] for i in chosen])}.")
        used = taken + chosen
        if unused := [name for i, name in enumerate(table.header) if i not in used and name not in ("", "split")]:
            rows.notes.append(f"Not used: {listed(unused)}.")
            conflicting = conflicts(rows.texts, rows.targets.values)
            rows.warnings += examples.unused_texts(table, self.text, used, conflicting, self.guessed)

    def read_groups_and_split(self) -> None:
        table, rows = self.table, self.rows
        for name in (table.header[i] for i in self.group):
            rows.groups = keys = columns.read_groups(table, name)
            rows.notes.append(columns.describe_groups(name, keys))
            rows.warnings += columns.group_doubts(table, name, keys)
        if None in (split := columns.read_split(table)):
            place = table.place(split.index(None))
            rows.warnings.append(f"The column 'split' is not used, since it holds no train, dev or test at {place}.")
        elif split:
            rows.split = split
            rows.notes.append(
                "The column 'split' gives the train and test parts under --experiment=transfer. A sweep ignores it, "
                "and makes folds of all rows."
            )

    def _leave_out(self, mask: np.ndarray, cause: str) -> None:
        if mask.any():
            rows, kept = self.rows, np.flatnonzero(~mask)
            rows.notes[:0] = left_out(self.table.place, mask, cause)
            self.table = self.table.take(kept)
            rows.texts, rows.positions = [rows.texts[i] for i in kept.tolist()], np.asarray(rows.positions)[kept]
            rows.place = self.table.place
