"""Reading back what `Dataset.save` wrote, also after pandas or jq has added labels to it."""

from dataclasses import replace
from typing import Any

import numpy as np

from probing_jax.data.cleaning import RawData
from probing_jax.data.groups import link
from probing_jax.data.label_values import is_yes, label_value
from probing_jax.data.readers.cells import as_list
from probing_jax.data.readers.group_column import NO_GROUPS, group_keys
from probing_jax.data.readers.options import ColumnOptions
from probing_jax.data.readers.table import Table, is_blank
from probing_jax.data.token_ids import TokenIds
from probing_jax.errors import InputError

_SPAN = ("span_start", "span_end")
_SECOND = ("second_start", "second_end")
_FIELDS = ("same_fold", *_SPAN, *_SECOND, "token_ids", "reply_start", "reply_end", "tokenizer", "text_hash")
_CARRIED = "columns"


def opened(table: Table, options: ColumnOptions) -> tuple[Table, ColumnOptions]:
    """A saved table with its own fields marked, so that only what a user has added is guessed to be a label."""
    if not {"same_fold", "text_hash"} <= set(table.header):
        return table, options
    added = {name for name in table.header if not name.startswith(f"{_CARRIED}.")}
    carried = {name: own for name in table.header if (own := name.removeprefix(f"{_CARRIED}.")) not in added}
    header = [carried.get(name, name) for name in table.header]
    table = replace(table, header=header, saved={*_FIELDS, "cut", _CARRIED, *carried.values()})
    if not (options.text_column or options.text_format or options.turn_columns):
        options = replace(options, text_column=next((name for name in ("messages", "text") if name in added), None))
    if not options.span_column and set(_SPAN) <= added:
        options = replace(options, span_column=_SPAN)
    if not options.second_span_column and set(_SECOND) <= added:
        options = replace(options, second_span_column=_SECOND)
    return table, options


def restore(table: Table, options: ColumnOptions, rows: RawData) -> None:
    """Gives the rows of a saved table their groups, marks and token ids."""
    if not table.saved:
        return
    rows.columns = {name: cells for name, cells in rows.columns.items() if name not in _FIELDS}
    if "cut" in rows.columns:
        rows.columns["cut"] = np.array([is_yes(label_value(cell)) for cell in table["cut"]])
    keys = [group_keys(table["same_fold"])]
    if "token_ids" in table.header and rows.texts:
        rows.token_ids = _token_ids(table, rows)
        # Files that were joined number their prompts each in its own way.
        keys.append([None if isinstance(text, str) else str(text[:-1]) for text in rows.texts])
    if options.group_column != NO_GROUPS and any(map(any, keys)):
        rows.groups = link(*keys, *([] if rows.groups is None else [rows.groups]))


def _token_ids(table: Table, rows: RawData) -> list[TokenIds | None]:
    found = [_read_ids(table, row) for row in range(len(table))]
    stale = [row for row, ids in enumerate(found) if ids and not ids.fits(rows.texts[row])]
    for row in stale:
        found[row] = None
    if stale:
        rows.warnings.append(
            f"{len(stale):,} of {len(found):,} texts were changed after they were generated (the first is at "
            f"{table.place(stale[0])}). Their token ids are stale and not used: they are tokenised again."
        )
    return found


def _read_ids(table: Table, row: int) -> TokenIds | None:
    if is_blank(table["token_ids"][row]):
        return None
    cells: Any = as_list(table["token_ids"][row])
    try:
        ids = tuple(int(float(cell)) for cell in cells)
        start, end = (int(float(table[name][row])) for name in ("reply_start", "reply_end"))
        sound = min(ids) >= 0 and 0 <= start <= end <= len(ids)
    except (TypeError, ValueError, OverflowError):
        sound = False
    if not sound:
        raise InputError(
            f"{table.place(row)}: token_ids, reply_start and reply_end are damaged. Restore them, or remove token_ids "
            "to have the text tokenised again."
        )
    return TokenIds(ids, start, end, str(table["tokenizer"][row]), str(table["text_hash"][row]))
