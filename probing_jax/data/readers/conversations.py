"""Conversations in a table: lists of turns in the OpenAI or ShareGPT options, or a column for each turn."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from probing_jax.data.readers.cells import NESTED, as_list
from probing_jax.data.readers.columns import read_text_column
from probing_jax.data.readers.table import Table, is_blank, is_turn, name_key
from probing_jax.data.texts import Conversation
from probing_jax.errors import InputError
from probing_jax.support.phrases import listed

_SPELT = re.compile(r"""\s*\[\s*\{.*?["'](role|from)["']\s*:""", re.DOTALL)
_SYSTEM_NAMES = ("system", "system_prompt", "system_message")
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(
        ["assistant", "gpt", "chatgpt", "bard", "bing", "model", "bot", "ai", "function_call"], "assistant"
    ),
    **dict.fromkeys(["tool", "function", "observation"], "tool"),
}
_UNREAD = ("tool_calls", "function_call", "reasoning_content")


def holds_conversations(cells: Sequence[object]) -> bool:
    sample = list(itertools.islice((cell for cell in cells if not is_blank(cell)), 200))
    spelt = sum(isinstance(cell, str) and bool(_SPELT.match(cell)) for cell in sample)
    return spelt > len(sample) / 2 or any(isinstance(cell, NESTED) and any(map(is_turn, cell)) for cell in sample)


def read_conversations(table: Table, column: int) -> list[Conversation]:
    """ShareGPT may keep the system prompt in a column "system"."""
    system = read_text_column(table, table.find("system")) if "system" in table.header else [""] * len(table)
    conversations, unread = [], set()
    for row, cell in enumerate(table.columns[column]):
        where = f"{table.place(row)}: {table.header[column]!r}"
        given: Any = [] if is_blank(cell) else as_list(cell)
        if given is None or not all(map(is_turn, given)):
            raise InputError(f'{where} is not a whole conversation, such as [{{"role": "user", "content": "Hi"}}].')
        turns = [_turn(turn, where) for turn in given]
        unread |= {key for turn in given for key in _UNREAD if turn.get(key)}
        if turns and system[row].strip() and turns[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": system[row]})
        conversations.append(turns)
    for key in sorted(unread):
        table.doubts.append(f"The model does not read a turn's {key!r}. If it matters, move it into the content.")
    return conversations


def from_turns(table: Table, columns: Sequence[int]) -> list[Conversation]:
    """The user and the assistant take turns, after a first column that is called "system" or the like.

    Later turns may be empty. A row that lacks its first exchange, or skips a turn, is a blank conversation.
    """
    names = [table.header[i] for i in columns]
    system = ["system"] if name_key(names[0]) in _SYSTEM_NAMES else []
    roles = [*system, *("user", "assistant") * len(names)][: len(names)]
    table.notes.append(f"The turns come from {listed(names)}, by {listed(roles)}.")
    conversations = []
    for cells in zip(*(read_text_column(table, i) for i in columns), strict=True):
        filled = [bool(cell.strip()) for cell in cells[len(system) :]]
        whole = all(filled[:2]) and filled == sorted(filled, reverse=True)
        turns = [{"role": role, "content": cell} for role, cell in zip(roles, cells, strict=True) if cell.strip()]
        conversations.append(turns if whole else [])
    return conversations


def _turn(turn: dict[str, object], where: str) -> dict[str, str]:
    speaker = turn.get("role") or turn.get("from")
    if (role := _ROLES.get(name_key(speaker))) is None:
        raise InputError(f"{where} has a turn by {speaker!r:.40}. Call each speaker system, user, assistant or tool.")
    content = next((turn[key] for key in ("content", "value", "text") if turn.get(key) is not None), "")
    parts = content if isinstance(content, NESTED) else [content]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str | int | float) for text in texts):
        raise InputError(f"{where} has a turn with an image or other content that is not text. Remove that part.")
    return {"role": role, "content": "".join(map(str, texts))}
