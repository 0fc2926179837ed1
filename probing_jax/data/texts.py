"""What a model reads: a text or a conversation, and perhaps a span of it."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
from jaxtyping import Int, Shaped

Conversation: TypeAlias = list[dict[str, str]]  # Turns, each with a "role" and a "content".
Text: TypeAlias = str | Conversation
Spans: TypeAlias = Int[np.ndarray, "examples 2"]  # Characters, so that text[start:end] is the span.
Columns: TypeAlias = Mapping[str, Shaped[np.ndarray, " examples"]]


def flatten(text: Text) -> str:
    """A conversation as a line for each turn. It is for people and for comparing; a model gets its chat template."""
    return text if isinstance(text, str) else "\n".join(f"{turn['role']}: {turn['content']}" for turn in text)


def contents(text: Text) -> list[str]:
    return [text] if isinstance(text, str) else [turn["content"] for turn in text]


def trimmed(text: Text) -> Text:
    return text.strip() if isinstance(text, str) else [turn | {"content": turn["content"].strip()} for turn in text]


def show(texts: Sequence[Text], spans: Spans | None = None, second_spans: Spans | None = None) -> list[str]:
    """One plain string for each example, with its span marked as ⟦word⟧, and its second span as ⟪word⟫."""
    plain = list(map(flatten, texts))
    if spans is None:
        return plain
    bounds = spans if second_spans is None else np.hstack([spans, second_spans])
    return list(map(_marked, plain, bounds.tolist()))


def _marked(text: str, bounds: Sequence[int]) -> str:
    # From the end, so that no mark moves another. Where two spans touch, the earlier one closes first.
    for at, _, mark in sorted(zip(bounds, (1, 0, 2, -1), "⟦⟧⟪⟫", strict=False), reverse=True):
        text = text[:at] + mark + text[at:]
    return text
