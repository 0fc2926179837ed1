"""An export's self-test: one input, and the scores that the probe gave it on the model that it was fitted on."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

from extract.hashing import weights_sample
from extract.hooked_model import text_stack
from extract.loading import opened
from extract.probe_hooks import ProbeSite
from extract.prompts import PromptTokenizer
from extract.torch_probe import TorchProbe
from probing_jax.activations.extraction import PLACEHOLDER, Extraction
from probing_jax.activations.inputs import Input
from probing_jax.errors import InputError
from probing_jax.models.export import SEQUENCES, Export
from probing_jax.models.sources import ModelSource, TokenizerSource
from probing_jax.support.manifests import digest

# A fixed text, since an export is handed to others and must hold none of the user's.
_QUESTION = "Could you tell me in a sentence or two why the sea is salty, while most rivers and lakes are not?"
_ANSWER = "Rivers carry a little salt from the rocks to the sea. The water evaporates there, and the salt stays behind."
# How far scores may move, as a share of their spread over the tokens: in float32, and in fewer bits.
_EXACT, _ROUNDED = 0.02, 0.15

_PASSED: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


def read_sample(
    model: ModelSource,
    tokenizer: TokenizerSource,
    settings: Extraction,
    layers: Sequence[int],
    head: int | None,
    width: int,
) -> dict[str, Any]:
    """The input, its vectors [layers, tokens read, width], and the modules that gave them."""
    with opened(model, tokenizer, settings) as (loaded, tokenizer):
        site = ProbeSite(loaded, settings.sites[0], layers, head, width, settings.blocks)
        [prompt] = PromptTokenizer(tokenizer, settings, None)([Input(text := _sample(settings), None, [[0]])])
        vectors = site.read([prompt.ids])[0, prompt.selections[0]].movedim(1, 0)
        # Paths from `base_model` hold with and without a head.
        paths = {module: f"base_model.{path}".rstrip(".") for path, module in loaded.base_model.named_modules()}
        return {
            "test": {"input": text, "input_ids": prompt.ids, "read": prompt.selections[0], "exact": _is_exact(loaded)},
            "vectors": vectors.float().cpu().numpy(),
            "module": ",".join(paths[tap.module] for tap in site.taps),
            "module_tensor": "input" if site.taps[0].is_input else "output",
            "weights": weights_sample(loaded),
        }


def check(site: ProbeSite, export: Export, weights: str | None) -> None:
    """Refuses a model on which the input scores otherwise. `weights` is its `weights_sample`."""
    test, passed = export.self_test, _PASSED.setdefault(site.model, set())
    if not test or (key := digest([test, weights, str(site.model.dtype)])) in passed:
        return
    advice = f"Load {export.reading.get('model', 'the model')}" + f" at revision {export.revision}" * bool(
        export.revision
    )
    if max(test["input_ids"]) >= len(text_stack(site.model).get_input_embeddings().weight):
        raise InputError(f"This model fails the probe's self-test: it has fewer tokens. {advice}.")
    network = TorchProbe(export)
    x = site.read([test["input_ids"]])[0, test["read"]].movedim(1, 0).squeeze(0)
    score = network(x.unsqueeze(-3))[0].cpu().numpy()
    # One score may agree by chance, so each token is also scored as a text of its own.
    alone = network(x.unsqueeze(-2) if export.network in SEQUENCES else x).cpu().numpy()
    expected = np.array(test["token_scores"], float)
    share = _EXACT if test["exact"] and _is_exact(site.model) else _ROUNDED
    spread = np.median(np.abs(expected - np.median(expected, axis=0)), axis=0) + 1e-2 * np.abs(expected).min(0)
    error = np.median(np.abs(alone - expected), axis=0)
    is_off = error > share * spread
    is_off |= np.abs(score - test["score"]) > share * np.sqrt(np.square(expected).mean(0) + np.square(test["score"]))
    if is_off.any() or (np.isfinite(alone) != np.isfinite(expected)).any():
        raise InputError(
            f"This model fails the probe's self-test: its input scores {np.ravel(score)[0]:.3f} in place of "
            f"{np.ravel(test['score'])[0]:.3f}, and a typical token is off by {np.nanmax(error):.3f}. {advice}, in "
            "evaluation mode; or fit the probe on this one."
        )
    passed.add(key)


def _sample(settings: Extraction) -> Any:
    if not settings.chat or settings.template != PLACEHOLDER:
        return _ANSWER
    turns = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}]
    if settings.role not in (None, "user", "assistant"):
        turns.insert(0 if settings.role == "system" else len(turns), {"role": settings.role, "content": _ANSWER})
    return turns


def _is_exact(model: Any) -> bool:
    return model.dtype in (torch.float32, torch.float64) and not getattr(model, "is_quantized", False)
