"""Filling dumps a shard at a time, so that memory stays flat and a killed run loses one shard.

A process claims a shard by locking it. Each rank begins with its own shards and then helps with the rest,
and two unrelated runs that want the same dump share the work in the same way.
"""

import itertools
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from filelock import Timeout
from tqdm.auto import tqdm

from extract.embedder import CheckedInputs, Embedder
from probing_jax.activations.cache import API_PREFIX, Request
from probing_jax.activations.extraction import PLACEHOLDER, Extraction, Output
from probing_jax.activations.inputs import Input
from probing_jax.activations.metadata import Metadata
from probing_jax.activations.writer import DumpWriter, check_free_space
from probing_jax.errors import InputError
from probing_jax.models.ranks import this_rank
from probing_jax.models.sources import ModelSource, TokenizerSource
from probing_jax.models.towers import FAMILIES
from probing_jax.support.progress import progress_bar

SHARD_TEXTS = 1024
SHARD_BYTES = 128 << 20
RAGGED_SHARD_BYTES = 512 << 20  # or a large model's shard would be too few tokens to fill a pass


def complete_dumps(
    model: ModelSource, tokenizer: TokenizerSource, settings: Extraction, requests: Mapping[str, Request]
) -> str:
    """Fills in what the cache lacks of each dataset's request, and returns the dtype that is in their keys."""
    dtype_was_auto = settings.dtype == "auto"
    size = (0, 0)  # where it is not known, each dump claims its space as it begins
    if isinstance(model, str) and not model.startswith(API_PREFIX):
        from extract.loading import load_config, placed

        config, settings = load_config(model, settings).get_text_config(), placed(model, settings)
        size = getattr(config, "num_hidden_layers", 0), getattr(config, "hidden_size", 0)
    requests = {title: replace(request, settings=settings) for title, request in requests.items()}
    if missing := {title: outputs for title, request in requests.items() if (outputs := request.missing())}:
        needed = sum(requests[title].bytes_to_claim(*size) for title in missing) if all(size) else 0
        first = next(iter(requests.values()))
        check_free_space(first.cache, needed)
        with _embedder(model, tokenizer, first.model, settings) as source:
            for title, outputs in missing.items():
                try:
                    _fill(requests[title], outputs, source, Path(title).name or "texts", dtype_was_auto)
                except InputError as error:
                    raise InputError(f"{title}: {error}" if title else str(error)) from None
    return settings.dtype


@contextmanager
def _embedder(model: ModelSource, tokenizer: TokenizerSource, name: str, settings: Extraction) -> Iterator[Embedder]:
    """Loads the model, or connects to its API."""
    if name.startswith(API_PREFIX):
        from extract.embedding_api import EmbeddingApi

        source = EmbeddingApi(name, settings)
        with source.client:
            yield source
    else:
        from extract.loading import opened
        from extract.media_reader import MediaReader
        from extract.reader import Reader

        with opened(model, tokenizer, settings) as (loaded, tokenizer):
            reader = MediaReader if loaded.config.model_type in FAMILIES else Reader
            yield reader(loaded, tokenizer, settings, name, is_named=isinstance(model, str))


