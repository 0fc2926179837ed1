"""The exact tokens of a generated reply. Decoding them and tokenising the text again can give others."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from probing_jax.data.texts import Text, flatten


@dataclass(frozen=True)
class TokenIds:
    """One example as the model read and wrote it.

    Attributes:
        ids: the whole rendered conversation, without padding.
        start, end: `ids[start:end]` is the reply.
        tokenizer: the `vocabulary_hash` of the tokenizer that the ids belong to.
        text_hash: that of the text that they stand for. Once the text is edited, they are stale.
    """

    ids: tuple[int, ...]
    start: int
    end: int
    tokenizer: str
    text_hash: str

    @classmethod
    def of(cls, text: Text, ids: Iterable[int], start: int, end: int, tokenizer: str) -> Self:
        return cls(tuple(map(int, ids)), int(start), int(end), tokenizer, text_hash(text))

    def fits(self, text: Text) -> bool:
        return self.text_hash == text_hash(text)


def text_hash(text: Text) -> str:
    return _hash(flatten(text))


def vocabulary_hash(tokenizer: Any) -> str:
    """Equal for tokenizers in which every id means the same token, whatever their names and folders."""
    return _hash(sorted(tokenizer.get_vocab().items()))


def _hash(value: object) -> str:
    # The prefix keeps pandas and spreadsheets from reading a hash as a number.
    return "sha256:" + hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
