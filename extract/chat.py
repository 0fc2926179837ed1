"""A conversation as its chat template writes it, and where each turn's content then lies.

Templates trim content, add system prompts and drop earlier thinking, and a turn's words can recur anywhere. So nothing
is searched for: the conversation is written again with marks around the content, and must come out the same.
"""

import inspect
import re
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from probing_jax.activations.inputs import Span
from probing_jax.errors import InputError

Turn = Mapping[str, Any]

# What templates are told is today, so that a prompt is the same on any day. Llama 3.1's has this one built in.
CHAT_DATE = datetime(2024, 7, 26)
# Templates take only plain values, so a macro shadows the function that reads the clock.
_DIRECTIVES = {f"%{code}": CHAT_DATE.strftime(f"%{code}") for code in "aAbBcdDeFHIjmMpRSTuUwWxXyYzZ"}
_DIRECTIVES |= {f"%-{code}": str(int(_DIRECTIVES[f"%{code}"])) for code in "dHIm"}
_FILLED_IN = "".join(f".replace('{code}', '{text}')" for code, text in _DIRECTIVES.items())
_FIXED_CLOCK = "{% macro strftime_now(format) %}{{ format" + _FILLED_IN + " }}{% endmacro %}\n"

_SAID, _THOUGHT = "\ufdd0\ufdd1", "\ufdd2\ufdd3"  # pairs of marks, which Unicode keeps out of all text
_NO_MARKS = dict.fromkeys(map(ord, _SAID + _THOUGHT))
_SAYING = f"{_SAID[0]}[^{_SAID}]*{_SAID[1]}"
_THINKING = rf"(?:<think>\s*)?{_THOUGHT[0]}[^{_THOUGHT}]*{_THOUGHT[1]}(?:\s*</think>\s*)?"
_THINKING_KEYS = ("reasoning_content", "thinking")


class Chat:
    """`text` is the prompt. It invites a reply unless the conversation ends in one."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, turns: Sequence[Turn], options: Mapping[str, Any]) -> None:
        if not getattr(tokenizer, "chat_template", None) and "chat_template" not in options:
            raise InputError(
                f"{tokenizer.name_or_path or 'This model'} has no chat template, which chat (--chat) and conversations "
                'need. Use an instruct model, or give one in chat_options (--chat_options) as "chat_template".'
            )
        invites = turns[-1]["role"] != "assistant" and not options.get("continue_final_message")
        self._tokenizer, self._options = tokenizer, {"add_generation_prompt": invites, **options}
        system = self._options.pop("system", None)
        has_system = system is None or turns[0]["role"] == "system"
        self.turns = list(turns) if has_system else [{"role": "system", "content": system}, *turns]
        self.text = self._write(self.turns)

    def of_role(self, role: str, last_turn: bool, thinking: bool) -> list[Span]:
        """The characters of `text` that a role wrote."""
        chosen = [i for i, turn in enumerate(self.turns) if turn["role"] == role]
        return self.of_turns(chosen[-1:] if last_turn else chosen, thinking)

    def body(self) -> Span:
        """What truncation may cut: from the first content after the system prompt to the end of the last."""
        spoken = [i for i, turn in enumerate(self.turns) if turn["role"] != "system" and turn["content"].strip()]
        found = self.of_turns(spoken[:1] + spoken[-1:]) or [(0, len(self.text))]
        return found[0][0], found[-1][1]

    def of_turns(self, chosen: Collection[int], thinking: bool = True) -> list[Span]:
        """The characters of `text` that hold these turns' content."""
        for tight in (False, True):  # marks outside the white space would stop a template from trimming it
            marked = self._write([_marked(turn, tight) if i in chosen else turn for i, turn in enumerate(self.turns)])
            if marked.translate(_NO_MARKS) == self.text and marked.count(_SAID[0]) == marked.count(_SAID[1]):
                found = re.finditer(f"{_SAYING}|{_THINKING}" if thinking else _SAYING, marked)
                return [[len(marked[:end].translate(_NO_MARKS)) for end in match.span()] for match in found]
        raise InputError(
            "The chat template rewrites the content of a turn, so it cannot be found in the prompt. Remove the markup "
            "that the template acts on, or give the prompts as plain texts with spans."
        )

    def _write(self, turns: Sequence[Any]) -> str:
        try:
            options = self._options
            template = self._tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
            if "strftime_now" in template:
                options = {**options, "chat_template": _FIXED_CLOCK + template}
            return str(self._tokenizer.apply_chat_template(list(turns), tokenize=False, **options))
        except (TemplateError, TypeError, ValueError) as error:  # a template's own expressions raise the latter
            roles = ", ".join(turn["role"] for turn in turns[:6])
            raise InputError(f"The chat template refuses these turns ({roles}): {error}. Change them.") from None


def printed_date(tokenizer: PreTrainedTokenizerBase, options: Mapping[str, Any]) -> str | None:
    """The date that the chat template is given, if it asks for one."""
    templates = f"{options.get('chat_template')} {tokenizer.chat_template}"
    return CHAT_DATE.date().isoformat() if "strftime_now" in templates else None


def unknown_options(tokenizer: PreTrainedTokenizerBase, options: Mapping[str, Any]) -> list[str]:
    """A sentence for each option that the chat template never mentions."""
    arguments = inspect.signature(tokenizer.apply_chat_template)
    known = f"{options.get('chat_template')} {tokenizer.chat_template} system {arguments}"
    unknown = (option for option in options if option not in known)
    return [f"The chat template does not know the option {option!r}, which changes nothing." for option in unknown]


def _marked(turn: Turn, tight: bool) -> Turn:
    """Thinking has its own marks, inside its tags, since templates cut the content at those."""
    content = turn["content"]
    if turn["role"] == "assistant" and ("</think>" in content or content.lstrip().startswith("<think>")):
        *closed, rest = content.split("</think>")
        content = "</think>".join([*map(_thought, closed), _between(rest, _SAID) if closed else _thought(rest)])
    else:
        content = _between(content, _SAID) if tight or not content else content.join(_SAID)
    apart = {key: _between(turn[key], _THOUGHT) for key in _THINKING_KEYS if isinstance(turn.get(key), str)}
    return {**turn, **apart, "content": content}


def _thought(text: str) -> str:
    """Marks a text that ends in thinking. Some models leave the opening tag to the template."""
    before, opening, thought = text.rpartition("<think>")
    return _between(before, _SAID) + opening + _between(thought, _THOUGHT)


def _between(text: str, marks: str) -> str:
    """Marks a text inside the white space around it."""
    return text.replace(core, core.join(marks), 1) if (core := text.strip()) else text
