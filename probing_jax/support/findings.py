"""Something that a run noticed, as a value. The report words it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Finding:
    """Such as `Finding("few_examples", {"count": 120})`.

    Attributes:
        kind: what was found. A "note" is a sentence from reading the data or the model, whose one fact is its `text`.
        facts: numbers, strings, and lists of those.
        where: the evaluations that it is about, unless it is about all.
    """

    kind: str
    facts: Mapping[str, Any] = field(default_factory=dict, hash=False)
    where: tuple[str, ...] = ()


def as_finding(note: Finding | str) -> Finding:
    return Finding("note", {"text": note}) if isinstance(note, str) else note
