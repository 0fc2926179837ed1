"""Activations of a local model, by the fastest method that agrees with running each text alone.

packed: texts form a prefix tree with no padding, cut into passes that hand on the prefix they share.
sorted: batches of similar length, padded on the right.
single: one text at a time.
"""

import math
import traceback
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from extract.attention import follows_tree_mask
from extract.autoencoder import PLAIN_TEXT, Latents
from extract.batch_size import TokenBudget, tolerance
from extract.chat import printed_date, unknown_options
from extract.embedder import CheckedInputs, OnProgress, Vectors
from extract.hashing import weights_sample
from extract.hooked_model import HookedModel
from extract.input_checks import check_inputs
from extract.kernels import bfloat16_products, fast_products
from extract.loading import looks_ahead
from extract.mixed_blocks import mixed_blocks
from extract.passes import PackedPasses, padded_pass
from extract.pooling import Pooler, Readout
from extract.prefix_tree import shared_length
from extract.prompts import Prompt, PromptTokenizer
from extract.quantized import rounds_inputs
from extract.sentence_embedding import SentenceEmbedding
from probing_jax.activations.extraction import Extraction, Output, position_of
from probing_jax.activations.inputs import Input
from probing_jax.activations.writer import rows_of
from probing_jax.errors import InputError
from probing_jax.models.defaults import is_encoder
from probing_jax.models.locate import locate
from probing_jax.models.sentence_modules import sentence_modules
from probing_jax.support.phrases import listing

_TOKENS = {"cpu": {"packed": 1024, "sorted": 512}, "accelerator": {"packed": 8192, "sorted": 16384}}
# Among many texts, sorting leaves little padding. On an accelerator, packing pays for its copies by sharing this much.
_MANY_TEXTS, _LEAST_SHARED = 256, 0.15
_SAMPLED_TEXTS, _SAMPLED_TOKENS = 32, 64  # and of each text, on which an autoencoder's reconstruction is measured


