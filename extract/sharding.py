"""Filling dumps a shard at a time, so that memory stays flat and a killed run loses one shard.

A process claims a shard by locking it. Each rank begins with its own shards and then helps with the rest,
and two unrelated runs that want the same dump share the work in the same way.
"""

import itertools
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from filelock import Timeout
from tqdm.auto import tqdm

from extract.embedder import CheckedInputs, Embedder
from probing_jax.activations.cache import Request
from probing_jax.activations.extraction import PLACEHOLDER, Output
from probing_jax.activations.metadata import Metadata
from probing_jax.activations.passages import Group, Passages
from probing_jax.activations.writer import DumpWriter
from probing_jax.errors import InputError
from probing_jax.models.ranks import this_rank
from probing_jax.support.phrases import listing
from probing_jax.support.progress import progress_bar

SHARD_TEXTS = 1024
SHARD_BYTES = 128 << 20
RAGGED_SHARD_BYTES = 512 << 20  # or a large model's shard would be too few tokens to fill a pass


@dataclass(frozen=True)
class Provenance:
    """What loading a model showed, to be recorded with its dumps. `notes` are as `model_warnings` gives them."""

    weights: str | None = None
    origin: str | None = None
    chat_date: str | None = None
    dtype_was_auto: bool = False
    notes: Mapping[str, Sequence[str]] = field(default_factory=dict)


def fill_dumps(
    request: Request, outputs: Sequence[Output], source: Embedder, provenance: Provenance, title: str
) -> None:
    """Completes the request's dumps for these sites and poolings."""
    found = source.start(request.passages, outputs)
    kept = np.delete(np.arange(len(request.passages.texts)), list(found.lost)).tolist()
    passages = request.passages.take(kept)
    about = {output: _metadata(request, passages, output, source, found, provenance) for output in outputs}
    rank, ranks, _ = this_rank()
    for ragged in (each for each in about.values() if each.tokens and rank == 0):
        print(f"Every token of {title} at site {ragged.site} takes {_size(ragged)}.", file=sys.stderr)
    writers = {o: DumpWriter(request.entry(o, about[o].layers), about[o], found.tokens) for o in outputs}
    shards = _shards(passages.grouped(), list(about.values()), found, ranks)

    def done() -> np.ndarray:
        return np.logical_and.reduce([writer.done() for writer in writers.values()])

    def work_on(shard: Sequence[Group], bar: tqdm) -> None:
        finished = done()
        bar.update(int(finished.sum()) - bar.n)
        if groups := [group for group in shard if not finished[group.rows[0][0]]]:
            spans = [group.spans for group in groups if group.spans] or None
            vectors, truncated = source.read([group.text for group in groups], outputs, bar.update, spans)
            rows = [copies for group in groups for copies in group.rows]
            for output in outputs:
                counts = [len(found.tokens[copies[0]]) for copies in rows] if about[output].tokens else 1
                _check_finite(vectors[output], about[output], np.repeat([kept[copies[0]] for copies in rows], counts))
            for output in outputs:
                writers[output].write(rows, vectors[output], truncated)

    waiting = sorted(range(len(shards)), key=lambda i: (i % ranks != rank, i if i % ranks == rank else -i))
    begun = int(done().sum())
    unit = "span" if passages.spans else "text"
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


def _shards(
    groups: Sequence[Group], dumps: Sequence[Metadata], found: CheckedInputs, ranks: int
) -> list[Sequence[Group]]:
    """Cuts the texts into even shards within the limits, equally many for each rank."""
    examples = np.array([len(group.rows) for group in groups])
    tokens = np.array([sum(len(found.tokens[c[0]]) for c in g.rows) for g in groups]) if found.tokens else examples
    # A shard is held in float32, whatever it is stored in.
    sizes = sum(4 * len(d.layers) * (d.heads or 1) * d.width * (tokens if d.tokens else examples) for d in dumps)
    limit = RAGGED_SHARD_BYTES if found.tokens else SHARD_BYTES
    loads = np.maximum(limit, sizes * SHARD_TEXTS)  # of which a shard takes limit * SHARD_TEXTS
    count = ranks * math.ceil(loads.sum() / (limit * SHARD_TEXTS * ranks))
    numbers = (loads.cumsum() - loads) // math.ceil(loads.sum() / count)
    cuts = [*np.flatnonzero(np.diff(numbers, prepend=-1)), len(groups)]
    return [groups[start:end] for start, end in itertools.pairwise(cuts)]


def _metadata(
    request: Request, passages: Passages, output: Output, source: Embedder, found: CheckedInputs, provenance: Provenance
) -> Metadata:
    (site, pooling), settings = output, request.settings
    layout, whole = source.layout(site), not (passages.spans or settings.role)
    pools_text_end = whole and pooling == "last" and settings.template.endswith(PLACEHOLDER) and not settings.chat
    notes = [*found.notes, *provenance.notes.get("", ()), *(provenance.notes.get(pooling, ()) if whole else ())]
    ends = zip(passages.keys, passages.spans or (), strict=False)
    if loose := sum(text[end - 1].isspace() and bool(text[end : end + 1].strip()) for text, (_, end) in ends):
        notes.append(
            f"{loose} of {len(passages.texts)} spans end in whitespace, which most tokenizers count to the next word. "
            "Its first token is then read too, as the span's last. End each span where its word ends."
        )
    if layout.lacking and settings.layers == "all":
        notes.append(f"Blocks {listing(layout.lacking)} of {request.model} have no site {site}, and are left out.")
    return Metadata(
        key=request.key(output),
        model=request.model,
        revision=request.revision,
        site=site,
        pooling=pooling,
        layers=layout.layers,
        depth=source.depth,
        examples=len(passages.texts),
        width=layout.width,
        dtype=source.dtype,
        settings=request.recorded,
        max_length=source.max_length,
        pooled_token=source.pooled_token(passages, pooling),
        untrimmed=sum(text[-1:].isspace() for text in passages.keys) if pools_text_end else 0,
        weights=provenance.weights,
        origin=provenance.origin,
        chat_date=provenance.chat_date if settings.chat else None,
        dtype_was_auto=provenance.dtype_was_auto,
        notes=notes,
        storage=settings.storage,
        heads=layout.heads,
        tokens=sum(map(len, found.tokens)) if pooling == "none" else None,
        lost=tuple(found.lost),
        lacking=layout.lacking,
        same_input=found.same_input,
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
                f"row {bad.min()} of the texts, computing in {about.dtype}. Check the weights and that text, or try "
                "dtype float32 (--dtype)."
            )
