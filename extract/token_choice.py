"""Which tokens a probe reads, told from their ids alone.

Extraction is given a conversation, and knows its turns. A monitor sees only ids. So it learns what the chat template
writes between turns from sample conversations, and finds that in the prompt. The reply is never searched.
"""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from extract.chat import Chat
from extract.prefix_tree import shared_length
from extract.prompts import PromptTokenizer
from probing_jax.activations.extraction import PLACEHOLDER, Extraction
from probing_jax.errors import InputError

_USER, _ASSISTANT = "user", "assistant"
_SAMPLES = ([_USER, _ASSISTANT, _USER, _ASSISTANT], [_USER], ["system", _USER])
_NOTHING_SAID = r"\s*(<think>\s*(</think>\s*)?)?"  # as a template may leave a reply
_PROMPTS_KEPT = 1024


class TokenChoice:
    """Follows a dump's `reading`. The tokenizer is loaded only if that has a template, a role or skips tokens."""

    def __init__(self, reading: Mapping[str, Any], load_tokenizer: Callable[[], Any]) -> None:
        self._reading, self._role = reading, reading.get("role")
        self._tokenizer = cache(load_tokenizer)
        self._piece = cache(lambda token: "\ufffd" if token < 0 else self._tokenizer().decode([token]) or " ")
        self._in_turns = lru_cache(_PROMPTS_KEPT)(self._find_turns)

    @cached_property
    def closing(self) -> list[int]:
        """The template's tokens after a reply, where the probe reads them. A model never generates these."""
        if self._role:
            return []
        if self._reading.get("chat"):
            return self._between([_USER, _ASSISTANT])[-1]
        if not (after := (self._reading.get("template") or PLACEHOLDER).split(PLACEHOLDER)[1]):
            return []
        bare, whole = self._tokenizer()(["a", f"a{after}"], add_special_tokens=False)["input_ids"]
        return whole[shared_length(bare, whole) :]

    def __call__(
        self, ids: Int[np.ndarray, " tokens"], prompt: int | None, is_whole: bool
    ) -> Bool[np.ndarray, " tokens"]:
        """Of one text without padding. Its reply starts at `prompt`, if the model generated one."""
        read = np.ones(len(ids), bool)
        if self._role:
            given = ids[:prompt]
            read[: len(given)] = self._in_turns(tuple(given.tolist()), prompt is not None)
            read[len(given) :] = self._role == _ASSISTANT
        if self._role == _ASSISTANT and self._reading.get("skip_thinking"):
            for start, end in np.flatnonzero(np.diff(read, prepend=False, append=False)).reshape(-1, 2):
                read[start : start + self._thinking(ids[:start], ids[start:end])] = False
        kept = read.copy()
        if self._reading.get("skip_first"):
            kept[:1] = False
        if self._reading.get("skip_special"):
            kept &= ~np.isin(ids, self._special)
        return read if is_whole and not kept.any() else kept

    def _find_turns(self, ids: tuple[int, ...], has_reply: bool) -> Bool[np.ndarray, " tokens"]:
        text, bounds = self._text(ids)
        pattern = "|".join(map(re.escape, sorted(self._markers, key=len, reverse=True)))
        found = list(re.finditer(pattern, text))
        ends = [*(each.start() for each in found), len(text)][1:]
        turns = [
            (each.end(), end) for each, end in zip(found, ends, strict=True) if self._markers[each[0]] == self._role
        ]
        is_open = has_reply and self._role == _ASSISTANT
        if not turns and not is_open:
            raise InputError(
                f"This probe reads the turns of role {self._role!r}, and none is found in {text[:80]!r}. Build the "
                "prompts with tokenizer.apply_chat_template, or score them with extract.activations."
            )
        if is_open and (not turns or turns[-1][1] < len(text) or re.fullmatch(_NOTHING_SAID, text[turns[-1][0] :])):
            turns = [*(turn for turn in turns if turn[1] < len(text)), (0, 0)]  # none of the reply is in the prompt
        read = np.zeros(len(ids), bool)
        for start, end in turns[-1:] if self._reading.get("last_turn") else turns:
            read |= (bounds[:-1] < end) & (bounds[1:] > start) & (start < end)
        return read

    def _thinking(self, before: np.ndarray, turn: np.ndarray) -> int:
        """How many tokens at the start of a turn are thinking. Some templates open it for the model."""
        text, bounds = self._text(turn.tolist())
        if "</think>" in text:
            return int((bounds[1:] <= len(text) - len(text.rpartition("</think>")[2].lstrip())).sum())
        opened = self._text(before[-8:].tolist())[0].rstrip().endswith("<think>")
        return len(turn) if opened or text.lstrip().startswith("<think>") else 0

    @cached_property
    def _markers(self) -> dict[str, str | None]:
        """What the template writes between turns, and the role that speaks after it."""
        markers: dict[str, str | None] = {}
        for roles in _SAMPLES:
            with suppress(*[InputError] * ("system" in roles)):  # which some templates refuse
                following = [*roles, _ASSISTANT if roles[-1] == _USER else None]
                for ids, role in zip(self._between(roles), following, strict=True):
                    markers.setdefault(self._text(ids)[0], role)
        return {text: role for text, role in markers.items() if text.strip()}

    def _between(self, roles: Sequence[str]) -> list[list[int]]:
        """The template's tokens before each turn of a sample conversation, and after the last."""
        tokenizer = self._tokenizer()
        turns = [{"role": role, "content": "Hello there"} for role in roles]
        chat = Chat(tokenizer, turns, self._reading.get("chat_options") or {})
        spans = chat.of_turns(range(len(chat.turns))[-len(turns) :])
        encoded = tokenizer(chat.text, add_special_tokens=False, return_offsets_mapping=True)
        tokens = list(zip(encoded["input_ids"], encoded["offset_mapping"], strict=True))
        edges = [0, *itertools.chain(*spans), len(chat.text)]
        gaps = zip(edges[::2], edges[1::2], strict=True)
        return [[token for token, (left, right) in tokens if start <= left and right <= end] for start, end in gaps]

    @cached_property
    def _special(self) -> list[int]:
        return list(PromptTokenizer(self._tokenizer(), Extraction(), None)._special - {None})

    def _text(self, ids: Sequence[int]) -> tuple[str, np.ndarray]:
        """Each token decoded alone, so that its characters are known; and where each starts."""
        pieces = list(map(self._piece, ids))
        return "".join(pieces), np.cumsum([0, *map(len, pieces)])
