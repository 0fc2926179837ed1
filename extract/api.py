"""The public functions. Each takes a hub name, a folder or a loaded transformers model.

PyTorch and transformers take seconds to import, so they wait until a model has to run.
"""

import os
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, overload

from probing_jax.activations.dump import Dump
from probing_jax.activations.extraction import Extraction, Output, check_layers, check_texts
from probing_jax.errors import InputError
from probing_jax.models.interventions import DEFAULT_ANSWERS, DEFAULT_PAIR, PatchResult
from probing_jax.models.protocol import ModelSource, TokenizerSource, open_model
from probing_jax.support.files import StrPath
from probing_jax.support.phrases import suggest

_LOADING = ("dtype", "revision", "trust_remote_code", "device_map", "blocks", "batch_tokens", "pack")
_PROMPTING = ("template", "chat", "chat_options", "max_length", "trim", "skip_first", "skip_special")

Layers = str | int | Iterable[int]


@overload
def activations(  # type: ignore[overload-overlap]  # a string is also a sequence of strings
    model: ModelSource,
    texts: Iterable[str],
    tokenizer: TokenizerSource = ...,
    layers: Layers = ...,
    site: str = ...,
    pooling: str = ...,
    *,
    cache_dir: StrPath | None = ...,
    **options: Any,
) -> Dump: ...
@overload
def activations(
    model: ModelSource,
    texts: Iterable[str],
    tokenizer: TokenizerSource = ...,
    layers: Layers = ...,
    site: Sequence[str] = ...,
    pooling: Sequence[str] = ...,
    *,
    cache_dir: StrPath | None = ...,
    **options: Any,
) -> dict[Output, Dump]: ...
def activations(
    model: ModelSource,
    texts: Iterable[str],
    tokenizer: TokenizerSource = None,
    layers: Layers = "all",
    site: str | Sequence[str] = "residual",
    pooling: str | Sequence[str] = "last",
    *,
    cache_dir: StrPath | None = None,
    **options: Any,
) -> Dump | dict[Output, Dump]:
    """Reads one vector for each layer and text.

    Args:
        model: A hub name or a folder, of a model or of a LoRA adapter; a loaded model; or `openai:NAME`.
        texts: The examples.
        tokenizer: By default the one saved with the model.
        layers: "all" or block numbers. Layer i is the output of block i before any final norm; -1 is the last.
        site: residual, attention, mlp, embeddings or final; or a list of them.
        pooling: last, first, mean or max; or a list of them.
        cache_dir: Where dumps are kept. A loaded model is cached only if this is given: it is then known by its
            weights, config and tokenizer, and hooks of your own would go unnoticed.
        **options: template, chat, chat_options, max_length, trim, skip_first, skip_special, dtype, revision,
            trust_remote_code, device_map, blocks, batch_tokens, pack and api_base_url, as the flags of those names.

    Returns:
        A `Dump`: array-like float32 [layers, examples, width] in the order of `texts`, read from disk on demand.
        If `site` or `pooling` is a list, a dict of them by (site, pooling).

    >>> x = activations("HuggingFaceTB/SmolLM2-135M-Instruct", ["Good work.", "Bad work."], layers=[0, 2])
    >>> x.shape[:2], x.layers
    ((2, 2), (0, 2))
    """
    _check_options(options, (*_PROMPTING, *_LOADING, "api_base_url"))
    if not isinstance(cache_dir, str | os.PathLike | None):
        raise InputError(f"cache_dir must be a folder, not {cache_dir!r}.")
    settings = Extraction(layers=check_layers(layers), sites=site, poolings=pooling, **options)
    dumps = open_model(model, tokenizer, in_child=False).dumps({"": texts}, settings, cache_dir)[""]
    for message in dict.fromkeys(message for dump in dumps.values() for message in dump.warnings):
        warnings.warn(message, stacklevel=2)
    return dumps[site, pooling] if isinstance(site, str) and isinstance(pooling, str) else dumps


def patch(
    model: ModelSource,
    clean: str | Sequence[str] | None = None,
    corrupted: str | Sequence[str] | None = None,
    answers: Sequence[str] = DEFAULT_ANSWERS,
    tokenizer: TokenizerSource = None,
    **options: Any,
) -> PatchResult:
    """Puts each block output of the clean run, a token at a time, into the corrupted run of a causal model.

    `.logit_diff[layer, token]` is the logit of `answers[0]` minus that of `answers[1]` after the prompt. Prompts of
    different lengths are aligned at their ends from their first difference on, and answers are compared at their first
    different token. Lists of prompts are pairs to average over; without prompts, a five-shot pair on toxicity is used.
    `options` say how to load the model: dtype, revision, trust_remote_code, device_map, blocks, batch_tokens and pack.

    >>> prompts = "The capital of France is", "The capital of Italy is"
    >>> result = patch("HuggingFaceTB/SmolLM2-135M-Instruct", *prompts, answers=(" Paris", " Rome"))
    >>> result.logit_diff.shape[1] == len(result.tokens)
    True
    """
    _check_options(options, _LOADING)
    if clean is None and corrupted is None:
        clean, corrupted = DEFAULT_PAIR
    if clean is None or corrupted is None:
        raise InputError("Patching compares two prompts. Give both clean and corrupted, or neither.")
    cleans, corrupteds = (check_texts([each] if isinstance(each, str) else each) for each in (clean, corrupted))
    if len(cleans) != len(corrupteds):
        raise InputError(f"There are {len(cleans)} clean prompts and {len(corrupteds)} corrupted. Give them in pairs.")
    pairs = list(zip(cleans, corrupteds, strict=True))
    result = open_model(model, tokenizer, in_child=False).patch(pairs, answers, Extraction(**options))
    for message in result.warnings:
        warnings.warn(message, stacklevel=2)
    return result


def _check_options(options: Iterable[str], known: Sequence[str]) -> None:
    for name in options:
        if name not in known:
            raise InputError(f"There is no option {name!r} here.{suggest(name, known)} Choose from {', '.join(known)}.")