def _fill(request: Request, outputs: Sequence[Output], source: Embedder, title: str, dtype_was_auto: bool) -> None:
    """Completes the request's dumps for these sites and poolings."""
    found = source.start(request.inputs, outputs)
    kept = sorted(row for each in found.inputs for rows in each.rows for row in rows)
    place = {row: i for i, row in enumerate(kept)}
    about = {o: replace(_metadata(request, o, source, found, kept), dtype_was_auto=dtype_was_auto) for o in outputs}
    rank, ranks, _ = this_rank()
    for ragged in (each for each in about.values() if each.tokens and rank == 0):
        print(f"Every token of {title} at site {ragged.site} takes {_size(ragged)}.", file=sys.stderr)
    tokens = [found.tokens[row] for row in sorted(found.tokens)]
    writers = {o: DumpWriter(request.entry(o, about[o].layers), about[o], tokens) for o in outputs}
    shards = _shards(found, list(about.values()), ranks)

    def done() -> np.ndarray:
        return np.logical_and.reduce([writer.done() for writer in writers.values()])

    def work_on(shard: Sequence[Input], bar: tqdm) -> None:
        finished = done()
        bar.update(int(finished.sum()) - bar.n)
        if inputs := [each for each in shard if not finished[place[each.rows[0][0]]]]:
            vectors, truncated = source.read(inputs, outputs, bar.update)
            rows = [copies for each in inputs for copies in each.rows]
            for output in outputs:
                counts = [len(found.tokens[copies[0]]) for copies in rows] if about[output].tokens else 1
                _check_finite(vectors[output], about[output], np.repeat([copies[0] for copies in rows], counts))
            for output in outputs:
                writers[output].write([[place[row] for row in copies] for copies in rows], vectors[output], truncated)

    waiting = sorted(range(len(shards)), key=lambda i: (i % ranks != rank, i if i % ranks == rank else -i))
    begun = int(done().sum())
    unit = "span" if request.inputs[0].spans else about[outputs[0]].unit
    with progress_bar(f"Extracting {title}", len(kept), unit, initial=begun, disable=rank > 0) as bar:
        for patience in (0, -1):  # first the shards that nobody holds, then wait for the others
            for i in list(waiting):
                try:
                    with writers[outputs[0]].lock(f"shard-{i}").acquire(timeout=patience):
                        work_on(shards[i], bar)
                except Timeout:
                    continue
                waiting.remove(i)
        bar.update(len(kept) - bar.n)
    for writer in writers.values():
        writer.finish(source.method)


def _shards(found: CheckedInputs, dumps: Sequence[Metadata], ranks: int) -> list[Sequence[Input]]:
    """Cuts the inputs into even shards within the limits, equally many for each rank."""
    inputs = found.inputs
    examples = np.array([len(each.rows) for each in inputs])
    tokens = np.array([sum(len(found.tokens.get(rows[0], ())) for rows in each.rows) for each in inputs])
    # A shard is held in float32, whatever it is stored in.
    sizes = sum(4 * len(d.layers) * (d.heads or 1) * d.width * (tokens if d.tokens else examples) for d in dumps)
    limit = RAGGED_SHARD_BYTES if found.tokens else SHARD_BYTES
    loads = np.maximum(limit, sizes * SHARD_TEXTS)  # of which a shard takes limit * SHARD_TEXTS
    count = ranks * math.ceil(loads.sum() / (limit * SHARD_TEXTS * ranks))
    numbers = (loads.cumsum() - loads) // math.ceil(loads.sum() / count)
    cuts = [*np.flatnonzero(np.diff(numbers, prepend=-1)), len(inputs)]
    return [inputs[start:end] for start, end in itertools.pairwise(cuts)]


def _metadata(request: Request, output: Output, source: Embedder, found: CheckedInputs, kept: list[int]) -> Metadata:
    (site, pooling), settings = output, request.settings
    own = source.describe(output, min(found.inputs, key=lambda each: each.rows[0][0]))
    is_bare = settings.template.endswith(PLACEHOLDER) and not (request.recorded["chat"] or request.inputs[0].spans)
    untrimmed = sum(len(each.rows[0]) for each in found.inputs if str(each.text)[-1:].isspace())
    return Metadata(
        key=request.key(output),
        model=request.model,
        revision=request.revision,
        site=site,
        pooling=pooling,
        examples=len(kept),
        settings=request.recorded_for(site),
        untrimmed=untrimmed if is_bare and pooling == "last" else 0,
        notes=[*found.notes, *own.pop("notes", ())],
        storage=settings.storage,
        tokens=sum(map(len, found.tokens.values())) if pooling == "none" else None,
        lost=np.delete(np.arange(request.examples), kept).tolist(),
        same_input=sorted(sorted(rows) for rows in found.alike if len(rows) > 1),
        **own,
    )


def _size(about: Metadata) -> str:
    size = tqdm.format_sizeof(about.stored_bytes, "B")
    return f"{size}: {len(about.layers)} layers x {about.tokens:,} tokens x {about.width:,} in {about.storage}"


def _check_finite(vectors: np.ndarray, about: Metadata, rows: np.ndarray) -> None:
    """`rows` has the example of each vector."""
    for layer, values in zip(about.layers, vectors, strict=True):
        if len(bad := rows[~np.isfinite(values).all(-1)]):
            raise InputError(
                f"{about.model} gave a non-finite value (NaN or infinity) at layer {layer}, site {about.site}, for "
                f"row {bad.min()} of the {about.unit}s, computing in {about.dtype}. Check the weights and that "
                f"{about.unit}, or try dtype float32 (--dtype)."
            )
