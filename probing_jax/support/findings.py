"""Something that a run noticed, as a value. The report words it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from probing_jax.support.phrases import listing

Sentences = Mapping[str, str | Callable[..., str]]
"""The wording of each kind: a function of its facts, or a format string in which a list shows its first items."""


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

    def worded(self, sentences: Sentences) -> str:
        sentence = sentences[self.kind]
        if callable(sentence):
            return sentence(**self.facts)
        return sentence.format(**{name: listing(x) if isinstance(x, list) else x for name, x in self.facts.items()})


def as_finding(note: Finding | str) -> Finding:
    return Finding("note", {"text": note}) if isinstance(note, str) else note
