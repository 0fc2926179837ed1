"""CoNLL-U, the format of Universal Dependencies. The `conllu` package parses it, and we find each word in its text."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, TypeAlias

from probing_jax.data.readers.options import ColumnOptions
from probing_jax.data.readers.table import Span, Table, name_key
from probing_jax.data.readers.words import locate, word_table
from probing_jax.errors import InputError

if TYPE_CHECKING:
    from conllu import Token, TokenList

Block: TypeAlias = list[tuple[int, str]]  # The numbered lines between two empty ones.

_DECLARED = re.compile(r"# global\.columns = (.*)")
_NO_LABELS = ("id", "form", "deps", "misc", "sent_id", "doc_id")


def read_treebank(name: str, blocks: Sequence[Block], options: ColumnOptions) -> Table:
    """A column for each field and feature, and for the keys of MISC that are asked for."""
    if name_key(options.text_column or "form") not in ("form", "word", "text"):
        raise InputError(f"{name} is CoNLL-U, whose words are its forms. Remove text_column (--text_column).")
    declared = next((found for block in blocks[:1] for _, line in block if (found := _DECLARED.match(line))), None)
    fields, asked = declared[1].lower().split() if declared else None, set(map(name_key, options.names))
    records: list[dict[str, str | None]] = []
    spans: list[Span] = []
    lines, texts = [], []
    document = None
    for block in blocks:
        sentence = _parse(name, block, fields)
        document = sentence.metadata.get("newdoc id", document)
        ids = {"sent_id": sentence.metadata.get("sent_id"), "doc_id": document}
        numbers = [number for number, line in block if not line.lstrip().startswith("#")]
        for line, token in zip(numbers, sentence, strict=True):
            if isinstance(token["id"], int):
                records.append(_cells(token, asked) | {key: value for key, value in ids.items() if value})
                lines.append(line)
        text, own = _align(sentence)
        texts += [text] * len(own)
        spans += own
    header = list(dict.fromkeys(key for record in records for key in record))
    table = Table(name, header, [[record.get(key) for record in records] for key in header], lines)
    table.notes.append("Read as CoNLL-U.")
    table.tags = [key for key, cells in zip(header, table.columns, strict=True) if key not in _NO_LABELS and any(cells)]
    return word_table(table, [record["form"] or "_" for record in records], texts, spans)


def _parse(name: str, block: Block, fields: Sequence[str] | None) -> "TokenList":
    import conllu
    from conllu.exceptions import ParseException

    content = "\n".join(line for _, line in block)
    with suppress(ParseException):
        sentence = conllu.parse_token_and_metadata(content, fields, {"deps": lambda cells, i: cells[i]})
        ids = [token["id"] for token in sentence if not isinstance(token["id"], tuple)]
        whole = len(set(map(len, sentence))) <= 1 and all("form" in token for token in sentence)
        if whole and ids == list(range(1, len(ids) + 1)):
            return sentence
    raise InputError(
        f"{name}, the sentence from line {block[0][0]}: this is not CoNLL-U. Each line needs all its fields, "
        "with tabs between them. Words count from 1, and an empty line ends the sentence."
    )


def _cells(token: "Token", asked: Collection[str]) -> dict[str, str | None]:
    cells = {}
    for field, value in token.items():
        if isinstance(value, dict):
            value = "|".join(f"{key}={item}" if item else key for key, item in value.items())
        cells[field] = None if value in (None, "_") else str(value)
    misc = {key: value for key, value in (token.get("misc") or {}).items() if name_key(key) in asked}
    features = misc | (token.get("feats") or {})
    return cells | {key: value for key, value in features.items() if value and key not in cells}


def _align(sentence: "TokenList") -> tuple[str, list[Span]]:
    """The text, and each word's span. The words of a range get their own parts of it if they spell it, or else all."""
    written: list[tuple[Token, list[str]]] = []
    last = 0
    for token in sentence:
        if isinstance(token["id"], tuple):
            if token["id"][1] == "-":
                written.append((token, []))
                last = token["id"][2]
        elif token["id"] <= last:
            written[-1][1].append(token["form"])
        else:
            written.append((token, [token["form"]]))
    forms, text = [token["form"] for token, _ in written], sentence.metadata.get("text") or ""
    if (found := locate(forms, text)) is None:
        gaps = ["" if (token.get("misc") or {}).get("SpaceAfter") == "No" else " " for token, _ in written]
        text = "".join(form + gap for form, gap in zip(forms, gaps, strict=True)).strip()
        found = locate(forms, text)
    spans = []
    for (start, end), (_, words) in zip(found or [], written, strict=True):
        parts = locate(words, text[start:end])
        spelt = parts and parts[-1][1] == end - start
        spans += [(start + a, start + b) for a, b in parts] if parts and spelt else [(start, end)] * len(words)
    return text, spans
