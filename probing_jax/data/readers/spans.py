"""Where in its text each example lies, by a column that holds that part or by two of offsets."""

import re
from collections.abc import Sequence

from probing_jax.data.label_values import label_value
from probing_jax.data.readers.columns import read_text_column
from probing_jax.data.readers.table import Span, Table
from probing_jax.errors import InputError
from probing_jax.support.phrases import listed

_OFFSETS = 'give offsets in two columns, as span_column="start,end" (--span_column=start,end)'
_UNITS = {"UTF-16 units, as JavaScript does": ("utf-16-le", 2), "UTF-8 bytes": ("utf-8", 1)}
_EMPTY = (0, 0)
_INVALID = (-1, -1)


def read_spans(table: Table, columns: Sequence[int], texts: Sequence[str]) -> list[Span]:
    """The span in each text. Empty cells give an empty span."""
    if len(columns) > 2:
        raise InputError(f"span_column (--span_column) names {len(columns)} columns. Name one, or {_OFFSETS}.")
    table.notes.append(f"Spans come from {listed(table.header[i] for i in columns)}.")
    return _find_parts(table, columns[0], texts) if len(columns) == 1 else _read_offsets(table, columns, texts)


def _find_parts(table: Table, column: int, texts: Sequence[str]) -> list[Span]:
    """Each cell's only place in its text, or its only place as a whole word."""
    spans = []
    for row, (text, cell) in enumerate(zip(texts, read_text_column(table, column), strict=True)):
        part = cell.strip() if text.strip() else ""
        starts = [found.start() for found in re.finditer(f"(?={re.escape(part)})", text)] if part else [0]
        starts = [at for at in starts if not _cuts(text, at) and not _cuts(text, at + len(part))] or starts
        if len(starts) != 1:
            raise InputError(
                f"{table.place(row)}: {part[:60]!r} occurs {len(starts)} times in {text[:80]!r}, with this spelling "
                f"and letter case. Correct it, or {_OFFSETS}."
            )
        spans.append((starts[0], starts[0] + len(part)))
    return spans


def _read_offsets(table: Table, columns: Sequence[int], texts: Sequence[str]) -> list[Span]:
    spans = []
    for text, *cells in zip(texts, *(table.columns[i] for i in columns), strict=True):
        values = list(map(label_value, cells))
        bounds = [int(value) for value in values if isinstance(value, float) and value.is_integer()]
        if values == [None, None] or not text.strip():
            spans.append(_EMPTY)
        else:
            spans.append((bounds[0], bounds[1]) if len(bounds) == 2 and bounds[0] < bounds[1] else _INVALID)
    spans = _in_characters(table, texts, spans)
    advice = "Count characters from 0, and end after the last one, as text[start:end] does."
    for row, (text, (start, end)) in enumerate(zip(texts, spans, strict=True)):
        if start < 0 or end > len(text):
            raise InputError(f"{table.place(row)}: this is no span of a text of {len(text):,} characters. {advice}")
    cut = [row for row, (text, span) in enumerate(zip(texts, spans, strict=True)) if any(_cuts(text, i) for i in span)]
    if len(cut) > len(spans) / 10:
        table.doubts.append(
            f"{len(cut):,} of {len(spans):,} spans start or end inside a word (the first is "
            f"{texts[cut[0]][slice(*spans[cut[0]])][:40]!r}, at {table.place(cut[0])}). {advice}"
        )
    return spans


def _in_characters(table: Table, texts: Sequence[str], spans: list[Span]) -> list[Span]:
    """The spans, converted from another unit if a column that holds their text shows that they count in it."""

    def matches(reading: list[Span]) -> int:
        parts = [text[start:end].strip() for text, (start, end) in zip(texts, reading, strict=True)]
        return max(sum(str(a).strip() == b != "" for a, b in zip(cells, parts, strict=True)) for cells in table.columns)

    readings = {"characters": spans}
    for unit, (encoding, size) in _UNITS.items():
        readings[unit] = [_converted(text, span, encoding, size) for text, span in zip(texts, spans, strict=True)]
    best = max(readings, key=lambda unit: matches(readings[unit]))
    if matches(readings[best]) > (len(spans) - spans.count(_EMPTY)) / 2:
        table.notes.append(f"The offsets count {best}, as the column with the spans' text shows.")
        return readings[best]
    for unit, reading in readings.items():
        moved = [row for row, span in enumerate(spans) if reading[row] != span]
        broken = [row for row in moved if _is_broken(texts[row], spans[row])]
        if 2 * sum(_is_broken(texts[row], reading[row]) for row in moved) < len(broken):
            raise InputError(
                f"{table.place(broken[0])}: the offsets cut words after an emoji or another wide character, and seem "
                f"to count {unit}. Convert them to characters, or add a column with each span's text."
            )
    return spans


def _converted(text: str, span: Span, encoding: str, size: int) -> Span:
    """A span that counts units of `size` bytes, in characters."""
    data = text.encode(encoding, "replace")
    if span[0] < 0 or span[1] * size > len(data):
        return span
    start, end = (len(data[: at * size].decode(encoding, "ignore")) for at in span)
    return start, end


def _is_broken(text: str, span: Span) -> bool:
    part = text[slice(*span)]
    return span[1] > len(text) or part != part.strip() or any(_cuts(text, at) for at in span)


def _cuts(text: str, at: int) -> bool:
    """Whether a position lies inside a word. Scripts without letter case often have no spaces to tell by."""
    return 0 < at < len(text) and all(c.isdigit() or c.lower() != c.upper() for c in text[at - 1 : at + 1])
