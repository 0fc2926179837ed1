"""Where in its text each example lies, by a column that holds that part or by two of offsets."""

import re
from collections.abc import Sequence

from probing_jax.data.label_values import label_value
from probing_jax.data.readers.columns import read_text_column
from probing_jax.data.readers.table import Span, Table
from probing_jax.errors import InputError
from probing_jax.support.phrases import listed

_OFFSETS = 'give offsets in two columns, as span_column="start,end" (--span_column=start,end)'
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
    """The spans, converted from UTF-16 units if a column that holds their text shows that they count in those."""
    for reading in (spans, list(map(_from_utf16, texts, spans))):
        parts = [text[start:end].strip() for text, (start, end) in zip(texts, reading, strict=True)]
        wide = [row for row, text in enumerate(texts) if not text[: spans[row][1]].isascii()]
        if any(all(str(cells[row]).strip() == parts[row] for row in wide) for cells in table.columns):
            return reading
    broken = [row for row, span in enumerate(spans) if _is_broken(texts[row], span)]
    if len(shifted := sorted(set(broken) & set(wide))) > 0.9 * len(broken):
        raise InputError(
            f"{table.place(shifted[0])}: the offsets cut words after an emoji or another wide character. They may "
            "count UTF-8 bytes, or UTF-16 units as JavaScript does. Convert them to characters; for UTF-16, a column "
            "with each span's text is enough."
        )
    return spans


def _from_utf16(text: str, span: Span) -> Span:
    units = text.encode("utf-16-le", "replace")
    start, end = (len(units[: 2 * at].decode("utf-16-le", "ignore")) for at in span)
    return span if span[0] < 0 or 2 * span[1] > len(units) else (start, end)


def _is_broken(text: str, span: Span) -> bool:
    part = text[slice(*span)]
    return span[1] > len(text) or part != part.strip() or any(_cuts(text, at) for at in span)


def _cuts(text: str, at: int) -> bool:
    """Whether a position lies inside a word. Scripts without letter case often have no spaces to tell by."""
    return 0 < at < len(text) and all(c.isdigit() or c.lower() != c.upper() for c in text[at - 1 : at + 1])
