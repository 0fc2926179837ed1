"""Runs a trial on one model's activations, resuming where there are checkpoints, and reads its scores into records."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse.linalg import svds

from probing_jax.experiments.controls import code_length
from probing_jax.experiments.trial import Trial, View
from probing_jax.files import digest
from probing_jax.results.records import BASELINE_LAYER, Evaluation, OnlineBlock, ProbeScores, Projection, Run
from probing_jax.stats.selection import BestLayer, best_layer
from probing_jax.train.activations import Activations
from probing_jax.train.checkpoints import Checkpoints
from probing_jax.train.compute import Compute
from probing_jax.train.plan import SAVED_ROLES, Plan
from probing_jax.train.trainer import LayerOutcome, train

_PER_FIT = ("converged", "steps", "inner_loss", "penalty")
_PCA_ROWS = 4000


@dataclass(frozen=True, kw_only=True)
class Source:
    """Where activations come from. `extraction` is what a later run needs to get the same ones for new texts."""

    model: str = "activations"
    family: str = ""
    slots: Mapping[int, str] = field(default_factory=dict)
    notes: Sequence[str] = ()
    extraction: Mapping[str, Any] | None = None


def execute(trial: Trial, x: Activations, source: Source, compute: Compute, output: Path | None) -> Run:
    """With an `output` folder, every finished layer is saved there."""
    if output is None:
        x.check_finite()
    evaluations: list[Evaluation] = []
    online: list[OnlineBlock] = []
    for purpose, plan in trial.plans.items():
        store = None
        if output is not None:
            store = Checkpoints(plan_folder(output, trial, source.model, purpose))
            store.begin(_settings(plan, x, compute), _about(trial, plan, source, x.depth))
        title = f"{'Erasing' if purpose == 'erasure' else 'Fitting'} {trial.train.name}"
        outcomes = _outcomes(x, plan, compute, store, title)
        found = list(_evaluations(trial, plan, outcomes, x.layers, source))
        if purpose == "probes":
            best = [best_layer(found[0], name) for name in plan.probes]
            found[0] = replace(found[0], projection=_project(x, best, trial.views[0].rows))
            online = list(_online(trial, plan, outcomes, x.layers, source))
            if store:
                store.annotate(best_layers={each.probe: each.layer for each in best})
        evaluations += found
    if "baselines" in trial.design.controls:
        evaluations += [_baseline(trial, view, source) for view in trial.views]
    return Run(evaluations=evaluations, online=online)


def plan_folder(output: Path, trial: Trial, model: str, purpose: str = "probes") -> Path:
    return output / purpose / safe_name(trial.experiment, model, trial.train.name)


def safe_name(*parts: str) -> str:
    """One readable path component. Users' names cannot steer it, and the hash keeps similar ones apart."""
    words = (re.sub(r"[^A-Za-z0-9]+", "-", Path(part).name).strip("-")[:40] for part in parts)
    return "_".join([*words, digest(parts)[:6]])


def _settings(plan: Plan, x: Activations, compute: Compute) -> dict[str, Any]:
    probes = {f"probe {name}": repr(probe) for name, probe in plan.probes.items()}
    shared = {"layers": x.layers, "activations": x.fingerprint, "precision": compute.precision}
    return {"probes": list(plan.probes), **probes, **shared, **plan.fingerprints()}


def _about(trial: Trial, plan: Plan, source: Source, depth: int) -> dict[str, Any]:
    targets, saved = trial.train.targets, [plan.fits[i] for i in plan.with_role(*SAVED_ROLES)]
    return {
        "experiment": trial.experiment,
        "model": source.model,
        "dataset": trial.train.name,
        "depth": depth,
        "uncalibrated": [name for name, probe in plan.probes.items() if not probe.calibrated],
        "task": targets.task,
        "label_names": targets.label_names,
        "classes": targets.classes,
        "fits": [{"role": fit.role, "fold": fit.fold, "seed": int(fit.seed)} for fit in saved],
        "extraction": source.extraction,
    }


def _outcomes(
    x: Activations, plan: Plan, compute: Compute, store: Checkpoints | None, title: str
) -> list[LayerOutcome]:
    """In the order of the layers. Of the weights only a linear probe's mean direction stays in memory."""
    real = [i for i, index in enumerate(plan.with_role(*SAVED_ROLES)) if plan.fits[index].role == "real"]

    def slim(outcome: LayerOutcome) -> LayerOutcome:
        kept = {name: {item: each[item] for item in ("logits", *_PER_FIT)} for name, each in outcome.items()}
        for name, each in outcome.items():
            if real and plan.probes[name].linear:
                kept[name]["direction"] = each["kernel"][real].mean(0).T
        return kept

    done = {}
    if store:
        done = {layer: slim(store.load(layer, list(plan.probes))) for layer in x.layers if store.has(layer)}
    for layer, outcome in train(x, plan, [layer for layer in x.layers if layer not in done], compute, title):
        if store:
            store.save(layer, outcome)
        done[layer] = slim(outcome)
    return [done[layer] for layer in x.layers]


