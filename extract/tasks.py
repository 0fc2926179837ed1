"""What `probing_jax.models.model` asks of a model. Arguments and replies are plain, so they can cross processes.

PyTorch and transformers take seconds to import, so a task's module is imported only when it runs.
"""

import gc
import os
import pkgutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from extract.embedder import Embedder
from extract.sharding import Provenance, fill_dumps
from probing_jax.activations.cache import API_PREFIX, Request
from probing_jax.activations.extraction import Extraction
from probing_jax.activations.passages import Passages, SpanLike, TextLike
from probing_jax.activations.space import check_free_space
from probing_jax.errors import InputError
from probing_jax.models.locate import locate
from probing_jax.models.mixed import mixes_on_cpu
from probing_jax.models.sources import ModelSource, TokenizerSource

_TASKS = {
    "extract": "extract.tasks:complete_dumps",
    "measure": "extract.loading:measure",
    "hash": "extract.hashing:hashes",
    "patch": "extract.patching:patch_pairs",
    "steer": "extract.steering:steer_texts",
}


def run(
    task: str, model: ModelSource, tokenizer: TokenizerSource, settings: Extraction, **arguments: object
) -> dict[str, Any]:
    """Does a task, and hands back the GPU memory that PyTorch would keep from JAX."""
    try:
        reply = pkgutil.resolve_name(_TASKS[task])(model, tokenizer, settings, **arguments)
        return reply if isinstance(reply, dict) else asdict(reply)
    finally:
        if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
            gc.collect()
            torch.cuda.empty_cache()


def complete_dumps(
    model: ModelSource,
    tokenizer: TokenizerSource,
    settings: Extraction,
    name: str,
    revision: str,
    cache_dir: str,
    datasets: Mapping[str, tuple[Sequence[TextLike], Sequence[SpanLike] | None]],
    old_versions: Mapping[str, Sequence[int]],
) -> dict[str, str]:
    """Fills in what the cache lacks. The reply has the dtype that is in their keys."""
    dtype_was_auto = settings.dtype == "auto"
    size = (0, 0)  # where it is not known, each dump claims its space as it begins
    if isinstance(model, str) and not model.startswith(API_PREFIX):
        from extract.loading import load_config, placed

        config, settings = load_config(model, settings).get_text_config(), placed(model, settings)
        if dtype_was_auto and settings.names_cpu and mixes_on_cpu(locate(model, settings.revision), settings):
            settings = replace(settings, dtype="mixed")
        size = getattr(config, "num_hidden_layers", 0), getattr(config, "hidden_size", 0)
    requests = {
        title: Request(name, revision, Passages(*examples), settings, cache_dir, old_versions[title])
        for title, examples in datasets.items()
    }
    if missing := {title: outputs for title, request in requests.items() if (outputs := request.missing())}:
        needed = sum(requests[title].bytes_to_claim(*size) for title in missing) if all(size) else 0
        check_free_space(Path(cache_dir), needed)
        with _source(model, tokenizer, name, settings) as (source, provenance):
            provenance = replace(provenance, dtype_was_auto=dtype_was_auto)
            for title, outputs in missing.items():
                try:
                    fill_dumps(requests[title], outputs, source, provenance, Path(title).name or "texts")
                except InputError as error:
                    raise InputError(f"{title}: {error}" if title else str(error)) from None
    return {"dtype": settings.dtype}


@contextmanager
def _source(
    model: ModelSource, tokenizer: TokenizerSource, name: str, settings: Extraction
) -> Iterator[tuple[Embedder, Provenance]]:
    """Loads the model, or connects to its API."""
    if name.startswith(API_PREFIX):
        from extract.embedding_api import EmbeddingApi

        source = EmbeddingApi(name, settings)
        with source.client:
            yield source, Provenance()
    else:
        from extract.chat import printed_date
        from extract.hashing import weights_sample
        from extract.loading import opened
        from extract.model_warnings import model_warnings
        from extract.reader import Reader

        is_named = isinstance(model, str | os.PathLike) or settings.untrained is not None
        with opened(model, tokenizer, settings) as (loaded, tokenizer):
            reader, notes = Reader(loaded, tokenizer, settings), model_warnings(loaded, tokenizer, name, settings)
            date = printed_date(tokenizer, settings.chat_options)
            yield reader, Provenance(weights_sample(loaded), None if is_named else "", date, notes=notes)
