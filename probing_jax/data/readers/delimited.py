"""CSV and TSV, whatever their separator."""

import csv
import io
import itertools
import re
import statistics
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from probing_jax.data.readers.header import HEADER_ROWS, from_grid, known_names
from probing_jax.data.readers.table import Table
from probing_jax.errors import InputError

_SEPARATORS = "\t;|,"  # On a tie the earlier wins, since texts are full of commas.
_ONE_COLUMN = "\x1f"  # A separator that texts do not contain.
_DECIMAL = re.compile(r"^-?\d+\.\d+$")  # Measurements seldom recur, so all count as one value.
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
    plain = list(_rows(text, separator, quoting=csv.QUOTE_NONE)) if '"' in text else []
    # Many programs write tab-separated texts without any quoting.
    may_be_plain = separator == "\t" and _is_even([cells for _, cells in plain if "".join(cells).strip()])
    try:
        rows = list(_rows(text, separator, strict=True, skipinitialspace=spaced))
    except csv.Error as error:
        line = error.args[0]
    else:
        if may_be_plain and [len(cells) for _, cells in plain] != [len(cells) for _, cells in rows]:
            return plain
        if not (line := _swallowing_line(rows, plain)):
            return rows
    if may_be_plain:
        return plain
    raise InputError(
        f"{name}, line {line}: a cell opens with a double quote that does not close at its end. Enclose the whole "
        'cell in quotes and double those inside it (""), or check that the file is complete.'
    )


def _is_even(rows: list[list[str]]) -> bool:
    """Whether all rows have one width, apart from a title and a footer without quotes."""
    if not rows:
        return False
    width = statistics.mode(map(len, rows))
    full = [i for i, cells in enumerate(rows) if len(cells) == width]
    margins = rows[: full[0]] + rows[full[-1] + 1 :]
    return len(full) + len(margins) == len(rows) and not any(len(row) > width or '"' in "".join(row) for row in margins)


def _swallowing_line(rows: list[tuple[int, list[str]]], plain: list[tuple[int, list[str]]]) -> int | None:
    """The line of a stray quote that pairs up with a later one, and so joins cells or rows that stand apart in `plain`.

    Joined rows show by a column in which each of their lines has a value that other rows have there too.
    """
    if not plain:
        return None
    width = statistics.mode([len(cells) for _, cells in rows if cells] or [0])
    whole = [cells for _, cells in rows if len(cells) == width][:_SAMPLE_ROWS]
    seen = [{_DECIMAL.sub("0.0", cells[i]) for cells in whole} - {""} for i in range(width)]
    ends = [line for line, _ in rows[1:]] + [len(plain) + 1]
    for (start, cells), end in zip(rows, ends, strict=True):
        if end == start + 1 and len(cells) >= width:
            continue
        lines = [line for _, line in plain[start - 1 : end - 1] if line]
        if len(lines) == 1 and len(lines[0]) == width and '"' in lines[0]:
            return start
        if len(lines) > 1 and {len(line) for line in lines} == {width} != {1}:
            for values, column in zip(seen, zip(*lines, strict=True), strict=True):
                if all(_DECIMAL.sub("0.0", cell) in values for cell in column):
                    return start
    return None
