"""Runs a trial on one model's activations, resuming where there are checkpoints."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from probing_jax.activations.layers import Activations
from probing_jax.experiments.projection import project_best_layer
from probing_jax.experiments.readout import Origin, read_baseline, read_evaluations, read_online_code
from probing_jax.experiments.trial import Trial
from probing_jax.outputs.checkpoints import Checkpoints
from probing_jax.outputs.fitting import fit_or_resume
from probing_jax.outputs.folder import FORMAT_VERSION, OutputFolder, safe_name
from probing_jax.scores.records import Evaluation, OnlineBlock, Run
from probing_jax.stats.selection import best_layer
from probing_jax.train.compute import Compute
from probing_jax.train.plan import SAVED_ROLES, Plan


def execute(trial: Trial, x: Activations, origin: Origin, compute: Compute, output: Path | None) -> Run:
    """With an `output` folder, every finished layer is saved there."""
    origin = replace(origin, notes=(*origin.notes, *x.warnings))
    evaluations: list[Evaluation] = []
    online: list[OnlineBlock] = []
    for purpose, plan in trial.plans.items():
        store = None
        if output is not None:
            store = Checkpoints(plan_folder(output, trial, origin.model, purpose))
        title = f"{'Erasing' if purpose == 'erasure' else 'Fitting'} {trial.train.name}"
        begun = {"begun_in_format": FORMAT_VERSION if output is None else OutputFolder(output).begun_in}
        outcomes = fit_or_resume(x, plan, compute, store, _about(trial, plan, origin, x) | begun, title)
        found = list(read_evaluations(trial, plan, outcomes, x.layers, origin))
        if purpose == "probes":
            best = [best_layer(found[0], name) for name in plan.probes]
            found[0] = replace(found[0], projection=project_best_layer(x, best, trial.views[0].rows))
            online = list(read_online_code(trial, plan, outcomes, x.layers, origin))
            if store:
                store.annotate(best_layers={each.probe: each.layer for each in best})
        evaluations += found
    if "baselines" in trial.design.controls:
        evaluations += [read_baseline(trial, view, origin) for view in trial.views]
    return Run(evaluations=evaluations, online=online)


def plan_folder(output: Path, trial: Trial, model: str, purpose: str = "probes") -> Path:
    return output / purpose / safe_name(trial.experiment, model, trial.train.name)


def _about(trial: Trial, plan: Plan, origin: Origin, x: Activations) -> dict[str, Any]:
    targets, saved = trial.train.targets, [plan.fits[i] for i in plan.with_role(*SAVED_ROLES)]
    return {
        "experiment": trial.experiment,
        "model": origin.model,
        "dataset": trial.train.name,
        "depth": x.depth,
        "reading": x.reading,
        "uncalibrated": [name for name, probe in plan.probes.items() if not probe.calibrated],
        "task": targets.task,
        "label_names": targets.label_names,
        "classes": targets.classes,
        "fits": [{"role": fit.role, "fold": fit.fold, "seed": int(fit.seed)} for fit in saved],
        "extraction": origin.extraction,
    }
