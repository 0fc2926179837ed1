"""CSV and TSV, whatever their separator."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from probing_jax.data.tables.grid import HEADER_ROWS, Table, from_grid, known_names
from probing_jax.errors import InputError

_SEPARATORS = "\t;|,"  # On a tie the earlier wins, since texts are full of commas.
_ONE_COLUMN = "\x1f"  # A separator that texts do not contain.
_SAMPLE_CHARS = 2**21
_SAMPLE_ROWS = 500


def read_delimited(name: str, text: str, wanted: Collection[str]) -> Table:
    text = text.rstrip("\x1a")  # The end-of-file mark of old Windows tools.
    # The csv module's limit on a cell is global, and lower than ours on a text.
    previous = csv.field_size_limit(2**31 - 1)
    try:
        if declared := re.match(r'"?sep=(.)"?[,;\t]*(?=[\r\n])', text, re.IGNORECASE):
            separator, text = declared[1], text[declared.end() :]
        else:
            separator = _find_separator(text[:_SAMPLE_CHARS], wanted)
        return from_grid(name, _parse(name, text, separator), wanted, "line")
    finally:
        csv.field_size_limit(previous)


def _rows(text: str, separator: str, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """Each row with the line on which it starts. A fault in the quotes raises csv.Error(line)."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, **dialect)
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        raise csv.Error(line) from None


def _sample(text: str, separator: str, **dialect: Any) -> list[list[str]]:
    rows = (cells for _, cells in _rows(text, separator, **dialect) if "".join(cells).strip())
    return list(itertools.islice(rows, _SAMPLE_ROWS))


def _find_separator(text: str, wanted: Collection[str]) -> str:
    """The separator that uncovers a header that we know, and otherwise the one that gives the most even rows."""
    scores = {}
    for separator in _SEPARATORS:
        rows = _sample(text, separator, skipinitialspace=True)
        widths = Counter(len(cells) for cells in rows if len(cells) > 1)
        if widths:
            header = next(cells for cells in rows if len(cells) > 1)
            titled = any(len(cells) > 1 and known_names(cells, wanted) > 1 for cells in rows[:HEADER_ROWS])
            even = max(widths.values()) / len(rows)
            known = titled or (known_names(header, wanted) > 0 and even > 0.5)
            scores[separator] = (known, even)
    best = max(scores, key=scores.__getitem__, default=_ONE_COLUMN)
    known, even = scores.get(best, (False, 0))
    lone_name = any(known_names(cells, wanted) for cells in _sample(text, _ONE_COLUMN)[:1])
    return best if known or (even > 0.5 and not lone_name) else _ONE_COLUMN


def _parse(name: str, text: str, separator: str) -> list[tuple[int, list[Any]]]:
    # A space after every separator, in the header too, belongs to the separator.
    sample = [cells for cells in _sample(text[:_SAMPLE_CHARS], separator) if len(cells) > 1]
    spaced = bool(sample) and all(cell.startswith(" ") for cell in sample[0][1:])
    spaced = spaced and all(cells[-1].startswith(" ") or not cells[-1] or '"' in cells[-1] for cells in sample)
    # Many programs write tab-separated texts without any quoting.
    plain = list(_rows(text, separator, quoting=csv.QUOTE_NONE)) if separator == "\t" and '"' in text else []
    is_plain = len({len(cells) for _, cells in plain if cells}) == 1
    try:
        rows = list(_rows(text, separator, strict=True, skipinitialspace=spaced))
    except csv.Error as error:
        if is_plain:
            return plain
        raise InputError(
            f"{name}, line {error}: a cell opens with a double quote that does not close at its end. Enclose the whole "
            'cell in quotes and double those inside it (""), or check that the file is complete.'
        ) from None
    return plain if is_plain and len(plain) != len(rows) else rows
