"""What `probing_jax.models.protocol` asks of a model. Arguments and replies are plain, so they can cross processes.

PyTorch and transformers take seconds to import, so each task imports what it needs.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from extract.stream import fill, open_source
from probing_jax.activations.cache import Request
from probing_jax.activations.extraction import Extraction
from probing_jax.errors import InputError
from probing_jax.models.interventions import Steering
from probing_jax.models.protocol import ModelSource, TokenizerSource

Reply = dict[str, Any]


def _extract(
    model: ModelSource,
    tokenizer: TokenizerSource,
    settings: Extraction,
    name: str,
    revision: str,
    cache_dir: str,
    datasets: Mapping[str, Sequence[str]],
) -> Reply:
    with open_source(model, tokenizer, settings) as source:
        for title, texts in datasets.items():
            request = Request(name, revision, texts, settings, cache_dir)
            try:
                if outputs := request.missing():
                    fill(request, outputs, source, Path(title).name or "texts")
            except InputError as error:
                raise InputError(f"{title}: {error}" if title else str(error)) from None
    return {}


def _describe(model: Any, tokenizer: TokenizerSource, settings: Extraction) -> Reply:
    from extract.anatomy import Anatomy
    from extract.loading import load_config, opened

    if isinstance(model, str):
        config = load_config(model, settings).get_text_config()
        return {"depth": config.num_hidden_layers, "width": config.hidden_size}
    with opened(model, tokenizer, settings):
        anatomy = Anatomy(model, settings.blocks)
    size = {"depth": anatomy.depth, "width": anatomy.config.hidden_size, "parameters": model.num_parameters()}
    return {"model_type": model.config.model_type, **size}


def _hash(model: ModelSource, tokenizer: TokenizerSource, settings: Extraction) -> Reply:
    from extract.loading import load_tokenizer, tokenizer_hash, weights_hash

    weights = None if isinstance(model, str) else weights_hash(model)
    return {"weights": weights, "tokenizer": tokenizer_hash(load_tokenizer(model, tokenizer, settings))}


def _patch(
    model: ModelSource,
    tokenizer: TokenizerSource,
    settings: Extraction,
    pairs: Sequence[Sequence[str]],
    answers: Sequence[str],
) -> Reply:
    from extract.patching import patch_pairs

    return asdict(patch_pairs(model, tokenizer, pairs, answers, settings))


def _steer(model: ModelSource, tokenizer: TokenizerSource, settings: Extraction, steering: Mapping[str, Any]) -> Reply:
    from extract.steering import steer_texts

    return asdict(steer_texts(model, tokenizer, Steering(**steering), settings))


TASKS: dict[str, Callable[..., Reply]] = {
    "extract": _extract,
    "describe": _describe,
    "hash": _hash,
    "patch": _patch,
    "steer": _steer,
}
