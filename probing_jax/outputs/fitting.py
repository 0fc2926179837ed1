"""Fitting a plan into its checkpoints: what is there is read, and only the rest is trained."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from probing_jax.activations.layers import Activations
from probing_jax.outputs.checkpoints import Checkpoints
from probing_jax.outputs.saved import forward_of
from probing_jax.probes.fitted import members, merged_layers
from probing_jax.scores.records import PER_FIT
from probing_jax.train import devices
from probing_jax.train.compute import Compute
from probing_jax.train.outcomes import LayerOutcome
from probing_jax.train.plan import SAVED_ROLES, Plan
from probing_jax.train.trainer import Calls, train


def fit_or_resume(
    x: Activations, plan: Plan, compute: Compute, store: Checkpoints | None, about: Mapping[str, Any], title: str
) -> list[LayerOutcome]:
    """For each layer and probe: "logits", the `PER_FIT` arrays and, if it is linear, its mean "direction"."""
    if about.get("begun_in_format") == 1 or (store and store.version == 1):
        plan = replace(plan, probes={name: probe.as_in_format_1() for name, probe in plan.probes.items()})
        compute = replace(compute, narrow_on_cpu=False)
    real = [i for i, index in enumerate(plan.with_role(*SAVED_ROLES)) if plan.fits[index].role == "real"]

    def slim(outcome: LayerOutcome) -> LayerOutcome:
        kept = {name: {item: each[item] for item in ("logits", *PER_FIT)} for name, each in outcome.items()}
        for name, probe in plan.probes.items():
            if real and probe.linear:
                fits = members(outcome[name], real)
                layers = merged_layers(probe, fits) if fits else None
                shape = plan.task.outputs, x.width
                kept[name]["direction"] = (layers[0][0].T if layers else np.zeros(shape)).astype(np.float32)
        return kept

    done = {}
    if store:
        forwards = {name: forward_of(probe) for name, probe in plan.probes.items()}
        store.begin(_settings(plan, x, compute), {**about, "forwards": forwards})
        done = {layer: slim(store.load(layer, list(plan.probes))) for layer in x.layers if store.has(layer)}
    for layer, outcome in train(x, plan, [layer for layer in x.layers if layer not in done], compute, title):
        if store:
            store.save(layer, outcome)
        done[layer] = slim(outcome)
    return [done[layer] for layer in x.layers]


def compile_ahead(plan: Plan, sizes: Sequence[int], width: int, layers: int, compute: Compute) -> None:
    """Compiles what `fit_or_resume` will need, while a model is still being read. Meant for a thread of its own."""
    if devices.may_start_early():
        calls = Calls(plan, sizes, width, layers, compute)
        for group in range(len(calls.groups)):
            calls.compile(group)


def _settings(plan: Plan, x: Activations, compute: Compute) -> dict[str, Any]:
    probes = {f"probe {name}": probe.identity(x.width, plan.task) for name, probe in plan.probes.items()}
    shared = {"layers": x.layers, "activations": x.fingerprint, "precision": compute.precision}
    return {"probes": list(plan.probes), **probes, **shared, **plan.fingerprints()}
