"""Activations of images or clips. Threads decode and prepare the next few while the model runs."""

import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import islice, takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parametrize

from extract.batch_size import TokenBudget, tolerance
from extract.embedder import CheckedInputs, OnProgress, Vectors
from extract.hashing import weights_sample
from extract.kernels import bfloat16_products, fast_products
from extract.processors import ClipProcessor, ImageProcessor, Prepared
from extract.quantized import rounds_inputs
from extract.towers import Tower
from probing_jax.activations.extraction import Extraction, Output, position_of
from probing_jax.activations.inputs import Input
from probing_jax.activations.writer import rows_of
from probing_jax.data.media.examples import THREADS, Media
from probing_jax.errors import InputError
from probing_jax.support.phrases import listing

_TOKENS = {"cpu": 1200, "accelerator": 16384}  # In a batch. A CPU is fastest while a layer stays in its cache.
_AHEAD = {"cpu": 16, "accelerator": 128}  # Inputs that are prepared beyond the batch.
_LEAST_FILLED = 0.8  # Of a batch's longest waveform.


class MediaReader:
    """An `Embedder` over a loaded model of images or clips."""

    method = "sorted"

    def __init__(self, model: Any, processor: Any, settings: Extraction, name: str, is_named: bool) -> None:
        self._tower = tower = Tower(model)
        self._name = name
        self._processor: ImageProcessor | ClipProcessor = (
            ImageProcessor(processor, tower)
            if tower.family.kind == "image"
            else ClipProcessor(processor, tower, settings)
        )
        self._layers = {site: sorted(settings.layers_at(site, tower.depth)) for site in settings.sites}
        tower.measure_on(self._processor.sample, self._layers)
        special = len(tower.special_tokens) if settings.skip_special else 0
        self._skipped = max(special, int(settings.skip_first))
        hardware, is_mixed = "cpu" if tower.device.type == "cpu" else "accelerator", settings.dtype == "mixed"
        self._budget, self._ahead = TokenBudget(settings.batch_tokens or _TOKENS[hardware]), _AHEAD[hardware]
        self._mixed_blocks = torch.nn.ModuleList(tower.blocks[1:] if is_mixed else [])
        self._tolerance = tolerance(torch.bfloat16 if is_mixed else tower.dtype, rounds_inputs(model))
        self._padding_was_checked = False
        self._common = {
            "depth": tower.depth,
            "dtype": "mixed" if is_mixed else str(tower.dtype).removeprefix("torch."),
            "max_length": self._processor.limit,
            "weights": weights_sample(tower.stack),
            "origin": None if is_named or settings.untrained is not None else "",
        }

    def start(self, inputs: Sequence[Input], outputs: Sequence[Output]) -> CheckedInputs:
        positions = [position_of(pooling) or 0 for _, pooling in outputs]
        least = self._skipped + max(position + 1 if position >= 0 else -position for position in positions)
        if short := [each.name for each in _media(inputs) if self._processor.count(each) < least]:
            raise InputError(
                f"The pooling needs {least} of the patches or frames of {self._name}, and these give fewer: "
                f"{listing(short)}. Remove short clips, or choose another pooling (--pooling)."
            )
        tokens = {}
        if any(pooling == "none" for _, pooling in outputs):
            for each, media in zip(inputs, _media(inputs), strict=True):
                tokens.update(dict.fromkeys(each.rows[0], self._processor.tokens(media)[self._skipped :]))
        # Clips of a length share a shard, and so a batch. Running out of memory comes early.
        ordered = sorted(inputs, key=lambda each: -self._processor.count(*_media([each])))
        return CheckedInputs(ordered, [each.rows[0] for each in inputs], tokens)

    def describe(self, output: Output, first: Input) -> dict[str, Any]:
        site, tower = output[0], self._tower
        heads = tower.heads if site == "heads" else None
        widths = [tower.layer_widths[site].get(layer, tower.widths[site]) for layer in self._layers[site]]
        return self._common | {
            "layers": self._layers[site],
            "width": tower.widths[site] // (heads or 1),
            "widths": widths if set(widths) != {tower.widths[site]} else None,
            "heads": heads,
            "unit": tower.family.kind,
        }

    def read(
        self, inputs: Sequence[Input], outputs: Sequence[Output], progress: OnProgress
    ) -> tuple[Vectors, list[bool]]:
        media = _media(inputs)
        tokens = np.cumsum([0, *(self._processor.count(each) - self._skipped for each in media)])
        bounds = {pooling: tokens if pooling == "none" else np.arange(len(media) + 1) for _, pooling in outputs}
        vectors = {
            (site, pooling): np.zeros((len(self._layers[site]), bounds[pooling][-1], self._tower.widths[site]), "f4")
            for site, pooling in outputs
        }
        truncated: list[bool] = []
        waiting: list[Prepared] = []
        with (
            ThreadPoolExecutor(THREADS) as pool,
            bfloat16_products(self._mixed_blocks),
            fast_products(self._tower.stack),
            parametrize.cached(),  # Or wav2vec2 would normalise its largest convolution's weight in every pass.
        ):
            source = _prefetched(lambda each: pool.submit(self._processor, each), media, self._ahead)
            while len(truncated) < len(media):
                batch, part = self._budget.run(partial(self._next_batch, waiting, source, outputs))
                del waiting[: len(batch)]
                examples = range(len(truncated), len(truncated) + len(batch))
                for output, layers in part.items():
                    rows = rows_of(bounds[output[1]], examples)
                    for position, values in enumerate(layers):
                        vectors[output][position, rows, : values.shape[1]] = values.cpu().numpy()
                truncated += [each.truncated for each in batch]
                progress(len(batch))
        return vectors, truncated

    def _next_batch(
        self, waiting: list[Prepared], source: Iterator[Prepared], outputs: Sequence[Output], tokens: int
    ) -> tuple[list[Prepared], dict[Output, list[Tensor]]]:
        """Runs the first few of `waiting`, which it tops up from `source`, and returns them with their vectors."""
        if not waiting:
            waiting.append(next(source))
        first = waiting[0]
        size = 1 if self.method == "single" else max(tokens // first.load, 1)
        waiting += islice(source, max(size - len(waiting), 0))
        batch = list(takewhile(partial(_go_together, first), waiting[:size]))
        part = self._pooled(batch, outputs)
        if not self._padding_was_checked and batch[-1].frames != first.frames and first.values.ndim == 1:
            if not self._agrees(part, self._pooled(batch[-1:], outputs)):
                warnings.warn("Padding changes this model's output, so clips run one at a time.", stacklevel=2)
                self.method = "single"
                return self._next_batch(waiting, source, outputs, tokens)
            self._padding_was_checked = True
        return batch, part

    def _pooled(self, batch: Sequence[Prepared], outputs: Sequence[Output]) -> dict[Output, list[Tensor]]:
        """For each output, each layer's [rows, width] in float32. The stages of a model differ in width."""
        found: dict[Output, list[Tensor]] = {output: [] for output in outputs}

        def visit(site: str, layer: int, tokens: Tensor) -> None:
            for pooling in (pooling for own, pooling in outputs if own == site):
                is_coarse = self._tower.staged and pooling not in ("mean", "max")
                kept = self._tower.on_last_grid(tokens) if is_coarse else tokens
                own = [values[self._skipped : each.frames] for values, each in zip(kept, batch, strict=True)]
                found[site, pooling].append(torch.cat([_pool(values.float(), pooling) for values in own]))

        is_windowed = batch[0].values.ndim == 2  # Most of Whisper's tokens are padding.
        read = max(each.frames or 0 for each in batch) if is_windowed else None
        if all(pooling == "first" for _, pooling in outputs) and not self._tower.staged:
            read = self._skipped + 1
        wanted = {site: set(self._layers[site]) for site, _ in outputs}
        self._tower.run([each.values for each in batch], wanted, visit, read)
        return found

    def _agrees(self, together: dict[Output, list[Tensor]], last_alone: dict[Output, list[Tensor]]) -> bool:
        for output, layers in last_alone.items():
            for batched, expected in zip(together[output], layers, strict=True):
                if (batched[-len(expected) :] - expected).norm() > self._tolerance * expected.norm():
                    return False
        return True


def _media(inputs: Sequence[Input]) -> list[Media]:
    return [each.media for each in inputs if each.media]


def _go_together(first: Prepared, other: Prepared) -> bool:
    """Only waveforms are padded, and not by much."""
    if first.values.ndim == 1:
        return other.load >= _LEAST_FILLED * first.load
    return other.values.shape == first.values.shape


def _pool(tokens: Tensor, pooling: str) -> Tensor:
    """From [tokens, width] to [1, width], unless all are kept."""
    if (position := position_of(pooling)) is not None:
        return tokens[position][None]
    if pooling == "none":
        return tokens
    return tokens.mean(0, keepdim=True) if pooling == "mean" else tokens.amax(0, keepdim=True)


def _prefetched(submit: Callable[[Media], Future], media: Sequence[Media], ahead: int) -> Iterator[Prepared]:
    """In order, with no more than `ahead` under way or waiting."""
    pending = deque(map(submit, media[:ahead]))
    for each in media[ahead:]:
        pending.append(submit(each))
        yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
