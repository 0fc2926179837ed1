"""From a dataset to the distinct inputs that a model runs on."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from probing_jax.activations.extraction import PLACEHOLDER, Extraction, check_text, listed_texts
from probing_jax.data.texts import Text, trimmed
from probing_jax.data.token_ids import TokenIds
from probing_jax.errors import InputError
from probing_jax.support.phrases import listed, listing

if TYPE_CHECKING:
    from probing_jax.data.dataset import Dataset
    from probing_jax.data.media.examples import Media

Span = Sequence[int]
"""The start and end of a slice of a string."""


class Input(NamedTuple):
    """What the model runs on once. `rows` has the examples of each distinct span, or of the text if it has none."""

    text: Text
    spans: list[Span] | None
    rows: list[list[int]]
    tokens: TokenIds | None = None  # of a generated reply, which are read in place of the text
    media: "Media | None" = None  # an image or a clip, for whose content the text then stands


def distinct_inputs(data: "Dataset", trim: bool) -> list[Input]:
    """Sorted, so that texts which start alike share a shard. `trim` removes the white space around a text or turn."""
    if data.media is not None:
        return _distinct_media(data)
    found: dict[tuple[str, str], tuple[Text, TokenIds | None, dict[Span, list[int]]]] = {}
    kept = data.exact_ids() or [None] * len(data)
    for row, (given, tokens) in enumerate(zip(data.texts, kept, strict=True)):
        text = trimmed(given) if trim else given
        span = () if data.spans is None else data.spans[row].tolist()
        span = _stripped_span(str(given), span) if span and trim else span
        *_, rows_by_span = found.setdefault((spelt(text), _spelt_ids(tokens)), (text, tokens, {}))
        rows_by_span.setdefault(tuple(span), []).append(row)
    ordered = (found[key] for key in sorted(found))
    return [Input(text, None if () in rows else list(rows), list(rows.values()), ids) for text, ids, rows in ordered]


def _distinct_media(data: "Dataset") -> list[Input]:
    found: dict[str, Input] = {}
    for row, media in enumerate(() if data.media is None else data.media):
        found.setdefault(media.digest, Input(f"{media.kind} {media.digest}", None, [[]], media=media)).rows[0].append(
            row
        )
    return list(found.values())


def spelt(text: Text) -> str:
    return text if isinstance(text, str) else json.dumps(text)


def content_hash(inputs: Sequence[Input]) -> str:
    """Of every example, in the dataset's order."""
    examples = {}
    for each in inputs:
        for span, rows in zip(each.spans or [()], each.rows, strict=True):
            examples.update(dict.fromkeys(rows, (spelt(each.text) + _spelt_ids(each.tokens), span)))
    texts, spans = zip(*(examples[row] for row in sorted(examples)), strict=True)
    content = hashlib.sha256(b"" if isinstance(inputs[0].text, str) else b"conversations")
    for text in texts:
        content.update(f"{len(text)}:{text}".encode())
    content.update(json.dumps(spans).encode() if inputs[0].spans else b"")
    return content.hexdigest()


def _spelt_ids(tokens: TokenIds | None) -> str:
    return json.dumps([tokens.ids, tokens.start, tokens.end, tokens.tokenizer]) if tokens else ""


def _stripped_span(text: str, span: Span) -> list[int]:
    """Where a span of `text` lies in `text.strip()`, without the white space at its end.

    Most tokenizers count a space to the next word, whose first token would then be read as the span's last.
    """
    start, end = span
    span = start, start + (len(text[start:end].rstrip()) or end - start)
    removed, length = len(text) - len(text.lstrip()), len(text.strip())
    return [min(max(end - removed, 0), length) for end in span]


def as_dataset(source: Any, spans: ArrayLike | None = None) -> "Dataset":
    """Takes a Dataset, or a list of texts, conversations, images or clips. Refuses what no model could read."""
    from probing_jax.data.dataset import Dataset, make_dataset  # Imports pandas, which a model's process does without.
    from probing_jax.data.loading import load_texts
    from probing_jax.data.media.in_memory import is_media

    is_dataset = isinstance(source, Dataset)
    if is_dataset and source.media is not None and len(source):
        if spans is not None:
            raise InputError(f"spans are characters of texts, but these are {source.unit}s. Remove them.")
        return source
    given = listed_texts(source.texts if is_dataset else source)
    if odd := [row for row, each in enumerate(given) if is_media(each) or isinstance(each, os.PathLike)]:
        if len(odd) < len(given):
            raise InputError(f"Row {odd[0]} is an image, a clip or a path, but not all rows are. Give one kind.")
        return as_dataset(load_texts(given), spans)
    spans = source.spans if is_dataset and spans is None else spans
    if isinstance(given[0], Mapping):
        raise InputError("texts must be a list of strings or of conversations. Put a single conversation in a list.")
    are_conversations = isinstance(given[0], list | tuple | np.ndarray)
    if are_conversations and spans is not None:
        raise InputError("spans are characters of plain texts. Pick a part of conversations with role (--role).")
    texts: list[Any] = [(_conversation if are_conversations else check_text)(*each) for each in enumerate(given)]
    spans = None if spans is None else _spans(texts, spans)
    return replace(source, texts=texts, spans=spans) if is_dataset else make_dataset("texts", texts, None, spans=spans)


def check_readable(data: "Dataset", settings: Extraction) -> None:
    """Refuses settings that these examples cannot be read with, as far as that needs no model."""
    are_conversations = data.unit == "conversation"
    role, chat = settings.role, settings.chat or are_conversations
    if settings.chat_options and not chat:
        raise InputError("chat_options are given but chat is off. Turn chat on, or drop the options.")
    if are_conversations and settings.template != PLACEHOLDER:
        raise InputError("Conversations are laid out by the model's chat template. Drop template (--template).")
    if data.second_spans is not None and "none" in settings.poolings:
        raise InputError("Each of two spans gives one vector. Set pooling (--pooling) to mean, first, last or max.")
    if data.second_spans is not None and settings.sae:
        raise InputError("An autoencoder's latents (--sae) are probed for one span. Remove second_span_column.")
    if role is None:
        return
    if data.spans is not None:
        raise InputError("Spans and role (--role) each pick the tokens to read. Give one of them.")
    if not chat:
        raise InputError(
            "role (--role) picks turns of conversations, but these are plain texts. Give lists of "
            '{"role": ..., "content": ...}, or build them with turn_columns (--turn_columns).'
        )
    given = {"system"} & settings.chat_options.keys()
    roles = [given | ({"user"} if isinstance(t, str) else {turn["role"] for turn in t}) for t in data.texts]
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


def _spans(texts: Sequence[str], given: ArrayLike) -> np.ndarray:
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
    return spans
