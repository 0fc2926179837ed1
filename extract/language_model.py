"""A causal model as patching and steering use it: next-token logits, with block outputs edited on the way."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from extract.attention import follows_tree_mask
from extract.batch_size import TokenBudget, tolerance
from extract.hooked_model import HookedModel
from extract.kernels import fast_products
from extract.loading import looks_ahead
from extract.prefix_tree import shared_length
from extract.prompts import starts_with_bos
from extract.quantized import rounds_inputs
from probing_jax.activations.extraction import Extraction
from probing_jax.errors import InputError
from probing_jax.models.info import no_logits

Edit = Callable[[int, Tensor], Tensor | None]
"""Given a layer and its output, [batch, tokens, width], returns what to put in its place, if anything."""


class LanguageModel:
    def __init__(self, model: Any, tokenizer: Any, settings: Extraction) -> None:
        self.hooked = hooked = HookedModel(model, settings.blocks)
        if looks_ahead(hooked.stack) or model.get_output_embeddings() is None:
            raise no_logits(hooked.name)
        hooked.measure(["residual"], range(hooked.depth))
        self._model, self.tokenizer = model, tokenizer
        self.budget = TokenBudget(settings.batch_tokens or (1024 if hooked.device.type == "cpu" else 8192))
        self._may_pack = settings.pack and follows_tree_mask(hooked)

    def encode(self, prompt: str, **options: Any) -> dict[str, list[Any]]:
        """Tokenizes a prompt that the model is to go on from: with one BOS at most, and no added end."""
        special = not starts_with_bos(self.tokenizer, prompt)
        encoded = self.tokenizer(
            prompt, add_special_tokens=special, return_special_tokens_mask=True, verbose=False, **options
        )
        own = [i for i, added in enumerate(encoded["special_tokens_mask"]) if not added]
        if not own:
            raise InputError("A prompt is empty. Give the model something to go on from.")
        return {name: values[: own[-1] + 1] for name, values in encoded.items()}

    def answer_ids(self, prompt: str, answers: Sequence[str]) -> tuple[list[int], list[int]]:
        """The leading tokens that two answers share, and the first token of each after those."""
        # Some tokenizers split a word differently at the start of a text, so answers are read after their prompt.
        before = self.encode(prompt)["input_ids"]
        joined = [self.encode(prompt + answer)["input_ids"] for answer in answers]
        if all(ids[: len(before)] == before for ids in joined):
            one, other = (ids[len(before) :] for ids in joined)
        else:
            one, other = (self.tokenizer(answer, add_special_tokens=False)["input_ids"] for answer in answers)
        shared = shared_length(one, other)
        if shared in (len(one), len(other)):
            raise InputError(
                f"No token tells the answers {answers[0]!r} and {answers[1]!r} apart: one is the start of the other, "
                "or the tokenizer knows neither. Choose other words."
            )
        return one[:shared], [one[shared], other[shared]]

    def logits(
        self, ids: Sequence[int], read: Sequence[int], edit: Edit, positions: Sequence[int] | None = None
    ) -> Tensor:
        """Float32 [batch, read, vocabulary], after the tokens at the indices `read`."""
        row, keep = partial(torch.tensor, device=self.hooked.device), torch.tensor(read)
        inputs = {"input_ids": row([ids]), "use_cache": False} | (
            {"position_ids": row([positions])} if positions else {}
        )
        with self.hooked.after_blocks(edit):
            if "logits_to_keep" in inspect.signature(self._model.forward).parameters:
                return self._model(**inputs, logits_to_keep=keep).logits.float()
            return self._model(**inputs).logits[:, keep].float()

    def plain_logits(self, ids: Sequence[int], edit: Edit) -> Tensor:
        """The logits after one sequence, from an ordinary forward pass."""
        return self.logits(ids, [len(ids) - 1], edit)[0, 0]

    def checked(self, fast: Callable[[], np.ndarray], plain: Callable[..., Any], cell: tuple[int, int]) -> Any:
        """The grid `fast()`, if the model allows it and its `cell` agrees with `plain(*cell)`; otherwise None."""
        if not self._may_pack:
            return None
        try:
            with fast_products(self._model):
                grid = fast()
            error = np.abs(grid[cell] - plain(*cell)).max()
            # A narrow dtype also rounds the logits themselves, which are of the order of ten.
            dtype, coarse = self.hooked.dtype, rounds_inputs(self._model)
            if error <= tolerance(dtype, coarse) * (10 if dtype.itemsize < 4 or coarse else 1):
                return grid
            problem = f"differs from a plain one by {error:.1e}"
        except InputError:
            raise
        except Exception as failure:  # a real fault will show again on the plain path
            problem = f"failed ({failure!r})"
        warnings.warn(f"The packed pass {problem}; falling back to one pass at a time, which is slower.", stacklevel=2)
        self._may_pack = False
        return None

    def check_finite(self, values: np.ndarray) -> None:
        if not np.isfinite(values).all():
            raise InputError(f"{self.hooked.name} gave non-finite logits. Check its weights and any shifts' size.")
