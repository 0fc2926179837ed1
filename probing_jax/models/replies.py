"""The model's own replies: how they are sampled, how they wait in the cache, and the Dataset that they make."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from probing_jax.activations.extraction import PLACEHOLDER, Extraction, check_count
from probing_jax.data.texts import Conversation, trimmed
from probing_jax.data.token_ids import TokenIds
from probing_jax.errors import InputError
from probing_jax.support.files import write_atomically
from probing_jax.support.manifests import read_versioned

if TYPE_CHECKING:
    from probing_jax.data.dataset import Dataset

GENERATION_OPTIONS = (
    *("template", "chat_options", "trim"),
    *("dtype", "quantize", "revision", "trust_remote_code", "device_map", "batch_tokens"),
)
_VERSION = 1
_MOST_SAMPLES = 10_000


@dataclass(frozen=True)
class Sampling:
    """The arguments of `extract.generate` that say how replies are drawn."""

    max_new_tokens: int = 256
    samples: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        for name, least in {"max_new_tokens": 1, "samples": 1, "seed": 0}.items():
            object.__setattr__(self, name, check_count(name, getattr(self, name), least))
        if not isinstance(self.temperature, Real) or not 0 <= self.temperature < math.inf:
            raise InputError(f"temperature (--temperature) must be a number from 0 up, not {self.temperature!r}.")
        if not isinstance(self.top_p, Real) or not 0 < self.top_p <= 1:
            raise InputError(f"top_p (--top_p) must be above 0 and at most 1, not {self.top_p!r}.")
        for name in ("temperature", "top_p"):
            object.__setattr__(self, name, float(getattr(self, name)))
        if self.samples > _MOST_SAMPLES:
            raise InputError(f"samples (--samples) is {self.samples:,}, and goes up to {_MOST_SAMPLES:,} a prompt.")
        if self.samples > 1 and not self.temperature:
            raise InputError("At temperature 0 all samples of a prompt are one reply. Raise it, or ask for one sample.")


class Reply(NamedTuple):
    """`ids` are the whole conversation's, and `ids[start:end]` the reply. `tokenizer` is a `vocabulary_hash`."""

    text: str
    cut: bool
    ids: Sequence[int]
    start: int
    end: int
    tokenizer: str


def store_replies(folder: Path, replies: Mapping[int, Reply]) -> None:
    """Keeps one batch. Sample j of prompt i has the number `i * samples + j`."""
    content = {"format_version": _VERSION, "replies": replies}
    write_atomically(folder / f"{next(iter(replies))}.json", json.dumps(content).encode(), "cache_dir")


def stored_replies(folder: Path) -> dict[int, Reply]:
    found: dict[int, Reply] = {}
    for file in sorted(folder.glob("*.json")):
        with suppress(InputError):  # a damaged batch is sampled again
            found |= {int(number): Reply(*each) for number, each in read_versioned(file, _VERSION)["replies"].items()}
    return found


def as_prompts(data: "Dataset", settings: Extraction) -> list[Conversation]:
    """Each example as a conversation that awaits a reply, with the template and any system message in it."""
    prompts, system = [], settings.chat_options.get("system")
    for row, given in enumerate(data.texts):
        text = trimmed(given) if settings.trim else given
        if not text:
            raise InputError(f"Prompt {row} is empty. Remove it.")
        turns = [_turn("user", settings.template.replace(PLACEHOLDER, text))] if isinstance(text, str) else text
        if turns[-1]["role"] == "assistant":
            raise InputError(f"Prompt {row} ends in the assistant's turn, so it awaits no reply. Remove that turn.")
        has_system = system is None or turns[0]["role"] == "system"
        prompts.append(turns if has_system else [_turn("system", system), *turns])  # type: ignore[arg-type]
    return prompts


def as_replies(data: "Dataset", prompts: Sequence[Conversation], replies: Sequence[Reply]) -> "Dataset":
    """The conversations, without labels. Each has the group, split and columns of its prompt in `data`."""
    from probing_jax.data.dataset import make_dataset

    of_prompt = np.arange(len(prompts)).repeat(len(replies) // len(prompts)).tolist()
    asked = data.take(of_prompt)
    chats = [[*prompts[i], _turn("assistant", reply.text)] for i, reply in zip(of_prompt, replies, strict=True)]
    ids = [TokenIds.of(chat, r.ids, r.start, r.end, r.tokenizer) for chat, r in zip(chats, replies, strict=True)]
    columns = {**asked.columns, "cut": np.array([reply.cut for reply in replies])}
    made = make_dataset("replies", chats, None, groups=asked.groups, split=asked.split, columns=columns, token_ids=ids)
    note = f"{made.cut.sum():,} of {len(made):,} replies were cut at max_new_tokens (--max_new_tokens), and are marked."
    return replace(made, notes=(note,)) if made.cut.any() else made


def _turn(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}
