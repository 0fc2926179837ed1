"""Pooled activations of a local model, by the fastest method that agrees with running each text alone.

packed: texts form a prefix tree with no padding, cut into passes that hand on the prefix they share.
sorted: batches of similar length, padded on the right.
single: one text at a time.
"""

import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from extract.anatomy import Anatomy
from extract.attention import Prefix, TreeAttention
from extract.budget import Budget, tolerance
from extract.kernels import fast_products, only_at
from extract.masks import follows_tree_mask
from extract.pooling import Pooler
from extract.prompts import Prompt, Prompter
from extract.source import Progress, Vectors, refuse_empty
from extract.tree import grow, shared_length
from probing_jax.activations.extraction import BLOCK_SITES, Extraction, Output
from probing_jax.errors import InputError

_TOKENS = {"cpu": {"packed": 1024, "sorted": 512}, "accelerator": {"packed": 8192, "sorted": 16384}}
# Among many texts, sorting leaves little padding. On an accelerator, packing pays for its copies by sharing this much.
_MANY_TEXTS, _LEAST_SHARED = 256, 0.15

Step = Callable[[Sequence[Prompt], int], tuple[int, Vectors]]
"""Runs as many leading prompts as fit in a number of tokens, and returns their count and vectors."""


class Reader:
    """A `Source` over a loaded model."""

    def __init__(self, model: Any, tokenizer: Any, settings: Extraction) -> None:
        self._anatomy = anatomy = Anatomy(model, settings.blocks)
        self._tokenizer, self._settings = tokenizer, settings
        self._prompter = Prompter(tokenizer, settings, anatomy.max_positions)
        self.depth, self.max_length = anatomy.depth, self._prompter.max_length
        self.dtype = str(anatomy.dtype).removeprefix("torch.")
        self._layers = {site: sorted(settings.layers_at(site, self.depth)) for site in settings.sites}
        anatomy.measure(settings.sites, {i for site in BLOCK_SITES for i in self._layers.get(site, ())})
        self._causal = follows_tree_mask(anatomy)
        self._trusted = ["packed", "sorted", "single"] if settings.pack and self._causal else ["sorted", "single"]
        self.method = self._trusted[0]  # the latest used
        self._hardware = "cpu" if anatomy.device.type == "cpu" else "accelerator"
        self._budgets = {name: Budget(settings.batch_tokens or size) for name, size in _TOKENS[self._hardware].items()}
        self._budgets["single"] = Budget(1)
        # LongRoPE takes other frequencies for a whole pass once a text in it is longer than this.
        rope = getattr(anatomy.config, "rope_parameters", None) or {}
        self._short = rope.get("original_max_position_embeddings", 0) if rope.get("rope_type") == "longrope" else 0
        self._checked_length: dict[str, int] = {}

    def start(self, texts: Sequence[str]) -> None:
        self._checked_length.clear()
        for row, text in enumerate(texts):
            if not text.strip() and not self._prompter([text])[0].ids:
                raise refuse_empty(row)

    def width(self, site: str) -> int:
        return self._anatomy.widths[site]

    def pooled_token(self, text: str, pooling: str) -> str | None:
        if pooling not in ("first", "last"):
            return None
        prompt = self._prompts([text])[0]
        return self._tokenizer.decode([prompt.ids[prompt.pooled[-1 if pooling == "last" else 0]]])

    def read(self, texts: Sequence[str], outputs: Sequence[Output], progress: Progress) -> tuple[Vectors, list[bool]]:
        prompts = self._prompts(texts)
        self.method = self._choose_method(prompts)
        while self.method != "single":
            try:
                with fast_products(self._anatomy.stack):
                    vectors = self._run(self.method, prompts, outputs, progress)
            except Exception as error:
                if _is_ours(error):
                    raise
                problem: str | None = f"failed ({error!r})"  # a fault of the model will show again on the plain path
            else:
                self._redo_non_finite(prompts, vectors)
                problem = self._disagreement(prompts, vectors)
            if not problem:
                break
            self._trusted.remove(failed := self.method)
            self.method, progress = self._trusted[0], _no_progress
            warnings.warn(f"The {failed} method {problem}; falling back to the slower {self.method}.", stacklevel=2)
        else:
            vectors = self._run("single", prompts, outputs, progress)
        return vectors, [prompt.truncated for prompt in prompts]

    def _choose_method(self, prompts: Sequence[Prompt]) -> str:
        if self._hardware != "cpu" and self._trusted[:2] == ["packed", "sorted"] and len(prompts) >= _MANY_TEXTS:
            sequences = sorted(prompt.ids for prompt in prompts)
            if sum(map(shared_length, sequences, sequences[1:])) < _LEAST_SHARED * sum(map(len, sequences)):
                return "sorted"
        return self._trusted[0]

    def _prompts(self, texts: Sequence[str]) -> list[Prompt]:
        prompts = self._prompter(texts)
        known = self._anatomy.stack.get_input_embeddings().weight.shape[0]
        for text, prompt in zip(texts, prompts, strict=True):
            if not prompt.ids:
                raise InputError(f"The text {text[:80]!r} has no tokens. Remove it.")
            if max(prompt.ids) >= known:
                raise InputError(
                    f"The text {text[:80]!r} has token {max(prompt.ids)}, but the model knows only {known} tokens. "
                    "Use the tokenizer that belongs to the model."
                )
        return prompts

    def _redo_non_finite(self, prompts: Sequence[Prompt], vectors: Vectors) -> None:
        """A NaN gets through a mask to every text in its pass. Run alone, only the text at fault keeps it."""
        finite = np.logical_and.reduce([np.isfinite(x).all(axis=(0, 2)) for x in vectors.values()])
        if rows := np.flatnonzero(~finite).tolist():
            for output, alone in self._alone(prompts, rows, vectors).items():
                vectors[output][:, rows] = alone

    def _alone(self, prompts: Sequence[Prompt], rows: Sequence[int], vectors: Vectors) -> Vectors:
        return self._run("single", [prompts[row] for row in rows], list(vectors), _no_progress)

    def _disagreement(self, prompts: Sequence[Prompt], vectors: Vectors) -> str | None:
        """Compares with the plain path: a few texts of the first shard, and later any that is the longest so far."""
        lengths = [len(prompt.ids) for prompt in prompts]
        if max(lengths) <= self._checked_length.get(self.method, 0):
            return None
        rows = [int(np.argmax(lengths))]
        if self.method not in self._checked_length:
            rows = sorted({*rows, int(np.argmin(lengths)), len(prompts) // 2, len(prompts) - 1})
        for output, expected in self._alone(prompts, rows, vectors).items():
            if not np.isfinite(expected).all():
                continue  # the model's own fault, which the caller reports
            size = np.linalg.norm(expected.astype(float), axis=-1).clip(1e-12)
            error = (np.linalg.norm(vectors[output][:, rows].astype(float) - expected, axis=-1) / size).max()
            if not error <= tolerance(self._anatomy.dtype):
                return f"differs from one text at a time by a relative {error:.1e}"
        self._checked_length[self.method] = max(lengths)
        return None

    def _run(self, method: str, prompts: Sequence[Prompt], outputs: Sequence[Output], progress: Progress) -> Vectors:
        wanted = {site: set(self._layers[site]) for site, _ in outputs}
        vectors = {o: np.empty((len(wanted[o[0]]), len(prompts), self.width(o[0])), np.float32) for o in outputs}
        for is_long in (False, True):
            order = [i for i, prompt in enumerate(prompts) if (len(prompt.ids) > self._short) == is_long]
            step: Step
            if method == "packed":
                order.sort(key=lambda i: prompts[i].ids)
                step = _PackedPasses(self._anatomy, wanted, outputs)
            else:
                order.sort(key=lambda i: -len(prompts[i].ids))  # running out of memory comes early
                step = partial(self._padded_pass, wanted, outputs)
            while order:
                count, part = self._budgets[method].run(partial(step, [prompts[i] for i in order]))
                for output in outputs:
                    vectors[output][:, order[:count]] = part[output]
                order = order[count:]
                progress(count)
        return vectors

    def _padded_pass(
        self, wanted: dict[str, set[int]], outputs: Sequence[Output], prompts: Sequence[Prompt], tokens: int
    ) -> tuple[int, Vectors]:
        length = len(prompts[0].ids)
        batch = [prompt for prompt in prompts[: max(1, tokens // length)] if 2 * len(prompt.ids) >= length]

        def padded(rows: Sequence[Any], filler: int = 0) -> Tensor:
            return torch.tensor([[*row, *[filler] * (length - len(row))] for row in rows], device=self._anatomy.device)

        inputs = {
            "input_ids": padded([prompt.ids for prompt in batch], self._pad_id()),
            "attention_mask": padded([[1] * len(prompt.ids) for prompt in batch]),
        }
        if batch[0].types and not self._causal:
            inputs["token_type_ids"] = padded([prompt.types for prompt in batch])
        members = [[row * length + i for i in prompt.pooled] for row, prompt in enumerate(batch)]
        pooler = Pooler(members, outputs, self._anatomy.device)
        self._anatomy.read(inputs, wanted, lambda site, _, hidden: pooler.add(site, hidden.flatten(0, 1)))
        return len(batch), pooler.vectors()

    def _pad_id(self) -> int:
        pad = getattr(self._anatomy.config, "pad_token_id", 0) or 0
        return pad if pad in range(self._anatomy.stack.get_input_embeddings().weight.shape[0]) else 0


class _PackedPasses:
    """A `Step` over sorted prompts, which keeps what the next pass shares with this one."""

    def __init__(self, anatomy: Anatomy, wanted: dict[str, set[int]], outputs: Sequence[Output]) -> None:
        self._anatomy, self._wanted, self._outputs = anatomy, wanted, outputs
        # Nothing attends to what the deepest wanted block writes, so only the tokens that are read need its MLP.
        deepest = anatomy.blocks[max(map(max, wanted.values()))]
        self._last_mlp = getattr(deepest, "mlp", None) if anatomy.blocks.count(deepest) == 1 else None
        self._prefix: Sequence[int] = ()
        self._keys: Prefix = []
        self._hidden: dict[tuple[str, int], Tensor] = {}

    def __call__(self, prompts: Sequence[Prompt], tokens: int) -> tuple[int, Vectors]:
        tree = grow([prompt.ids for prompt in prompts], tokens, self._prefix)
        count = len(tree.paths)
        last = prompts[count - 1].ids
        shared = shared_length(last, prompts[count].ids) if count < len(prompts) else 0
        handed_on = tree.paths[-1][:shared]
        members = [[path[i] for i in prompt.pooled] for path, prompt in zip(tree.paths, prompts, strict=False)]
        pooler = Pooler(members, self._outputs, self._anatomy.device)
        indices = partial(torch.tensor, dtype=torch.long, device=self._anatomy.device)
        read = indices(sorted(node - tree.known for node in pooler.rows().union(handed_on) if node >= tree.known))
        to_keep, kept = indices(handed_on), {}

        def visit(site: str, layer: int, hidden: Tensor) -> None:
            nodes = torch.cat([self._hidden[site, layer], hidden[0]]) if tree.known else hidden[0]
            pooler.add(site, nodes)
            kept[site, layer] = nodes[to_keep.to(nodes.device)]

        attention = TreeAttention(self._anatomy, tree, self._keys, to_keep)
        inputs = {"input_ids": indices([tree.ids]), "position_ids": indices([tree.positions[tree.known :]])}
        with attention.installed(), only_at(self._last_mlp, read) if self._last_mlp and len(read) else nullcontext():
            self._anatomy.read(inputs, self._wanted, visit)
        vectors = pooler.vectors()
        self._prefix, self._keys, self._hidden = last[:shared], attention.kept, kept
        return count, vectors


def _is_ours(error: Exception) -> bool:
    """Bad input or a bug in this package; not a model's own error, nor a RuntimeError about its tensors' shapes."""
    source = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    return source.parent == Path(__file__).parent and not isinstance(error, RuntimeError)


def _no_progress(count: int) -> None:
    pass
