"""Steering: the model's answer when vectors are added to the residual stream, or to heads, at a statement's tokens."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from extract.language_model import Edit, LanguageModel
from extract.loading import opened
from extract.prefix_tree import in_rows
from extract.replay import Branches, Recording
from probing_jax.activations.extraction import PLACEHOLDER, Extraction, resolve_layers
from probing_jax.errors import InputError
from probing_jax.models.interventions import Steering, SteerResult
from probing_jax.models.sources import ModelSource, TokenizerSource
from probing_jax.support.progress import progress_bar

_ROW_TOKENS = 96  # recomputed for each condition
_RECORDED_TOKENS = 2048  # held in memory at every layer


@dataclass(frozen=True)
class _Question:
    ids: list[int]
    shifted: range
    answers: list[int]
    truncated: bool


def steer_texts(model: ModelSource, tokenizer: TokenizerSource, settings: Extraction, **fields: Any) -> SteerResult:
    """Runs every condition on every text, given the fields of a `Steering`."""
    steering = Steering(**fields)
    with opened(model, tokenizer, settings, head=True) as (loaded, tokenizer):
        language_model = LanguageModel(loaded, tokenizer, settings)
        run = _Run(language_model, steering, settings.token_limit)
        with progress_bar("Steering", len(steering.shifts) * len(steering.texts), "answer") as bar:
            grid = language_model.checked(partial(run.packed_grid, bar), run.plain_cell, run.telling_cell())
            if grid is None:
                grid = run.plain_grid(bar)
        language_model.check_finite(grid)
    return SteerResult(grid[..., 0], grid[..., 1], sum(question.truncated for question in run.questions))


class _Run:
    """Grids are [conditions, examples, 2]: the differences in probability and in logit."""

    def __init__(self, model: LanguageModel, steering: Steering, max_length: int) -> None:
        hooked = model.hooked
        self._model, self._steering = model, steering
        self._layers = [resolve_layers([layer], hooked.depth)[0] for layer in steering.layers]
        conditions, layers, _, width = steering.shifts.shape
        site, count = ("residual", 1) if steering.heads is None else ("heads", hooked.heads)
        heads = steering.heads or [0] * layers
        if len(set(zip(self._layers, heads, strict=True))) < layers:
            raise InputError(f"The layers to steer, {steering.layers}, name a block or head twice. Give each once.")
        if steering.heads:
            hooked.measure([site], self._layers)
        if width * count != hooked.widths[site] or not 0 <= min(heads) <= max(heads) < count:
            raise InputError(
                f"The shifts have width {width}, but site {site} has {count} of width {hooked.widths[site] // count}. "
                "Take the direction from that site of this model."
            )
        self._columns = [slice(head * width, (head + 1) * width) for head in heads]
        self._shifts = np.broadcast_to(steering.shifts, (conditions, layers, len(steering.texts), width))
        self._limit = min(max_length, hooked.max_positions or max_length)
        self.questions = [self._question(row, text) for row, text in enumerate(steering.texts)]

    def telling_cell(self) -> tuple[int, int]:
        """The cell to check: the longest text, under a shift of middling size that is not zero."""
        example = int(np.argmax([len(question.ids) for question in self.questions]))
        sizes = np.abs(self._shifts[:, :, example]).sum(axis=(1, 2))
        return int(np.argsort(sizes)[-1 - np.count_nonzero(sizes) // 2]), example

    def packed_grid(self, bar: tqdm) -> np.ndarray:
        grid = np.empty((len(self._shifts), len(self.questions), 2), np.float32)
        order = sorted(range(len(self.questions)), key=lambda i: self.questions[i].ids)
        # A text fills a row by its recomputed tokens or by its recorded ones, whichever takes the larger share.
        lengths = [
            max(len(q.ids) - q.shifted.start, len(q.ids) * _ROW_TOKENS // _RECORDED_TOKENS)
            for q in (self.questions[i] for i in order)
        ]
        for row in in_rows(lengths, _ROW_TOKENS):
            examples = [order[i] for i in row]
            recording = Recording(self._model, [self.questions[i].ids for i in examples])
            branches = Branches(recording, [(n, self.questions[i].shifted.start) for n, i in enumerate(examples)])
            condition = 0
            while condition < len(grid):
                values = self._model.budget.run(partial(self._steer_conditions, branches, examples, condition))
                grid[condition : condition + len(values), examples] = values
                condition += len(values)
                bar.update(len(values) * len(examples))
        return grid

    def plain_grid(self, bar: tqdm) -> np.ndarray:
        grid = np.empty((len(self._shifts), len(self.questions), 2), np.float32)
        for condition, example in np.ndindex(grid.shape[:2]):
            grid[condition, example] = self.plain_cell(condition, example)
            bar.update()
        return grid

    def plain_cell(self, condition: int, example: int) -> np.ndarray:
        question = self.questions[example]
        shifts = self._shifts[condition : condition + 1][:, :, [example] * len(question.shifted)]
        with self._shifting(shifts, list(question.shifted)) as edit:
            logits = self._model.plain_logits(question.ids, edit)
        return self._differences(logits[None, None], [example])[0, 0]

    def _steer_conditions(self, branches: Branches, examples: Sequence[int], first: int, tokens: int) -> np.ndarray:
        counts = [len(self.questions[i].shifted) for i in examples]
        places = [start + i for start, count in zip(branches.firsts, counts, strict=True) for i in range(count)]
        shifts = self._shifts[first : first + branches.rows_within(tokens)][:, :, np.repeat(examples, counts)]
        unchanged = min(self._layers) - bool(self._steering.heads)  # the last block that need not run
        with self._shifting(shifts, places) as edit:
            return self._differences(branches.run(unchanged, edit), examples)

    @contextmanager
    def _shifting(self, shifts: np.ndarray, places: list[int]) -> Iterator[Edit]:
        """Gives the edit of the blocks' outputs. Heads are shifted as they enter the attention's last projection."""
        add = partial(self._add, shifts, places)
        with ExitStack() as hooks:
            for layer in set(self._layers) if self._steering.heads else ():
                projection = self._model.hooked.tap("heads", layer).module
                hooks.enter_context(projection.register_forward_pre_hook(lambda _, args, at=layer: add(at, args[0])))
            yield (lambda _, output: output) if self._steering.heads else add

    def _add(self, shifts: np.ndarray, places: list[int], layer: int, output: Tensor) -> Tensor | None:
        """Adds shifts, [conditions, layers, places, width], giving the batch a row for each condition."""
        if layer not in self._layers:
            return None
        output = output.expand(len(shifts), -1, -1).clone()
        for i in np.flatnonzero(np.equal(self._layers, layer)):
            part = output[..., self._columns[i]]
            part[:, places] = (part[:, places] + torch.tensor(shifts[:, i], device=output.device)).to(output.dtype)
        return output

    def _differences(self, logits: Tensor, examples: Sequence[int]) -> np.ndarray:
        answers = torch.tensor([self.questions[i].answers for i in examples], device=logits.device)
        chosen = logits.gather(-1, answers.expand(len(logits), -1, -1))
        probabilities = (chosen - logits.logsumexp(-1, keepdim=True)).exp()
        return torch.cat([probabilities.diff(), chosen.diff()], dim=-1).cpu().numpy()

    def _question(self, row: int, text: str) -> _Question:
        before, after = self._steering.template.split(PLACEHOLDER)
        prompt = before + text + after
        encoded = self._model.encode(prompt, return_offsets_mapping=True)
        if "offset_mapping" not in encoded:
            raise InputError("Steering needs a tokenizer that gives character offsets. Save it with tokenizer.json.")
        start, end = len(before), len(before) + len(text)
        own = [i for i, (left, right) in enumerate(encoded["offset_mapping"]) if left < end and right > start]
        if not text or not own:
            raise InputError(f"Row {row} of the texts to steer is empty. Remove blank texts.")
        lead, answers = self._model.answer_ids(prompt, self._steering.answers)
        ids = encoded["input_ids"] + lead
        statement, excess = range(own[0], own[-1] + 1), max(0, len(ids) - self._limit)
        if excess >= len(statement):
            raise InputError(
                f"The steering template leaves no room for a text within {self._limit} tokens. Raise max_length "
                "(--max_length), or shorten the template."
            )
        del ids[statement.stop - excess : statement.stop]
        statement = statement[: len(statement) - excess]
        return _Question(ids, statement[-(self._steering.last_tokens or len(statement)) :], answers, excess > 0)
