"""What the report shows of a sparse autoencoder: its reconstruction, and the texts that excite the chosen latents."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from probing_jax.activations.layers import Activations
from probing_jax.data.dataset import Dataset
from probing_jax.errors import InputError
from probing_jax.scores.records import Evaluation, Run, ShadedText
from probing_jax.stats.selection import best_layer
from probing_jax.studies.probed_model import ProbedModel
from probing_jax.support.progress import warn
from probing_jax.train.plan import Plan

_LATENTS, _TEXTS = 16, 3  # That are shown, and for each.


def with_latents(run: Run, jobs: Iterable[tuple[Plan, Activations]], probed: ProbedModel, pooling: str) -> Run:
    """Adds both to the evaluations of site sae on their own training sets."""
    own = {(plan.experiment, plan.train.name, plan.train.name): (plan.train, x) for plan, x in jobs}

    def described(e: Evaluation) -> Evaluation:
        if e.control or (e.experiment, e.train, e.eval) not in own:
            return e
        about = probed.dumps[e.train]["sae", pooling].metadata
        e = replace(e, reconstructed=[about.reconstructed[about.layers.index(layer)] for layer in e.layers])
        try:
            return replace(e, latents=list(_top_texts(e, *own[e.experiment, e.train, e.eval], probed)))
        except InputError as error:  # The scores stand without them.
            warn(f"The texts that excite the chosen latents are left out: {error}")
            return e

    return replace(run, evaluations=list(map(described, run.evaluations)))


def _chosen(e: Evaluation) -> dict[tuple[int, int], str]:
    """The layer and number of the latents that most folds of a sparse probe chose at its best layer, and that probe."""
    found: dict[tuple[int, int], str] = {}
    for name, scores in e.probes.items():
        if scores.support is not None and scores.directions is not None:
            place = list(e.layers).index(layer := best_layer(e, name).layer)
            folds, weights = scores.support[place].max(0), np.abs(scores.directions[place]).max(0)
            for latent in np.lexsort((-weights, -folds))[: min(_LATENTS, np.count_nonzero(folds))]:
                found.setdefault((layer, int(latent)), name)
    return dict(list(found.items())[:_LATENTS])


def _top_texts(e: Evaluation, data: Dataset, x: Activations, probed: ProbedModel) -> Iterator[ShadedText]:
    """Examples are ranked by what the probe read. Only the top ones go through the model again, for their tokens."""
    chosen, tops = _chosen(e), {}
    distinct = np.sort(np.unique(np.array(data.shown, object), return_index=True)[1])
    for layer in {layer for layer, _ in chosen}:
        latents = [latent for at, latent in chosen if at == layer]
        values = np.concatenate([block[:, latents] for block in x.slab(layer, pooling="max").blocks(distinct)])
        for latent, column in zip(latents, values.T, strict=True):
            tops[layer, latent] = [distinct[i] for i in np.argsort(-column, kind="stable")[:_TEXTS] if column[i] > 0]
    if not (rows := sorted({row for each in tops.values() for row in each})):
        return
    layers, latents = (sorted(set(each)) for each in zip(*chosen, strict=True))
    tokens = probed.read_latents(data.take(rows), layers, latents)
    assert tokens.offsets is not None
    for (layer, latent), probe in chosen.items():
        for row in tops[layer, latent]:
            at = rows.index(row)
            scores = tokens[layers.index(layer), tokens.offsets[at] : tokens.offsets[at + 1], latents.index(latent)]
            label = _label(data, row)
            yield ShadedText(probe, layer, int(data.rows[row]), tokens.tokens(at), scores, label, latent=latent)


def _label(data: Dataset, row: int) -> str:
    values = data.targets.values[row]
    if data.task == "multilabel":
        return ", ".join(name for name, value in zip(data.label_names, values, strict=True) if value == 1)
    return data.classes[int(values[0])] if data.classes and np.isfinite(values[0]) else f"{values[0]:g}"
