"""From texts to tokens: templates, the length limit, and which tokens are pooled."""

from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from extract.tree import shared_length
from probing_jax.activations.extraction import PLACEHOLDER, Extraction
from probing_jax.errors import InputError


@dataclass(frozen=True)
class Prompt:
    """One text as the model sees it."""

    ids: list[int]
    types: list[int] | None  # token type ids, from tokenizers that give them
    pooled: list[int]  # positions that take part in the pooling
    truncated: bool


class Prompter:
    """Tokenizes texts one at a time in effect, whatever the tokenizer's padding and truncation sides."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, settings: Extraction, max_positions: int | None) -> None:
        if settings.chat and not getattr(tokenizer, "chat_template", None):
            name = tokenizer.name_or_path or "This model"
            raise InputError(f"{name} has no chat template. Turn chat (--chat) off, or use an instruct model.")
        self._tokenizer, self._settings = tokenizer, settings
        self.max_length = min(settings.max_length, max_positions or settings.max_length)
        added = getattr(tokenizer, "added_tokens_decoder", {})
        special = {*tokenizer.all_special_ids, *(i for i, token in added.items() if token.special)}
        self._special = special - {tokenizer.unk_token_id} | {tokenizer.bos_token_id, tokenizer.eos_token_id}
        sample = tokenizer("a", return_special_tokens_mask=True)
        own = [i for i, added in enumerate(sample["special_tokens_mask"]) if not added] or [0]
        self._opening, self._closing = sample["input_ids"][: own[0]], sample["input_ids"][own[-1] + 1 :]
        # What surrounds every text is what two unlike texts have in common.
        one, other = (ids for ids, _ in self._tokenize(["a", "the 1 of 0"]))
        head = min(shared_length(one, other), len(one) - 1)
        self._tail = min(shared_length(one[::-1], other[::-1]), len(one) - head - 1)
        if head + self._tail >= self.max_length:
            raise InputError(
                f"The template and special tokens take {head + self._tail} tokens, which leaves no room for a text "
                f"within {self.max_length}. Raise max_length (--max_length), or shorten the template."
            )

    def __call__(self, texts: Sequence[str]) -> list[Prompt]:
        return [self._prompt(ids, types) for ids, types in self._tokenize(texts)]

    def _prompt(self, ids: list[int], types: list[int] | None) -> Prompt:
        truncated = len(ids) > self.max_length
        if truncated:
            cut = slice(self.max_length - self._tail, len(ids) - self._tail)
            del ids[cut], (types or [])[cut]
        pooled = list(range(self._settings.skip_first, len(ids)))
        if self._settings.skip_special:
            pooled = [i for i in pooled if ids[i] not in self._special]
        return Prompt(ids, types, pooled or list(range(len(ids))), truncated)

    def _tokenize(self, texts: Sequence[str]) -> list[tuple[list[int], list[int] | None]]:
        prompts = [self._settings.template.replace(PLACEHOLDER, text) for text in texts]
        if self._settings.chat:
            prompts = [self._as_chat(prompt) for prompt in prompts]
        own_specials = self._settings.chat or starts_with_bos(self._tokenizer, self._settings.template)
        encoded = self._tokenizer(prompts, add_special_tokens=not own_specials, verbose=False)
        pairs = list(zip(encoded["input_ids"], encoded.get("token_type_ids") or [None] * len(texts), strict=True))
        for ids, types in () if own_specials else pairs:
            self._drop_repeats(ids, types or [])
        return pairs

    def _drop_repeats(self, ids: list[int], types: list[int]) -> None:
        """Keeps one of each where a text already has the tokens that the tokenizer puts around it, such as a BOS."""
        start, closing = len(self._opening), len(self._closing)
        if start and ids[start : len(ids) - closing][:start] == self._opening:
            del ids[start : 2 * start], types[start : 2 * start]
        if closing and ids[start:-closing][-closing:] == self._closing:
            del ids[-2 * closing : -closing], types[-2 * closing : -closing]

    def _as_chat(self, prompt: str) -> str:
        options = {"add_generation_prompt": True, **self._settings.chat_options}
        system = [{"role": "system", "content": options.pop("system")}] if "system" in options else []
        messages = [*system, {"role": "user", "content": prompt}]
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))


def starts_with_bos(tokenizer: PreTrainedTokenizerBase, prompt: str) -> bool:
    """Whether a prompt writes its own special tokens, so that the tokenizer's would make a second BOS."""
    return bool(tokenizer.bos_token) and prompt.startswith(tokenizer.bos_token)
