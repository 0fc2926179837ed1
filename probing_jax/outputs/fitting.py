"""Fitting a plan into its checkpoints: what is there is read, and only the rest is trained."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from probing_jax.activations.layers import Activations
from probing_jax.outputs.checkpoints import Checkpoints
from probing_jax.scores.records import PER_FIT
from probing_jax.train.compute import Compute
from probing_jax.train.plan import SAVED_ROLES, Plan
from probing_jax.train.trainer import LayerOutcome, train


def fit_or_resume(
    x: Activations, plan: Plan, compute: Compute, store: Checkpoints | None, about: Mapping[str, Any], title: str
) -> list[LayerOutcome]:
    """For each layer and probe: "logits", the `PER_FIT` arrays and, if it is linear, its mean "direction"."""
    real = [i for i, index in enumerate(plan.with_role(*SAVED_ROLES)) if plan.fits[index].role == "real"]

    def slim(outcome: LayerOutcome) -> LayerOutcome:
        kept = {
            name: {item: each[item] for item in ("logits", *PER_FIT) if item in each} for name, each in outcome.items()
        }
        for name, each in outcome.items():
            kept[name].setdefault("ended", np.zeros_like(each["steps"]))
            if real and plan.probes[name].linear:
                kept[name]["direction"] = each["kernel"][real].mean(0).T
        return kept

    done = {}
    if store:
        store.begin(_settings(plan, x, compute), about)
        done = {layer: slim(store.load(layer, list(plan.probes))) for layer in x.layers if store.has(layer)}
    for layer, outcome in train(x, plan, [layer for layer in x.layers if layer not in done], compute, title):
        if store:
            store.save(layer, outcome)
        done[layer] = slim(outcome)
    return [done[layer] for layer in x.layers]


def _settings(plan: Plan, x: Activations, compute: Compute) -> dict[str, Any]:
    probes = {f"probe {name}": repr(probe) for name, probe in plan.probes.items()}
    shared = {"layers": x.layers, "activations": x.fingerprint, "precision": compute.precision}
    return {"probes": list(plan.probes), **probes, **shared, **plan.fingerprints()}
