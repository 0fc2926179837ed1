"""Fitting a plan into its checkpoints: what is there is read, and only the rest is trained."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from probing_jax.activations.layers import Activations, Layout, Place
from probing_jax.backend import devices
from probing_jax.backend.compute import Compute
from probing_jax.probes.members import members, merged_layers
from probing_jax.results.checkpoints import Checkpoints
from probing_jax.results.saved import forward_of
from probing_jax.results.sketches import sketcher
from probing_jax.scores.records import PER_FIT
from probing_jax.train.calls import Calls
from probing_jax.train.linear_skip import with_skip_paths
from probing_jax.train.outcomes import LayerOutcome
from probing_jax.train.plan import SAVED_ROLES, Plan
from probing_jax.train.scheduler import train


def fit_or_resume(
    x: Activations,
    plan: Plan,
    compute: Compute,
    store: Checkpoints | None,
    about: Mapping[str, Any],
    title: str,
    keep: Callable[[Place, LayerOutcome], LayerOutcome] | None = None,
) -> list[LayerOutcome]:
    """For each place and probe: "logits" and the `PER_FIT` arrays.

    A linear probe adds its mean "direction", and a sparse one its "support": how many fits read each feature. With
    `keep`, the arrays that it makes of an outcome are stored and returned instead. "ended" must be among them.
    """
    real = [i for i, index in enumerate(plan.with_role(*SAVED_ROLES)) if plan.fits[index].role == "real"]

    def slim(outcome: LayerOutcome) -> LayerOutcome:
        if keep:
            return outcome
        kept = {name: {item: each[item] for item in ("logits", *PER_FIT)} for name, each in outcome.items()}
        for name, probe in plan.probes.items():
            if real and probe.traits.linear:
                fits = members(outcome[name], real)
                layers = merged_layers(probe, fits) if fits else None
                shape = plan.task.outputs, x.width
                kept[name]["direction"] = (layers[0][0].T if layers else np.zeros(shape)).astype(np.float32)
            if real and probe.traits.sparse:
                kernels = np.nan_to_num(outcome[name]["weights"]["kernel"][real])
                learnt = np.isfinite(outcome[name]["offset"][real])[:, None]
                kept[name]["support"] = ((kernels != 0) & learnt).sum(0, dtype=np.int16).T
        return kept

    done = {}
    if store:
        forwards = {name: forward_of(probe) for name, probe in plan.probes.items()}
        poolings = {name: probe.pooling for name, probe in plan.probes.items()}
        about = {**about, "forwards": forwards, "poolings": poolings, "heads": x.heads}
        store.begin(_settings(plan, x, compute, store.resumes), about)
        for layer in filter(store.has, x.layers):
            done[layer] = list(map(slim, store.load_places(layer, list(plan.probes), x.heads)))
    stored = keep or sketcher(x, plan)
    waiting: list[LayerOutcome] = []
    for place, outcome in train(x, plan, [place for place in x.places if place.layer not in done], compute, title):
        waiting.append(stored(place, outcome))
        if len(waiting) == (x.heads or 1):
            if store:
                store.save(place.layer, _stacked(waiting) if x.heads else waiting[0])
            done[place.layer], waiting = list(map(slim, waiting)), []
    return [outcome for layer in x.layers for outcome in done[layer]]


def compile_ahead(
    plan: Plan, sizes: Sequence[int], width: int, places: int, compute: Compute, narrow: bool = False
) -> None:
    """Compiles what `fit_or_resume` will need for pooled activations, while a model is still being read."""
    if devices.may_start_early():
        calls = Calls(with_skip_paths(plan), sizes, width, places, compute, Layout(narrow))
        for group in range(len(calls.groups)):
            calls.compile(group)


def _stacked(heads: Sequence[LayerOutcome]) -> LayerOutcome:
    """A probe at a time, since JAX would sort the names, and a checkpoint goes by their order."""
    return {name: jax.tree.map(lambda *a: np.stack(a), *(head[name] for head in heads)) for name in heads[0]}


def _settings(plan: Plan, x: Activations, compute: Compute, resumes: bool) -> dict[str, Any]:
    """What the checkpoints hold; and where a run may resume from them, all that it must share."""
    held = {"probes": list(plan.probes), "layers": x.layers}
    if not resumes:
        return held
    probes = {f"probe {name}": probe.identity(x.width, plan.task) for name, probe in plan.probes.items()}
    return {**held, **probes, "activations": x.fingerprint, "precision": compute.precision, **plan.fingerprints()}
