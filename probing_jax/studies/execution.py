"""Fitting a plan and its controls on one model's activations, resuming where there are checkpoints."""

from dataclasses import replace
from typing import Any

import numpy as np

from probing_jax.activations.layers import Activations, Place
from probing_jax.backend.compute import Compute
from probing_jax.backend.devices import is_primary
from probing_jax.controls import registry
from probing_jax.controls.base import Job
from probing_jax.results.checkpoints import Checkpoints, TemporaryCheckpoints
from probing_jax.results.fitting import fit_or_resume
from probing_jax.results.folder import OutputFolder
from probing_jax.scores.combining import joined
from probing_jax.scores.readout import Origin, read_evaluations, with_components
from probing_jax.scores.records import Failure, Run
from probing_jax.stats.selection import best_layer
from probing_jax.studies.shading import shaded_texts, with_previews
from probing_jax.train.outcomes import LayerOutcome
from probing_jax.train.plan import SAVED_ROLES, Plan


def execute(
    plan: Plan,
    x: Activations,
    origin: Origin,
    compute: Compute,
    folder: OutputFolder | None,
    untrained: Activations | None = None,
) -> Run:
    """With a folder, every finished layer is saved there."""
    origin = replace(origin, warnings=(*origin.warnings, *x.warnings))

    def store_for(purpose: str) -> Checkpoints | None:
        return folder.checkpoints(plan, origin.model, purpose, origin.variant) if folder else None

    def fit(part: Plan, x: Activations, name: str | None, keep: Any = None) -> list[LayerOutcome]:
        title = f"Fitting {plan.train.name} ({name or part.fits[0].role})"
        return fit_or_resume(x, part, compute, store_for(name) if name else None, _about(part, origin, x), title, keep)

    store = store_for("probes") or TemporaryCheckpoints()
    outcomes = fit_or_resume(x, plan, compute, store, _about(plan, origin, x), f"Fitting {plan.train.name}")
    own, *others = with_components(list(read_evaluations(plan, outcomes, x, origin)), plan, x)
    best = [best_layer(own, name) for name in plan.probes]
    top = max(best, key=lambda each: np.nan_to_num(each.score, nan=-np.inf))
    place = Place(top.layer, top.head)
    heads = {"best_heads": {each.probe: each.head for each in best}} if x.heads else {}
    store.annotate(best_layers={each.probe: each.layer for each in best}, **heads)
    if isinstance(store, TemporaryCheckpoints):
        store.run = Run(evaluations=[own])
    if origin.tokens and is_primary() and plan.task.kind != "tree":  # A token has no score in a tree.
        texts = (shaded_texts(plan, own, each.probe, each.layer, x, origin.tokens, store) for each in best)
        own = replace(own, shaded=[text for each in texts for text in each])

    failures = [Failure(f"{plan.train.name} -> {name}", reason) for name, reason in plan.unscored.items()]
    job = Job(plan, x, origin, untrained, place, fit, Run(evaluations=[own, *others]).real, store, compute)
    controls = [control.run(job) for control in registry.of_plan(plan)]
    if isinstance(store, TemporaryCheckpoints):  # A stack's threshold is read off its own held-out scores.
        store.run = joined([store.run, *controls])
    real = [replace(with_previews(e, plan), probes_in=store) for e in (own, *others)]
    return joined([Run(evaluations=real, failures=failures), *controls])


def _about(plan: Plan, origin: Origin, x: Activations) -> dict[str, Any]:
    targets, saved = plan.train.targets, [plan.fits[i] for i in plan.with_role(*SAVED_ROLES)]
    return {
        "experiment": plan.experiment,
        "model": origin.model,
        **origin.reading,
        "dataset": plan.train.name,
        "depth": x.depth,
        "reading": x.reading,
        "uncalibrated": [name for name, probe in plan.probes.items() if not probe.traits.calibrated],
        "task": targets.task,
        "label_names": targets.label_names,
        "classes": targets.classes,
        "fits": [{"role": fit.role, "fold": fit.fold, "seed": fit.seed} for fit in saved],
        "extraction": origin.extraction,
    }
