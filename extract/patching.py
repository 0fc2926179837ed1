"""Activation patching: the layer x token grid of logit differences."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from extract.language_model import LanguageModel
from extract.loading import opened
from extract.prefix_tree import in_rows, shared_length
from extract.replay import Branches, Recording
from probing_jax.activations.extraction import Extraction
from probing_jax.errors import InputError
from probing_jax.models.interventions import PatchResult
from probing_jax.models.sources import ModelSource, TokenizerSource
from probing_jax.support.progress import progress_bar

_ROW_TOKENS = 96  # a token attends over its whole row, so rows are short and batches tall


def patch_pairs(
    model: ModelSource,
    tokenizer: TokenizerSource,
    settings: Extraction,
    pairs: Sequence[Sequence[str]],
    answers: Sequence[str],
) -> PatchResult:
    """The grid of one (clean, corrupted) pair, or the mean of several."""
    with opened(model, tokenizer, settings, head=True) as (loaded, tokenizer):
        language_model = LanguageModel(loaded, tokenizer, settings)
        prepared = [_Pair(language_model, clean, corrupted, answers) for clean, corrupted in pairs]
        with progress_bar("Patching", sum(pair.cells for pair in prepared), "cell") as bar:
            results = [pair.result(bar) for pair in prepared]
    if len(results) == 1:
        return results[0]
    return replace(
        results[0],
        logit_diff=np.mean([_on_tokens_of(results[0], result) for result in results], axis=0),
        clean_logit_diff=float(np.mean([result.clean_logit_diff for result in results])),
        corrupted_logit_diff=float(np.mean([result.corrupted_logit_diff for result in results])),
        pairs=tuple(results),
        rounding=max(result.rounding for result in results),
    )


class _Pair:
    def __init__(self, model: LanguageModel, clean: str, corrupted: str, answers: Sequence[str]) -> None:
        self._model, self._depth = model, model.hooked.depth
        lead, self._answers = model.answer_ids(corrupted, answers)
        clean_ids, ids = (model.encode(prompt)["input_ids"] for prompt in (clean, corrupted))
        self._clean, self._corrupted, self._length = clean_ids + lead, ids + lead, len(ids)
        longest, limit = max(len(self._clean), len(self._corrupted)), model.hooked.max_positions
        if limit and longest > limit:
            raise InputError(f"A patching prompt has {longest} tokens, but the model takes {limit}. Shorten it.")
        # Before this position both runs are the same, and a patch changes nothing.
        self._start = start = min(shared_length(clean_ids, ids), len(clean_ids) - 1, len(ids) - 1)
        self._positions = range(start, len(ids))
        self._sources = {p: max(start, p + len(clean_ids) - len(ids)) for p in self._positions}
        if len(clean_ids) == len(ids):
            self._substituted = tuple(p for p in self._positions if clean_ids[p] != ids[p])
        else:
            end = len(ids) - shared_length(clean_ids[start:][::-1], ids[start:][::-1])
            self._substituted = tuple(range(start, max(end, start + 1)))
        self.cells = self._depth * len(self._positions)

    def result(self, bar: tqdm) -> PatchResult:
        check = (0, (self._substituted or self._positions)[-1])
        grid = self._model.checked(partial(self._packed_grid, bar), self._plain_cell, check)
        if grid is None:
            grid = self._plain_grid(bar)
        self._model.check_finite(grid)
        decode = self._model.tokenizer.decode
        return PatchResult(
            logit_diff=grid,
            tokens=tuple(decode([token]) for token in self._corrupted[: self._length]),
            substituted=self._substituted,
            clean_logit_diff=self._ends[0],
            corrupted_logit_diff=self._ends[1],
            answer_tokens=tuple(decode([token]) for token in self._answers),
            rounding=self._rounding,
        )

    def _difference(self, logits: Tensor) -> np.ndarray:
        return (logits[..., self._answers[0]] - logits[..., self._answers[1]]).cpu().numpy()

    def _unpatched_grid(self, clean_logits: Tensor, corrupted_logits: Tensor) -> np.ndarray:
        self._ends = float(self._difference(clean_logits)), float(self._difference(corrupted_logits))
        largest = float(torch.stack([clean_logits, corrupted_logits])[:, self._answers].abs().max())
        self._rounding = 2 * torch.finfo(self._model.hooked.dtype).eps * largest  # of two logits
        return np.full((self._depth, self._length), self._ends[1], np.float32)

    def _packed_grid(self, bar: tqdm) -> np.ndarray:
        recording = Recording(self._model, [self._clean, self._corrupted])
        self._clean_hidden = [hidden[recording.tree.paths[0]] for hidden in recording.hidden]
        grid = self._unpatched_grid(*recording.logits)
        for row in in_rows([len(self._corrupted) - p for p in self._positions], _ROW_TOKENS):
            positions = [self._positions[i] for i in row]
            branches = Branches(recording, [(1, p) for p in positions])
            layer = 0
            while layer < self._depth:
                values = self._model.budget.run(partial(self._patch_layers, branches, positions, layer))
                grid[layer : layer + len(values), positions] = values
                layer += len(values)
                bar.update(values.size)
        return grid

    def _patch_layers(self, branches: Branches, positions: list[int], first: int, tokens: int) -> np.ndarray:
        """[layers, positions] from `first` on. The batch gains a row at each layer, patched at that layer."""
        end, sources = first + branches.rows_within(tokens), [self._sources[p] for p in positions]

        def add_row(layer: int, output: Tensor) -> Tensor | None:
            if layer >= end:
                return None
            row = branches.unedited(layer)
            row[0, branches.firsts] = self._clean_hidden[layer][sources]
            return row if layer == first else torch.cat([output, row])

        return self._difference(branches.run(first, add_row))

    def _plain_grid(self, bar: tqdm) -> np.ndarray:
        self._clean_hidden = hidden = []
        clean_logits = self._model.plain_logits(self._clean, lambda _, output: hidden.append(output[0].clone()))
        grid = self._unpatched_grid(clean_logits, self._model.plain_logits(self._corrupted, lambda *_: None))
        for layer in range(self._depth):
            for position in self._positions:
                grid[layer, position] = self._plain_cell(layer, position)
                bar.update()
        return grid

    def _plain_cell(self, layer: int, position: int) -> np.ndarray:
        def put(current: int, output: Tensor) -> Tensor | None:
            if current != layer:
                return None
            output = output.clone()
            output[0, position] = self._clean_hidden[layer][self._sources[position]]
            return output

        return self._difference(self._model.plain_logits(self._corrupted, put))


def _on_tokens_of(first: PatchResult, other: PatchResult) -> np.ndarray:
    """Another pair's grid in the first pair's columns, matching tokens by their part in the prompt.

    The ending that the prompts share is matched token by token, and so are the substituted words, from their last
    tokens. What lies between is stretched to fit. Before the word, no patch changes anything.
    """
    (start, word, last), (other_start, other_word, other_last) = (
        ((r.substituted or (0,))[0], (r.substituted or (0,))[-1], len(r.tokens) - 1) for r in (first, other)
    )
    ending = max(1, shared_length(first.tokens[:word:-1], other.tokens[:other_word:-1]))
    columns = np.arange(last + 1)
    sources = np.maximum(columns + other_word - word, other_start)
    between = slice(word + 1, last + 1 - ending)
    stretched = np.linspace(other_word + 1, max(other_word + 1, other_last - ending), len(columns[between]))
    sources[between] = np.rint(stretched).clip(max=other_last)
    sources[-ending:] = columns[-ending:] + other_last - last
    return np.where(columns < start, np.float32(other.corrupted_logit_diff), other.logit_diff[:, sources])
