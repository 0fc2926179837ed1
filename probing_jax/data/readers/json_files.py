"""JSON and JSON Lines, in the layouts that people and pandas write."""

import json
import re
from collections.abc import Sequence
from typing import Any

import pandas as pd

from probing_jax.data.limits import MAX_CELLS, MAX_LABELS, MAX_NESTING
from probing_jax.data.readers.table import Table, is_turn
from probing_jax.errors import InputError
from probing_jax.support.phrases import listed

_CONTENT = re.compile(r"[^\s\ufeff]")


def read_json(name: str, text: str, *, lines: bool) -> Table:
    """Reads one document, or several in a row. With `lines`, a single object is a record and not a whole table."""
    documents = parse_json(name, text)
    if len(documents) != 1 or (lines and isinstance(documents[0][1], dict)):
        return from_records(name, [record for _, record in documents], [line for line, _ in documents], "line")
    records = _find_records(name, documents[0][1])
    return from_records(name, records, range(1, len(records) + 1), "record")


def parse_json(name: str, text: str) -> list[tuple[int, Any]]:
    """Each top-level value with its line. Numbers stay as they were spelt, since one may be a text."""
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, object_pairs_hook=_without_repeats, strict=False)
    documents: list[tuple[int, Any]] = []
    position, counted, line = 0, 0, 1
    while start := _CONTENT.search(text, position):
        line += text.count("\n", counted, start.start())
        counted = start.start()
        try:
            value, position = decoder.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{name}, line {error.lineno}, column {error.colno}: this is not valid JSON ({error.msg}). "
                "Correct it, or check that the file is complete."
            ) from None
        except KeyError as error:
            raise InputError(f"{name}, from line {line}: an object has the key {error} twice. Remove one.") from None
        except RecursionError:
            raise _too_deep(name) from None
        documents.append((line, value))
    return documents


def from_records(name: str, records: Sequence[Any], lines: Sequence[int], unit: str) -> Table:
    """A column for each key. Nested keys are joined by dots, and bare values form the column "text"."""
    columns: dict[str, list[Any]] = {}
    for row, record in enumerate(records):
        if isinstance(record, list | tuple):
            numbered = {str(i + 1): cell for i, cell in enumerate(record)}
            record = {"text": record} if any(map(is_turn, record)) else numbered
        cells = _flatten(name, record if isinstance(record, dict) else {"text": record}, "", 1)
        for key, cell in cells.items():
            if key not in columns:
                mostly_empty = len(columns) > 100 * len(cells) and len(columns) * len(records) > MAX_CELLS
                if len(columns) > 2 * MAX_LABELS or mostly_empty:
                    raise InputError(
                        f"{name} has over {len(columns):,} distinct keys, too many for a table. Give each record the "
                        "same keys, and put its labels in a list."
                    )
                columns[key] = [None] * len(records)
            columns[key][row] = cell
    return Table(name, list(columns), list(columns.values()), lines, unit)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if values.setdefault(key, value) is not value and values[key] != value:
            raise KeyError(key)
    return values


def _too_deep(name: str) -> InputError:
    return InputError(f"{name} is nested deeper than the limit of {MAX_NESTING}. Save it as a list of flat records.")


def _flatten(name: str, record: dict[Any, Any], prefix: str, depth: int) -> dict[str, Any]:
    if depth > MAX_NESTING:
        raise _too_deep(name)
    cells = {}
    for key, value in record.items():
        if isinstance(value, dict):
            cells.update(_flatten(name, value, f"{prefix}{key}.", depth + 1))
        else:
            cells[f"{prefix}{key}"] = value
    return cells


def _find_records(name: str, document: Any) -> list[Any]:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        rows = [row if isinstance(row, list) else [row] for row in document["data"]]
        return [dict(zip(map(str, document["columns"]), row, strict=False)) for row in rows]
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    tables = [key for key, value in lists.items() if all(isinstance(item, dict) for item in value)]
    if len(tables) == 1:
        return lists[tables[0]]
    if tables:
        raise InputError(f"{name} holds several lists of records: {listed(tables)}. Save each in a file of its own.")
    if not document or not all(isinstance(value, list | dict) for value in document.values()):
        return [document]
    try:
        frame = pd.DataFrame(document, dtype=object)
    except ValueError as error:
        raise InputError(f"{name} is no table ({error}). Save it as a list of records.") from None
    # Either {column: {row: cell}} or {row: {column: cell}}. Rows are numbered, or else the more numerous.
    by_row = all(map(str.isdigit, document)) or (frame.shape[1] > len(frame) > 0 and not str(frame.index[0]).isdigit())
    return (frame.T if by_row and not lists else frame).to_dict("records")
