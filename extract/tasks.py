"""What `probing_jax.models.protocol` asks of a model. Arguments and replies are plain, so they can cross processes.

PyTorch and transformers take seconds to import, so each task imports what it needs.
"""

import gc
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from extract.source import Source
from extract.stream import Findings, fill
from probing_jax.activations.cache import API_PREFIX, Request
from probing_jax.activations.extraction import Extraction
from probing_jax.activations.space import check_free_space
from probing_jax.errors import InputError
from probing_jax.models.interventions import Steering
from probing_jax.models.locate import locate
from probing_jax.models.protocol import ModelSource, TokenizerSource

Reply = dict[str, Any]


def run(task: str, model: ModelSource, tokenizer: TokenizerSource, settings: Extraction, **arguments: Any) -> Reply:
    """Does a task in the caller's process, and hands back the GPU memory that PyTorch would keep from JAX."""
    try:
        return TASKS[task](model, tokenizer, settings, **arguments)
    finally:
        if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
            gc.collect()
            torch.cuda.empty_cache()


def _extract(
    model: ModelSource,
    tokenizer: TokenizerSource,
    settings: Extraction,
    name: str,
    revision: str,
    cache_dir: str,
    datasets: Mapping[str, Sequence[str]],
    misread: Mapping[str, bool],
) -> Reply:
    """Completes the dumps. The reply has the dtype that is in their keys."""
    size = (0, 0)  # where it is not known, each dump claims its space as it begins
    if isinstance(model, str) and not model.startswith(API_PREFIX):
        from extract.loading import load_config, placed

        config, settings = load_config(model, settings).get_text_config(), placed(model, settings)
        size = getattr(config, "num_hidden_layers", 0), getattr(config, "hidden_size", 0)
    requests = {t: Request(name, revision, texts, settings, cache_dir, misread[t]) for t, texts in datasets.items()}
    if missing := {title: outputs for title, request in requests.items() if (outputs := request.missing())}:
        needed = sum(requests[title].bytes_to_claim(*size) for title in missing) if all(size) else 0
        check_free_space(Path(cache_dir), needed)
        with _source(model, tokenizer, name, settings) as (source, findings):
            for title, outputs in missing.items():
                try:
                    fill(requests[title], outputs, source, findings, Path(title).name or "texts")
                except InputError as error:
                    raise InputError(f"{title}: {error}" if title else str(error)) from None
    return {"dtype": settings.dtype}


@contextmanager
def _source(
    model: ModelSource, tokenizer: TokenizerSource, name: str, settings: Extraction
) -> Iterator[tuple[Source, Findings]]:
    """Loads the model, or connects to its API."""
    if name.startswith(API_PREFIX):
        from extract.embedding_api import EmbeddingApi

        source = EmbeddingApi(name, settings)
        with source.client:
            yield source, Findings()
    else:
        from extract.cautions import cautions
        from extract.identity import origin, weights_sample
        from extract.loading import opened
        from extract.reader import Reader

        came_from = None if isinstance(model, str) else origin(model)
        with opened(model, tokenizer, settings) as (loaded, tokenizer):
            reader, notes = Reader(loaded, tokenizer, settings), cautions(loaded, tokenizer, name, settings)
            yield reader, Findings(weights_sample(loaded), came_from, notes)


def _measure(model: ModelSource, tokenizer: TokenizerSource, settings: Extraction) -> Reply:
    """The model's size, once it has passed those of a run's checks that need no weights."""
    from extract.adapters import unwrapped
    from extract.anatomy import max_positions, named_blocks, text_stack
    from extract.loading import load_tokenizer, skeleton
    from extract.prompts import Prompter

    built = skeleton(model, settings) if isinstance(model, str) else unwrapped(model)  # type: ignore[arg-type]
    stack = text_stack(built)
    if settings.blocks:
        named_blocks(built, settings.blocks)
    # A tokenizer is downloaded only where its chat template is in question.
    if settings.chat or not isinstance(model, str) or locate(model, settings.revision).base.weights():
        Prompter(load_tokenizer(model, tokenizer, settings), settings, max_positions(stack))
    config = stack.config.get_text_config()
    return {"depth": config.num_hidden_layers, "width": config.hidden_size, "parameters": built.num_parameters()}


def _hash(model: Any, tokenizer: TokenizerSource, settings: Extraction) -> Reply:
    from extract.identity import tokenizer_hash, weights_hash
    from extract.loading import load_tokenizer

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
    "measure": _measure,
    "hash": _hash,
    "patch": _patch,
    "steer": _steer,
}