class Reader:
    """An `Embedder` over a loaded model."""

    def __init__(self, model: Any, tokenizer: Any, settings: Extraction, name: str, is_named: bool) -> None:
        self._hooked = hooked = HookedModel(model, settings.blocks)
        self._tokenizer, self._settings, self._name = tokenizer, settings, name
        self._prompt_tokenizer = PromptTokenizer(tokenizer, settings, hooked.max_positions)
        self._mixed = settings.dtype == "mixed"
        self._common = {
            "depth": hooked.depth,
            "dtype": "mixed" if self._mixed else str(hooked.dtype).removeprefix("torch."),
            "max_length": self._prompt_tokenizer.max_length,
            "weights": weights_sample(model),
            "origin": None if is_named or settings.untrained is not None else "",
        }
        sources = {"output": "final", "sae": str(settings.sae[0].site) if settings.sae else ""}
        self._layers = {site: self._measure(sources.get(site, site)) for site in settings.sites}
        self._readouts: dict[str, Readout] = {}
        if "output" in settings.sites:
            modules = sentence_modules(locate(name, settings.revision if is_named else None))
            self._readouts["output"] = SentenceEmbedding(modules, tokenizer, hooked.widths["final"])
        self._latents = None
        if "sae" in settings.sites:
            self._readouts["sae"] = self._latents = Latents(settings, self._layers["sae"], hooked)
            self._layers[sources["sae"]] = self._layers["sae"]
        self._tolerance = tolerance(torch.bfloat16 if self._mixed else hooked.dtype, rounds_inputs(model))
        self._trusted = (
            ["packed", "sorted", "single"] if settings.pack and follows_tree_mask(hooked) else ["sorted", "single"]
        )
        self.method = self._trusted[0]  # the latest used
        self._hardware = "cpu" if hooked.device.type == "cpu" else "accelerator"
        self._budgets = {
            name: TokenBudget(settings.batch_tokens or size) for name, size in _TOKENS[self._hardware].items()
        }
        self._budgets["single"] = TokenBudget(1)
        # LongRoPE takes other frequencies for a whole pass once a text in it is longer than this.
        rope = getattr(hooked.config, "rope_parameters", None) or {}
        self._short = rope.get("original_max_position_embeddings", 0) if rope.get("rope_type") == "longrope" else 0
        self._checked_length: dict[str, int] = {}

    def start(self, inputs: Sequence[Input], outputs: Sequence[Output]) -> CheckedInputs:
        self._checked_length.clear()
        found = check_inputs(self._prompt_tokenizer, inputs, [pooling for _, pooling in outputs])
        if self._latents and any(site == "sae" for site, _ in outputs):
            sample = self._prompts(found.inputs[:: math.ceil(len(found.inputs) / _SAMPLED_TEXTS)])
            self._latents.check(*(self._ordinary_tokens(self._latents.site, each) for each in (sample, [self._plain])))
        return found

    def describe(self, output: Output, first: Input) -> dict[str, Any]:
        (site, pooling), settings, hooked = output, self._settings, self._hooked
        heads, lacking, position = hooked.heads if site == "heads" else None, hooked.lacking(site), position_of(pooling)
        (prompt,) = self._prompts([first])
        token = None if position is None else self._tokenizer.decode([prompt.ids[prompt.selections[0][position]]])
        latents = self._latents if site == "sae" else None
        is_chat = settings.chat or not isinstance(first.text, str)
        notes = unknown_options(self._tokenizer, settings.chat_options)
        if lacking and settings.layers == "all":
            notes.append(f"Blocks {listing(lacking)} of {self._name} have no site {site}, and are left out.")
        if latents and position is None and 0 in prompt.selections[0]:
            notes += latents.first_token_notes(self._tokens(latents.site, [self._plain]))
        sees_all = is_encoder(hooked.stack.config.to_dict()) or looks_ahead(hooked.stack)
        if position == 0 and not (sees_all or first.spans or settings.role):
            notes.append(
                f"{self._name} is causal, so its first token sees no other: with first pooling, all texts that start "
                "with the same token, such as a BOS, have identical vectors. Set pooling (--pooling) to last or mean."
            )
        return self._common | {
            "layers": self._layers[site],
            "width": self._width(site) // (heads or 1),
            "heads": heads,
            "lacking": lacking,
            "pooled_token": token,
            "chat_date": printed_date(self._tokenizer, settings.chat_options) if is_chat else None,
            "notes": notes + (latents.notes if latents else []),
            "reconstructed": latents.shares if latents else (),
        }

    def read(
        self, inputs: Sequence[Input], outputs: Sequence[Output], progress: OnProgress
    ) -> tuple[Vectors, list[bool]]:
        prompts = self._prompts(inputs)
        if self._latents:  # the self-check compares what they are made from, since rounding can switch a latent off
            sources = ((self._latents.site, pooling) for site, pooling in outputs if site == "sae")
            outputs = list(dict.fromkeys([*outputs, *sources]))
        with bfloat16_products(self._mixed_blocks):
            vectors = self._checked_run(prompts, outputs, progress)
        return vectors, [prompt.truncated for prompt in prompts for _ in prompt.selections]

    @cached_property
    def _plain(self) -> Prompt:
        ids = self._tokenizer(PLAIN_TEXT, verbose=False)["input_ids"][: self._prompt_tokenizer.max_length]
        return Prompt(ids, None, [list(range(len(ids)))], False, [])

    @cached_property
    def _mixed_blocks(self) -> torch.nn.ModuleList:
        return mixed_blocks(self._hooked, self._tokenizer) if self._mixed else torch.nn.ModuleList()

    def _checked_run(self, prompts: Sequence[Prompt], outputs: Sequence[Output], progress: OnProgress) -> Vectors:
        self.method = self._choose_method(prompts)
        while self.method != "single":
            try:
                with fast_products(self._hooked.stack):
                    vectors = self._run(self.method, prompts, outputs, progress)
            except Exception as error:
                if _is_ours(error):
                    raise
                problem: str | None = f"failed ({error!r})"  # a fault of the model will show again on the plain path
            else:
                self._redo_non_finite(prompts, vectors)
                problem = self._disagreement(prompts, vectors)
            if not problem:
                return vectors
            self._trusted.remove(failed := self.method)
            self.method, progress = self._trusted[0], lambda _: None
            warnings.warn(f"The {failed} method {problem}; falling back to the slower {self.method}.", stacklevel=2)
        return self._run("single", prompts, outputs, progress)

    def _measure(self, site: str) -> list[int]:
        """Under "all", the layers are those that have the site, such as a router."""
        hooked, layers = self._hooked, sorted(self._settings.layers_at(site, self._hooked.depth))
        lacking = hooked.lacking(site)
        if self._settings.layers == "all" and len(lacking) < self._hooked.depth:
            layers = [layer for layer in layers if layer not in lacking]
        hooked.measure([site], layers)
        return layers

    def _ordinary_tokens(self, site: str, prompts: Sequence[Prompt]) -> np.ndarray:
        """[layers, tokens, width] of some that are read. Autoencoders are not trained on first and special ones."""
        special, sampled = set(self._tokenizer.all_special_ids), []
        for prompt in prompts:
            places = sorted({i for each in prompt.selections for i in each if i and prompt.ids[i] not in special})
            if places:
                step = 1 if len(prompts) == 1 else math.ceil(len(places) / _SAMPLED_TOKENS)
                sampled.append(replace(prompt, selections=[places[::step]]))
        return self._tokens(site, sampled)

    def _tokens(self, site: str, prompts: Sequence[Prompt]) -> np.ndarray:
        return self._run("single", prompts, [(site, "none")], lambda _: None)[site, "none"]

    def _width(self, site: str) -> int:
        return self._readouts[site].width if site in self._readouts else self._hooked.widths[site]

    def _choose_method(self, prompts: Sequence[Prompt]) -> str:
        if self._hardware != "cpu" and self._trusted[:2] == ["packed", "sorted"] and len(prompts) >= _MANY_TEXTS:
            sequences = sorted(prompt.ids for prompt in prompts)
            if sum(map(shared_length, sequences, sequences[1:])) < _LEAST_SHARED * sum(map(len, sequences)):
                return "sorted"
        return self._trusted[0]

    def _prompts(self, inputs: Sequence[Input]) -> list[Prompt]:
        prompts = self._prompt_tokenizer(inputs)
        for each, prompt in zip(inputs, prompts, strict=True):
            if max(prompt.ids) >= (known := self._hooked.vocabulary):
                raise InputError(
                    f"The text {each.text!r:.80} has token {max(prompt.ids)}, but the model knows only {known} tokens. "
                    "Use the tokenizer that belongs to the model."
                )
        return prompts

    def _redo_non_finite(self, prompts: Sequence[Prompt], vectors: Vectors) -> None:
        """A NaN gets through a mask to every text in its pass. Run alone, only the text at fault keeps it."""
        faulty: set[int] = set()
        for (_, pooling), x in vectors.items():
            finite = np.logical_and.reduceat(np.isfinite(x).all(axis=(0, 2)), _bounds(prompts, pooling)[:-1])
            faulty.update(np.flatnonzero(~finite).tolist())
        if rows := sorted(faulty):
            for output, alone in self._alone(prompts, rows, vectors).items():
                vectors[output][:, rows_of(_bounds(prompts, output[1]), rows)] = alone

    def _alone(self, prompts: Sequence[Prompt], rows: Sequence[int], vectors: Vectors) -> Vectors:
        return self._run("single", [prompts[row] for row in rows], list(vectors), lambda _: None)

    def _disagreement(self, prompts: Sequence[Prompt], vectors: Vectors) -> str | None:
        """Compares with the plain path: a few texts of the first shard, and later any that is the longest so far."""
        lengths = [len(prompt.ids) for prompt in prompts]
        if max(lengths) <= self._checked_length.get(self.method, 0):
            return None
        rows = [int(np.argmax(lengths))]
        if self.method not in self._checked_length:
            rows = sorted({*rows, int(np.argmin(lengths)), len(prompts) // 2, len(prompts) - 1})
        for output, expected in self._alone(prompts, rows, vectors).items():
            if output[0] == "sae" or not np.isfinite(expected).all():
                continue  # what is not finite is the model's own fault, which the caller reports
            size = np.linalg.norm(expected.astype(float), axis=-1).clip(1e-12)
            bounds = _bounds(prompts, output[1])
            errors = np.linalg.norm(vectors[output][:, rows_of(bounds, rows)] - expected.astype(float), axis=-1) / size
            # A text's mean, since among its many tokens rounding alone will take one far.
            texts = np.split(errors, np.cumsum(np.diff(bounds)[rows])[:-1], axis=1)
            error = np.max([each.mean(1) for each in texts])
            if not error <= self._tolerance:
                return f"differs from one text at a time by a relative {error:.1e}"
        self._checked_length[self.method] = max(lengths)
        return None

    def _run(self, method: str, prompts: Sequence[Prompt], outputs: Sequence[Output], progress: OnProgress) -> Vectors:
        readouts = self._readouts
        wanted = {readouts[site].site if site in readouts else site: set(self._layers[site]) for site, _ in outputs}
        pooling_of = partial(Pooler, outputs=outputs, device=self._hooked.device, readouts=readouts)
        bounds = {pooling: _bounds(prompts, pooling) for _, pooling in outputs}
        vectors = {
            (site, pooling): np.empty((len(self._layers[site]), bounds[pooling][-1], self._width(site)), np.float32)
            for site, pooling in outputs
        }
        for is_long in (False, True):
            order = [i for i, prompt in enumerate(prompts) if (len(prompt.ids) > self._short) == is_long]
            if method == "packed":
                order.sort(key=lambda i: prompts[i].ids)
                step: Any = PackedPasses(self._hooked, wanted, pooling_of)
            else:
                order.sort(key=lambda i: -len(prompts[i].ids))  # running out of memory comes early
                step = partial(padded_pass, self._hooked, wanted, pooling_of)
            while order:
                count, part = self._budgets[method].run(partial(step, [prompts[i] for i in order]))
                for output in outputs:
                    vectors[output][:, rows_of(bounds[output[1]], order[:count])] = part[output]
                order = order[count:]
                progress(count)
        return vectors


def _bounds(prompts: Sequence[Prompt], pooling: str) -> np.ndarray:
    """Where each prompt's rows start among the vectors, and where the last one's end."""
    counts = (sum(map(len, p.selections)) if pooling == "none" else len(p.selections) for p in prompts)
    return np.cumsum([0, *counts])


def _is_ours(error: Exception) -> bool:
    """Bad input or a bug in this package; not a model's own error, nor a RuntimeError about its tensors' shapes."""
    source = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    return source.parent == Path(__file__).parent and not isinstance(error, RuntimeError)
