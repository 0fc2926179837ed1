"""What a model is given to read: texts or conversations, and perhaps a span of each."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from probing_jax.activations.extraction import PLACEHOLDER, Extraction, check_text, listed_texts
from probing_jax.errors import InputError
from probing_jax.support.phrases import listed, listing

TextLike = str | Sequence[Mapping[str, Any]]
"""A string, or the turns of a conversation."""
SpanLike = Sequence[int]
"""The start and end of a slice of a string."""


class Group(NamedTuple):
    """A distinct text with its distinct spans. `rows` has the examples of each span, or of the text if it has none."""

    text: TextLike
    spans: list[SpanLike] | None
    rows: list[list[int]]


@dataclass(frozen=True)
class Passages:
    """A text, and perhaps a span, for each example. All is plain JSON, so that it can cross processes."""

    texts: Sequence[TextLike]
    spans: Sequence[SpanLike] | None = None

    @property
    def are_conversations(self) -> bool:
        return not isinstance(self.texts[0], str)

    @cached_property
    def keys(self) -> list[str]:
        """A string for each text. Sorted, they put equal texts and texts that start alike together."""
        return [text if isinstance(text, str) else json.dumps(text) for text in self.texts]

    def fingerprint(self) -> str:
        content = hashlib.sha256(b"conversations" if self.are_conversations else b"")
        for key in self.keys:
            content.update(f"{len(key)}:{key}".encode())
        content.update(b"" if self.spans is None else json.dumps(self.spans).encode())
        return content.hexdigest()

    def grouped(self) -> list[Group]:
        """In sorted order. A text runs once, however many examples it makes."""
        found: dict[str, dict[SpanLike, list[int]]] = {}
        for row, key in enumerate(self.keys):
            found.setdefault(key, {}).setdefault(tuple(self.spans[row]) if self.spans else (), []).append(row)
        ordered = ((list(found[key]), list(found[key].values())) for key in sorted(found))
        return [Group(self.texts[rows[0][0]], spans if self.spans else None, rows) for spans, rows in ordered]

    def take(self, rows: Sequence[int]) -> "Passages":
        return Passages([self.texts[i] for i in rows], None if self.spans is None else [self.spans[i] for i in rows])

    def trimmed(self) -> "Passages":
        """Without white space around each text or turn. Spans keep their words."""
        texts: list[TextLike] = [
            text.strip() if isinstance(text, str) else [{**turn, "content": turn["content"].strip()} for turn in text]
            for text in self.texts
        ]
        if self.spans is None:
            return Passages(texts)
        return Passages(texts, [_stripped_span(text, span) for text, span in zip(self.keys, self.spans, strict=True)])


def _stripped_span(text: str, span: SpanLike) -> list[int]:
    """Where a span of `text` lies in `text.strip()`, without the white space at its end.

    Most tokenizers count a space to the next word, whose first token would then be read as the span's last.
    """
    start, end = span
    span = start, start + (len(text[start:end].rstrip()) or end - start)
    removed, length = len(text) - len(text.lstrip()), len(text.strip())
    return [min(max(end - removed, 0), length) for end in span]


def as_passages(source: Any, spans: ArrayLike | None = None) -> Passages:
    """Takes a list of texts or of conversations, or whatever has them as `texts` beside `spans`, like a Dataset."""
    if is_dataclass(source) and hasattr(source, "texts"):
        source, spans = source.texts, getattr(source, "spans", None) if spans is None else spans
    given = listed_texts(source)
    if isinstance(given[0], Mapping):
        raise InputError("texts must be a list of strings or of conversations. Put a single conversation in a list.")
    if not isinstance(given[0], list | tuple | np.ndarray):
        texts = [check_text(row, text) for row, text in enumerate(given)]
        return Passages(texts, None if spans is None else _spans(texts, spans))
    if spans is not None:
        raise InputError("spans are characters of plain texts. Pick a part of conversations with role (--role).")
    return Passages([_conversation(row, turns) for row, turns in enumerate(given)])


def check_readable(passages: Passages, settings: Extraction) -> None:
    """Refuses settings that these examples cannot be read with, as far as that needs no model."""
    role, chat = settings.role, settings.chat or passages.are_conversations
    if settings.chat_options and not chat:
        raise InputError("chat_options are given but chat is off. Turn chat on, or drop the options.")
    if passages.are_conversations and settings.template != PLACEHOLDER:
        raise InputError("Conversations are laid out by the model's chat template. Drop template (--template).")
    if role is None:
        return
    if passages.spans is not None:
        raise InputError("Spans and role (--role) each pick the tokens to read. Give one of them.")
    if not chat:
        raise InputError(
            "role (--role) picks turns of conversations, but these are plain texts. Give lists of "
            '{"role": ..., "content": ...}, or build them with turn_columns (--turn_columns).'
        )
    given = {"system"} & settings.chat_options.keys()
    roles = [given | ({"user"} if isinstance(t, str) else {turn["role"] for turn in t}) for t in passages.texts]
    if rows := [row for row, found in enumerate(roles) if role not in found]:
        raise InputError(
            f"{len(rows):,} of {len(roles):,} conversations have no turn of role {role!r} (rows {listing(rows)}). The "
            f"first of them has {listed(sorted(roles[rows[0]]))}. Remove them, or choose another role (--role)."
        )


def _conversation(row: int, turns: Any) -> list[dict[str, Any]]:
    """Further keys of a turn, such as its tool calls, go to the chat template as they are."""
    try:
        found = [{"role": None, **turn, "content": _content(turn)} for turn in turns]
        written = json.dumps(found, ensure_ascii=False)
        sound = found and all(isinstance(turn[key], str) for turn in found for key in ("role", "content"))
    except (TypeError, KeyError, IndexError):
        sound = False
    if not sound:
        raise InputError(
            f"Row {row} of the texts is {turns!r:.80}: not a string, nor like all others a conversation, which is a "
            'list of {"role": ..., "content": ...} with strings. probing_jax.load_dataset reads other layouts.'
        )
    check_text(row, written)
    return found


def _content(turn: Mapping[str, Any]) -> Any:
    """As OpenAI has it, content may be a list of parts, and a turn that calls a tool may have none."""
    content = turn.get("content") if "tool_calls" in turn else turn["content"]
    if isinstance(content, list | tuple | np.ndarray):
        return "".join(part["text"] for part in content)
    return "" if content is None else content


def _spans(texts: Sequence[str], given: ArrayLike) -> list[list[int]]:
    try:
        spans = np.asarray(given)
    except ValueError:  # rows of several lengths
        spans = np.empty(0)
    if spans.shape != (len(texts), 2) or spans.dtype.kind not in "iu":
        raise InputError(
            f"spans must be whole numbers (start, end), one pair for each of the {len(texts):,} texts, not "
            f"{given!r:.80}. Repeat a text that has several spans; it still runs once."
        )
    for row, (text, (start, end)) in enumerate(zip(texts, spans.tolist(), strict=True)):
        if not 0 <= start < end <= len(text):
            raise InputError(
                f"The span of row {row}, ({start}, {end}), is empty or lies outside its text of {len(text)} "
                "characters. Count characters from zero, as in text[start:end]."
            )
    return spans.tolist()