def _evaluations(
    trial: Trial, plan: Plan, outcomes: list[LayerOutcome], layers: Sequence[int], source: Source
) -> Iterator[Evaluation]:
    seeds = trial.design.seeds
    for role in ("real", "shuffled", "erased", "erased_shuffled"):
        if not (indices := plan.with_role(role)):
            continue
        grid = np.reshape(indices, (len(seeds), -1))
        scores = {name: _scores(trial, plan, name, grid, [each[name] for each in outcomes]) for name in plan.probes}
        for view in trial.views if role == "real" else trial.views[:1]:
            evaluation = _evaluation(trial, view, source, scores, layers, seeds, "" if role == "real" else role)
            target = plan.fits[indices[0]].target
            yield replace(evaluation, labels=plan.targets[target, view.rows]) if target else evaluation


def _scores(trial: Trial, plan: Plan, name: str, grid: np.ndarray, layers: list[dict[str, Any]]) -> ProbeScores:
    """Over all rows and labels of the trial. `grid` holds the indices of the fits, [seeds, folds]."""
    logits = np.full((len(grid), len(layers), trial.starts[-1], plan.task.outputs), np.nan, np.float32)
    for (seed, _), index in np.ndenumerate(grid):
        rows = plan.fits[index].test
        logits[seed][:, rows] = [layer["logits"][index, : len(rows)] for layer in layers]
    per_fit: dict[str, Any] = {item: np.stack([layer[item][grid] for layer in layers], axis=1) for item in _PER_FIT}
    directions = np.stack([layer["direction"] for layer in layers]) if "direction" in layers[0] else None
    real, probe = plan.fits[grid.flat[0]].role == "real", trial.probes[name]
    return ProbeScores(
        logits=logits,
        linear=probe.linear,
        fixed_steps=probe.fixed_steps,
        approximate=probe.linear and not probe.optimal,
        calibrated=probe.calibrated,
        directions=directions if real else None,
        **per_fit,
    )


def _evaluation(
    trial: Trial,
    view: View,
    source: Source,
    scores: Mapping[str, ProbeScores],
    layers: Sequence[int],
    seeds: Sequence[int],
    control: str,
) -> Evaluation:
    data, rows = trial.datasets[view.dataset], view.rows
    own, trained = map(list, zip(*view.labels, strict=True))
    outputs = slice(None) if trial.task.kind == "multiclass" else trained

    def narrow(each: ProbeScores) -> ProbeScores:
        per_fit = {item: getattr(each, item)[..., trained] for item in _PER_FIT if getattr(each, item).ndim}
        directions = each.directions if view.dataset == 0 else None
        logits = each.logits[:, :, rows + trial.starts[view.dataset]][..., outputs]
        return replace(each, logits=logits, directions=directions, **per_fit)

    return Evaluation(
        experiment=trial.experiment,
        model=source.model,
        family=source.family,
        train=trial.train.name,
        eval=data.name,
        control=control,
        task=data.targets.task,
        label_names=[data.targets.label_names[i] for i in own],
        classes=data.targets.classes,
        layers=layers,
        seeds=seeds,
        rows=data.rows[rows],
        labels=data.targets.values[rows][:, own],
        groups=data.groups[rows],
        folds=view.folds,
        probes={name: narrow(each) for name, each in scores.items()},
        texts=None if control or data.texts is None else [data.texts[row] for row in rows],
        slots=source.slots,
        notes=() if control else (*source.notes, *data.notes, *view.notes, *trial.notes),
    )


def _baseline(trial: Trial, view: View, source: Source) -> Evaluation:
    scores = {name: ProbeScores(logits=logits[None, None], linear=True) for name, logits in trial.baselines.items()}
    return _evaluation(trial, view, source, scores, [BASELINE_LAYER], [trial.design.seed], "baseline")


def _online(
    trial: Trial, plan: Plan, outcomes: list[LayerOutcome], layers: Sequence[int], source: Source
) -> Iterator[OnlineBlock]:
    coders = [name for name, probe in plan.probes.items() if probe.calibrated]
    for index in plan.with_role("online"):
        fit = plan.fits[index]
        for i, label in enumerate(trial.train.targets.label_names):
            y = plan.targets[0, :, i]
            known, seen = np.flatnonzero(~np.isnan(y[fit.test])), int((~np.isnan(y[fit.train])).sum())
            for layer, outcome in zip(layers, outcomes, strict=True):
                for name in coders:
                    logits = outcome[name]["logits"][index].reshape(-1, plan.task.labels, plan.task.classes)
                    bits, accuracy = code_length(logits[known, i], y[fit.test[known]], seen)
                    yield OnlineBlock(
                        model=source.model,
                        train=trial.train.name,
                        layer=layer,
                        probe=name,
                        label=label,
                        trained_on=seen,
                        size=len(known),
                        bits=bits,
                        accuracy=accuracy,
                        classes=max(plan.task.classes, 2),
                    )


def _project(x: Activations, best: Sequence[BestLayer], rows: np.ndarray) -> Projection | None:
    """The best layer on its first two principal components, standardised so that no massive dimension is both."""
    if min(len(rows), x.width) < 3:
        return None
    layer = max(best, key=lambda each: np.nan_to_num(each.score, nan=-np.inf)).layer
    values = x.read(layer)
    sample = values[rows[:: -(-len(rows) // _PCA_ROWS)]].astype(np.float64)
    mean, spread = sample.mean(0), sample.std(0)
    if not spread.any():
        return None
    spread[spread == 0] = np.inf
    start = np.random.default_rng(0).normal(size=min(sample.shape))
    axes = (svds((sample - mean) / spread, k=2, tol=1e-2, v0=start)[2][::-1] / spread).T
    return Projection(layer, ((values @ axes.astype(np.float32))[rows] - mean @ axes).astype(np.float32))
