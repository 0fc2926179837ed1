"""From texts to tokens: templates, the length limit, and which tokens are read."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from transformers import PreTrainedTokenizerBase

from extract.chat import Chat
from extract.kept_tokens import after_thinking, pieces_of
from extract.prefix_tree import shared_length
from probing_jax.activations.extraction import PLACEHOLDER, Extraction
from probing_jax.activations.inputs import Input, Span
from probing_jax.data.texts import Text
from probing_jax.data.token_ids import TokenIds, vocabulary_hash
from probing_jax.errors import InputError

TokenColumns = dict[str, list]
"""What is known of each token of one prompt: its id, and perhaps its type, its characters and their text."""


@dataclass(frozen=True)
class Prompt:
    """One text as the model sees it."""

    ids: list[int]
    types: list[int] | None  # token type ids, from tokenizers that give them
    selections: list[list[int]]  # the positions read for each span, or for the whole text; none where it was lost
    truncated: bool
    pieces: list[str]  # each token's text, if that was asked for


@dataclass(frozen=True)
class _PromptText:
    """A prompt before it is tokenized."""

    text: str
    picked: list[list[Span]] | None  # the characters of each selection; None for the whole prompt
    conversation: Chat | None = None
    kept: TokenIds | None = None  # of a generated reply, which the others then describe the prompt of


class PromptTokenizer:
    """Tokenizes texts one at a time in effect, whatever the tokenizer's padding and truncation sides."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, settings: Extraction, max_positions: int | None) -> None:
        self._tokenizer, self._settings = tokenizer, settings
        self.max_length = min(settings.token_limit, max_positions or settings.token_limit)
        added = getattr(tokenizer, "added_tokens_decoder", {})
        special = {*tokenizer.all_special_ids, *(i for i, token in added.items() if token.special)}
        self._special = special - {tokenizer.unk_token_id} | {tokenizer.bos_token_id, tokenizer.eos_token_id}
        sample = tokenizer("a", return_special_tokens_mask=True)
        own = [i for i, added in enumerate(sample["special_tokens_mask"]) if not added] or [0]
        self._opening, self._closing = sample["input_ids"][: own[0]], sample["input_ids"][own[-1] + 1 :]
        self._before, self._after = settings.template.split(PLACEHOLDER)
        self._bos = ""  # what a text must not bring along, since the prompt already starts with it
        bos = tokenizer.bos_token or tokenizer.cls_token
        if bos and (settings.chat or self._before) and self._ids("a")[0] == tokenizer.convert_tokens_to_ids(bos):
            self._bos, self._before = bos, self._before.removeprefix(bos if settings.chat else "")
        # What surrounds every text is what two unlike texts have in common.
        one, other = self._ids("a"), self._ids("the 1 of 0")
        head = min(shared_length(one, other), len(one) - 1)
        self._frame = head, min(shared_length(one[::-1], other[::-1]), len(one) - head - 1)
        self._check_room(*self._frame)

    def __call__(self, inputs: Sequence[Input], pieces: bool = False) -> list[Prompt]:
        written = [self._before_reply(each) or self._write(each.text, each.spans) for each in inputs]
        return list(map(self._prompt, written, self._tokenize(written, pieces)))

    def can_keep(self, given: Input) -> bool:
        """Whether an input has token ids that mean the same to this tokenizer."""
        return given.tokens is not None and given.tokens.tokenizer == self._vocabulary

    @cached_property
    def _vocabulary(self) -> str:
        return vocabulary_hash(self._tokenizer)

    def count_unknown(self, prompt: Prompt) -> tuple[int, int]:
        """How many of the text's own tokens are the unknown token, and how many it has."""
        head, tail = self._frame
        own = prompt.ids[head : len(prompt.ids) - tail]
        unknown = self._tokenizer.unk_token_id
        return 0 if unknown in self._special else own.count(unknown), len(own)  # GPT-2's is its end of text

    def _ids(self, text: str) -> list[int]:
        prompt = self._before + text + self._after
        written = _PromptText(self._as_turn(prompt).text if self._settings.chat else prompt, None)
        return self._tokenize([written])[0]["input_ids"]

    def _as_turn(self, prompt: str) -> Chat:
        return Chat(self._tokenizer, [{"role": "user", "content": prompt}], self._settings.chat_options)

    def _before_reply(self, given: Input) -> _PromptText | None:
        if isinstance(given.text, str) or not self.can_keep(given):
            return None
        chat = Chat(self._tokenizer, given.text[:-1], self._settings.chat_options)
        is_reply_alone = self._settings.role == "assistant" and self._settings.last_turn
        return _PromptText(chat.text, [[]] if is_reply_alone else self._of_role(chat), chat, given.tokens)

    def _write(self, text: Text, spans: Sequence[Span] | None) -> _PromptText:
        if not isinstance(text, str):
            chat = Chat(self._tokenizer, text, self._settings.chat_options)
            return _PromptText(chat.text, self._of_role(chat), chat)
        own = text.removeprefix(self._bos)
        prompt = self._before + own + self._after
        start, end = len(self._before), len(self._before) + len(own)
        shift = end - len(text)
        if self._settings.chat:
            chat = self._as_turn(prompt)
            if spans is None:
                return _PromptText(chat.text, self._of_role(chat))
            start, end = (chat.of_turns([len(chat.turns) - 1]) or [(0, 0)])[0]
            if (found := prompt.find(chat.text[start:end])) < 0:
                raise InputError("The chat template alters the text, so its spans cannot be found. Turn chat off.")
            prompt, shift = chat.text, shift + start - found
        if spans is None:
            return _PromptText(prompt, None)
        return _PromptText(prompt, [[(max(start, left + shift), min(end, right + shift))] for left, right in spans])

    def _of_role(self, chat: Chat) -> list[list[Span]] | None:
        settings = self._settings
        if settings.role is None:
            return None
        return [chat.of_role(settings.role, settings.last_turn, not settings.skip_thinking)]

    def _tokenize(self, written: Sequence[_PromptText], pieces: bool = False) -> list[TokenColumns]:
        is_chat = self._settings.chat or written[0].conversation is not None
        own_specials = is_chat or starts_with_bos(self._tokenizer, self._before)
        offsets = self._tokenizer.is_fast and bool(pieces or written[0].picked or written[0].conversation)
        encoded = self._tokenizer(
            [each.text for each in written],
            add_special_tokens=not own_specials,
            return_attention_mask=False,
            return_offsets_mapping=offsets,
            verbose=False,
        )
        rows = [dict(zip(encoded.data, row, strict=True)) for row in zip(*encoded.values(), strict=True)]
        for each, columns in zip(written, rows, strict=True):
            if pieces:
                columns["pieces"] = self._pieces(each.text, columns)
            if not own_specials:
                self._drop_repeats(columns)
        return rows

    def _pieces(self, text: str, columns: TokenColumns) -> list[str]:
        """Slices of the text, since a token that is part of a character cannot be decoded. Added tokens have none."""
        ends = [end for _, end in columns.get("offset_mapping", ())] or [0] * len(columns["input_ids"])
        starts = itertools.accumulate(ends, max, initial=0)
        tokens = zip(columns["input_ids"], starts, ends, strict=False)
        return [text[start:end] if end else str(self._tokenizer.decode([token])) for token, start, end in tokens]

    def _drop_repeats(self, columns: TokenColumns) -> None:
        """Keeps one of each where a text already has the tokens that the tokenizer puts around it, such as a BOS."""
        ids, start, closing = columns["input_ids"], len(self._opening), len(self._closing)
        if start and ids[start : len(ids) - closing][:start] == self._opening:
            _delete(columns, slice(start, 2 * start))
        if closing and ids[start:-closing][-closing:] == self._closing:
            _delete(columns, slice(-2 * closing, -closing))

    def _prompt(self, written: _PromptText, columns: TokenColumns) -> Prompt:
        selections = None if written.picked is None else _overlapping(columns, written.picked)
        if written.kept:
            columns = self._with_reply(written.kept, columns, selections)
        ids, cut = columns["input_ids"], self._cut(written, columns)
        selections = [list(range(len(ids)))] if selections is None else selections
        if cut:
            # A text or a role is shortened, but a part of a span would be another word.
            if written.picked and self._settings.role is None:
                selections = [[] if any(i in cut for i in each) else each for each in selections]
            selections = [[i - len(cut) * (i >= cut.stop) for i in each if i not in cut] for each in selections]
            _delete(columns, slice(cut.start, cut.stop))
        first, skipped = self._settings.skip_first, self._special if self._settings.skip_special else ()
        if first or skipped:
            selections = [[i for i in each if i >= first and ids[i] not in skipped] or each for each in selections]
        return Prompt(ids, columns.get("token_type_ids"), selections, bool(cut), columns.get("pieces", []))

    def _with_reply(self, kept: TokenIds, prompt: TokenColumns, selections: list[list[int]] | None) -> TokenColumns:
        """The kept tokens in place of the prompt's. The reply is added to the selection of the assistant's role."""
        shared = shared_length(prompt["input_ids"], kept.ids[: kept.start])
        if selections and max(selections[0], default=-1) >= shared:
            raise InputError(
                "The reply was generated after another prompt than the chat template writes now, so its earlier turns "
                "cannot be found. Give the chat_options (--chat_options) that it was generated with."
            )
        if selections and self._settings.role == "assistant":
            whole = range(kept.start, kept.end)
            selections[0] += after_thinking(self._tokenizer, kept) if self._settings.skip_thinking else whole
        columns: TokenColumns = {"input_ids": list(kept.ids)}
        if "offset_mapping" in prompt:
            columns["offset_mapping"] = prompt["offset_mapping"][:shared]
        if "pieces" in prompt:
            columns["pieces"] = pieces_of(self._tokenizer, kept.ids)
        return columns

    def _cut(self, written: _PromptText, columns: TokenColumns) -> range:
        """The positions that truncation removes. The template's tokens before and after the text stay."""
        length, (head, tail) = len(columns["input_ids"]), self._frame
        if (excess := length - self.max_length) <= 0:
            return range(0)
        if written.conversation:
            (body,) = _overlapping(columns, [[written.conversation.body()]])
            head = body[0] if body else len(columns["offset_mapping"])
            tail = length - (written.kept.end if written.kept else body[-1] + 1)
            self._check_room(head, tail)
        start = head if self._settings.truncate == "start" else length - tail - excess
        return range(start, start + excess)

    def _check_room(self, head: int, tail: int) -> None:
        if head + tail >= self.max_length:
            raise InputError(
                f"The template, with any system prompt and special tokens, takes {head + tail} tokens, which leaves no "
                f"room for a text within {self.max_length}. Raise max_length (--max_length), or shorten the template."
            )


def starts_with_bos(tokenizer: PreTrainedTokenizerBase, prompt: str) -> bool:
    """Whether a prompt writes its own special tokens, so that the tokenizer's would make a second BOS."""
    return bool(tokenizer.bos_token) and prompt.startswith(tokenizer.bos_token)


def _overlapping(columns: TokenColumns, picked: Sequence[Sequence[Span]]) -> list[list[int]]:
    """For each selection, the tokens that share a character with any of its spans."""
    if "offset_mapping" not in columns:
        raise InputError(
            "Spans, roles and long conversations need a tokenizer that gives character offsets. Use one that is saved "
            "as tokenizer.json."
        )
    left, right = np.reshape(columns["offset_mapping"], (-1, 2)).T
    bounds = (np.reshape(spans, (-1, 2, 1)).swapaxes(0, 1) for spans in picked)
    return [np.flatnonzero(((left < end) & (right > start) & (start < end)).any(0)).tolist() for start, end in bounds]


def _delete(columns: TokenColumns, tokens: slice) -> None:
    for column in columns.values():
        del column[tokens]
