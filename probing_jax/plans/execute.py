"""Fitting a plan on one model's activations, resuming where there are checkpoints."""

from dataclasses import replace
from typing import Any

from probing_jax.activations.layers import Activations
from probing_jax.outputs.fitting import fit_or_resume
from probing_jax.outputs.folder import FORMAT_VERSION, OutputFolder
from probing_jax.plans.planning import with_erasure
from probing_jax.plans.projection import project_best_layer
from probing_jax.plans.readout import Origin, read_baselines, read_evaluations, read_online_code
from probing_jax.scores.records import Evaluation, Failure, OnlineBlock, Run
from probing_jax.stats.selection import best_layer
from probing_jax.train.compute import Compute
from probing_jax.train.plan import SAVED_ROLES, Plan


def execute(plan: Plan, x: Activations, origin: Origin, compute: Compute, folder: OutputFolder | None) -> Run:
    """With a folder, every finished layer is saved there."""
    origin = replace(origin, warnings=(*origin.warnings, *x.warnings))
    evaluations: list[Evaluation] = []
    online: list[OnlineBlock] = []
    for purpose, part in with_erasure(plan).items():
        store = folder.checkpoints(plan, origin.model, purpose) if folder else None
        about = _about(part, origin, x) | {"begun_in_format": folder.begun_in if folder else FORMAT_VERSION}
        title = f"{'Erasing' if purpose == 'erasure' else 'Fitting'} {plan.train.name}"
        outcomes = fit_or_resume(x, part, compute, store, about, title)
        found = list(read_evaluations(part, outcomes, x.layers, origin))
        if part is plan:
            best = [best_layer(found[0], name) for name in plan.probes]
            found[0] = replace(found[0], projection=project_best_layer(x, best, plan.views[0].rows))
            online = list(read_online_code(plan, outcomes, x.layers, origin))
            if store:
                store.annotate(best_layers={each.probe: each.layer for each in best})
        evaluations += found
    if "baselines" in plan.controls:
        evaluations += read_baselines(plan, origin)
    failures = [Failure(f"{plan.train.name} -> {name}", reason) for name, reason in plan.unscored.items()]
    return Run(evaluations=evaluations, online=online, failures=failures)


def _about(plan: Plan, origin: Origin, x: Activations) -> dict[str, Any]:
    targets, saved = plan.train.targets, [plan.fits[i] for i in plan.with_role(*SAVED_ROLES)]
    return {
        "experiment": plan.experiment,
        "model": origin.model,
        "dataset": plan.train.name,
        "depth": x.depth,
        "reading": x.reading,
        "uncalibrated": [name for name, probe in plan.probes.items() if not probe.calibrated],
        "task": targets.task,
        "label_names": targets.label_names,
        "classes": targets.classes,
        "fits": [{"role": fit.role, "fold": fit.fold, "seed": fit.seed} for fit in saved],
        "extraction": origin.extraction,
    }
