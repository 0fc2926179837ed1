"""Sampling replies in batches.

Each reply has a random stream of its own, from the seed, its prompt and which sample it is. So it depends neither on
its batch nor on the other prompts, but for rounding. Batches are taken in a fixed order and stored whole, so a resumed
run computes just what an unbroken one does.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import GenerationConfig, LogitsProcessorList, TopPLogitsWarper

from extract.batch_size import TokenBudget
from extract.chat import Chat, unknown_options
from extract.hooked_model import max_positions, text_stack
from extract.kernels import fast_products
from extract.loading import looks_ahead, opened
from probing_jax.activations.extraction import Extraction
from probing_jax.data.texts import Conversation
from probing_jax.data.token_ids import vocabulary_hash
from probing_jax.errors import InputError
from probing_jax.models.info import no_logits
from probing_jax.models.replies import Reply, Sampling, store_replies, stored_replies
from probing_jax.models.sources import ModelSource, TokenizerSource
from probing_jax.support.manifests import digest
from probing_jax.support.progress import progress_bar, warn

_CPU_TOKENS, _ACCELERATOR_TOKENS = 8192, 65536  # whose keys and values a batch may hold
_MOST_ROWS = 256  # each has logits over the whole vocabulary
_PLACE = "\ufdd4"  # stands for the reply. Unicode keeps it out of all text.


class _Draw(NamedTuple):
    """One reply to be sampled, and the chat template's tokens before and after it."""

    number: int
    seed: int
    before: list[int]
    after: list[int]


def write_replies(
    model: ModelSource,
    tokenizer: TokenizerSource,
    settings: Extraction,
    prompts: Sequence[Conversation],
    sampling: Sampling,
    folder: Path,
) -> dict[int, Reply]:
    """Samples the replies that the folder lacks, and returns them all by their numbers."""
    with opened(model, tokenizer, settings, head=True) as (loaded, tokenizer):
        if looks_ahead(text_stack(loaded)) or loaded.get_output_embeddings() is None:
            raise no_logits(type(loaded).__name__)
        warn(*unknown_options(tokenizer, settings.chat_options))
        draws = list(_draws(tokenizer, prompts, sampling, settings, max_positions(text_stack(loaded))))
        replies, sampler = stored_replies(folder), _Sampler(loaded, tokenizer, sampling, draws[0].after)
        waiting = sorted((draw for draw in draws if draw.number not in replies), key=lambda draw: -len(draw.before))
        default = _CPU_TOKENS if loaded.device.type == "cpu" else _ACCELERATOR_TOKENS
        budget = TokenBudget(settings.batch_tokens or default)
        with fast_products(loaded), progress_bar("Generating", len(draws), "reply", initial=len(replies)) as bar:
            while waiting:
                batch = budget.run(partial(sampler.batch, waiting, bar, len(replies)))
                store_replies(folder, batch)
                replies |= batch
                waiting = waiting[len(batch) :]
                bar.update(len(replies) - bar.n)
    return replies


def _draws(
    tokenizer: Any, prompts: Sequence[Conversation], sampling: Sampling, settings: Extraction, positions: int | None
) -> Iterator[_Draw]:
    drawn: Counter[str] = Counter()  # so that a prompt which is given twice gets further samples
    for row, turns in enumerate(prompts):
        whole = Chat(tokenizer, [*turns, {"role": "assistant", "content": _PLACE}], settings.chat_options).text
        texts = [Chat(tokenizer, turns, settings.chat_options).text, whole.rpartition(_PLACE)[2]]
        before, after = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        if positions and len(before) + sampling.max_new_tokens > positions:
            raise InputError(
                f"Prompt {row} has {len(before):,} tokens, and {sampling.max_new_tokens:,} new ones would pass the "
                f"model's limit of {positions:,}. Shorten it, or lower max_new_tokens (--max_new_tokens)."
            )
        key = digest([sampling.seed, turns])
        for number in range(row * sampling.samples, (row + 1) * sampling.samples):
            drawn[key] += 1
            yield _Draw(number, int(digest([key, drawn[key]])[:15], 16), before, after)


class _Sampler:
    """A reply ends at any of the model's ends of text, or at the special token that closes a turn."""

    def __init__(self, model: Any, tokenizer: Any, sampling: Sampling, closing: Sequence[int]) -> None:
        self._model, self._tokenizer, self._sampling = model, tokenizer, sampling
        self._vocabulary = vocabulary_hash(tokenizer)
        stated = model.generation_config.eos_token_id
        ends = {*(stated if isinstance(stated, list) else [stated]), tokenizer.eos_token_id}
        self._ends = sorted(ends - {None} | set(closing[:1]) & set(tokenizer.all_special_ids))
        self._pad = self._ends[0] if self._ends else 0

    def batch(self, waiting: Sequence[_Draw], bar: tqdm, finished: int, tokens: int) -> dict[int, Reply]:
        """As many leading replies, the longest prompt first, as fit in `tokens`."""
        length = len(waiting[0].before)
        draws = waiting[: min(max(1, tokens // (length + self._sampling.max_new_tokens)), _MOST_ROWS)]
        streams = [torch.Generator(self._model.device).manual_seed(draw.seed) for draw in draws]

        def padded(rows: Sequence[list[int]], filler: int) -> Tensor:
            return torch.tensor([[filler] * (length - len(row)) + row for row in rows], device=self._model.device)

        def choose(ids: Tensor, logits: Tensor) -> Tensor:
            is_over = [ids.shape[1] > length and token in self._ends for token in ids[:, -1].tolist()]
            bar.update(finished + sum(is_over) - bar.n)
            if logits.isnan().any():
                raise InputError("The model gave NaN logits. Check its weights, or try dtype float32 (--dtype).")
            return self._noisy(ids, logits, streams) if self._sampling.temperature else logits

        with self._plain_config():
            written = self._model.generate(
                input_ids=padded([draw.before for draw in draws], self._pad),
                attention_mask=padded([[1] * len(draw.before) for draw in draws], 0),
                logits_processor=LogitsProcessorList([choose]),
            )
        return {
            draw.number: self._reply(draw, row) for draw, row in zip(draws, written[:, length:].tolist(), strict=True)
        }

    def _noisy(self, ids: Tensor, logits: Tensor, streams: Sequence[torch.Generator]) -> Tensor:
        """The Gumbel-max trick: the largest of these is a sample from the softmax."""
        logits = logits / self._sampling.temperature
        if self._sampling.top_p < 1:
            logits = TopPLogitsWarper(self._sampling.top_p)(ids, logits)  # type: ignore[arg-type,assignment]
        noise = torch.stack([torch.rand(logits.shape[1], generator=each, device=each.device) for each in streams])
        return logits - noise.log_().neg_().log_().to(logits.device)

    def _reply(self, draw: _Draw, written: list[int]) -> Reply:
        count = next((i for i, token in enumerate(written) if token in self._ends), len(written))
        text = self._tokenizer.decode(written[:count], clean_up_tokenization_spaces=False)
        ids, start = [*draw.before, *written[:count], *draw.after], len(draw.before)
        return Reply(text, count == len(written), ids, start, start + count, self._vocabulary)

    @contextmanager
    def _plain_config(self) -> Iterator[None]:
        """`generate` would add the checkpoint's own top-k, penalties and beams to whatever it is given."""
        own = self._model.generation_config
        self._model.generation_config = GenerationConfig(
            max_new_tokens=self._sampling.max_new_tokens, eos_token_id=self._ends or None, pad_token_id=self._pad
        )
        try:
            yield
        finally:
            self._model.generation_config = own
