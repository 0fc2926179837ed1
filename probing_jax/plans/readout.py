"""From the trainer's outcomes to records: which fit scored which example of which dataset."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from probing_jax.plans.baselines import baseline_scores
from probing_jax.plans.controls import code_length
from probing_jax.plans.planning import left_undone
from probing_jax.scores.records import BASELINE_LAYER, PER_FIT, Evaluation, OnlineBlock, ProbeScores
from probing_jax.train.plan import Plan, View
from probing_jax.train.trainer import LayerOutcome


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Where activations come from. `extraction` is what a later run needs to get the same ones for new texts."""

    model: str = "activations"
    family: str = ""
    slots: Mapping[int, str] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    extraction: Mapping[str, Any] | None = None


def read_evaluations(
    plan: Plan, outcomes: list[LayerOutcome], layers: Sequence[int], origin: Origin
) -> Iterator[Evaluation]:
    seeds = plan.seeds
    for role in ("real", "shuffled", "erased", "erased_shuffled"):
        if not (indices := plan.with_role(role)):
            continue
        grid = np.reshape(indices, (len(seeds), -1))
        scores = {name: _scores(plan, name, grid, [each[name] for each in outcomes]) for name in plan.probes}
        for view in plan.views if role == "real" else plan.views[:1]:
            evaluation = _evaluation(plan, view, origin, scores, layers, seeds, "" if role == "real" else role)
            target = plan.fits[indices[0]].target
            yield replace(evaluation, labels=plan.targets[target, view.rows]) if target else evaluation


def _scores(plan: Plan, name: str, grid: np.ndarray, layers: list[dict[str, Any]]) -> ProbeScores:
    """Over all rows and labels of the plan. `grid` holds the indices of the fits, [seeds, folds]."""
    logits = np.full((len(grid), len(layers), len(plan.folds), plan.task.outputs), np.nan, plan.targets.dtype)
    for (seed, _), index in np.ndenumerate(grid):
        rows = plan.fits[index].test
        logits[seed][:, rows] = [layer["logits"][index, : len(rows)] for layer in layers]
    per_fit: dict[str, Any] = {item: np.stack([layer[item][grid] for layer in layers], axis=1) for item in PER_FIT}
    directions = np.stack([layer["direction"] for layer in layers]) if "direction" in layers[0] else None
    real, probe = plan.fits[grid.flat[0]].role == "real", plan.probes[name]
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
    plan: Plan,
    view: View,
    origin: Origin,
    scores: Mapping[str, ProbeScores],
    layers: Sequence[int],
    seeds: Sequence[int],
    control: str,
) -> Evaluation:
    data, rows = plan.datasets[view.dataset], view.rows
    own, trained = map(list, zip(*view.labels, strict=True))
    outputs = slice(None) if plan.task.kind == "multiclass" else trained

    def narrow(each: ProbeScores) -> ProbeScores:
        per_fit = {item: getattr(each, item)[..., trained] for item in PER_FIT if getattr(each, item).ndim}
        directions = each.directions if view.dataset == 0 else None
        logits = each.logits[:, :, rows + sum(map(len, plan.datasets[: view.dataset]))][..., outputs]
        return replace(each, logits=logits, directions=directions, **per_fit)

    warnings = (*origin.warnings, *plan.train.warnings, *data.warnings, *view.warnings, *left_undone(plan))
    return Evaluation(
        experiment=plan.experiment,
        model=origin.model,
        family=origin.family,
        train=plan.train.name,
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
        slots=origin.slots,
        notes=() if control else tuple(dict.fromkeys(warnings)),
    )


def read_baselines(plan: Plan, origin: Origin) -> list[Evaluation]:
    scores = {name: ProbeScores(logits=each[None, None], linear=True) for name, each in baseline_scores(plan).items()}
    return [
        _evaluation(plan, view, origin, scores, [BASELINE_LAYER], plan.seeds[:1], "baseline") for view in plan.views
    ]


def read_online_code(
    plan: Plan, outcomes: list[LayerOutcome], layers: Sequence[int], origin: Origin
) -> Iterator[OnlineBlock]:
    coders = [name for name, probe in plan.probes.items() if probe.calibrated]
    for index in plan.with_role("online"):
        fit = plan.fits[index]
        for i, label in enumerate(plan.train.targets.label_names):
            y = plan.targets[0, :, i]
            known, seen = np.flatnonzero(~np.isnan(y[fit.test])), int((~np.isnan(y[fit.train])).sum())
            for layer, outcome in zip(layers, outcomes, strict=True):
                for name in coders:
                    logits = outcome[name]["logits"][index].reshape(-1, plan.task.labels, plan.task.classes)
                    bits, accuracy = code_length(logits[known, i], y[fit.test[known]], seen)
                    yield OnlineBlock(
                        model=origin.model,
                        train=plan.train.name,
                        layer=layer,
                        probe=name,
                        label=label,
                        trained_on=seen,
                        size=len(known),
                        bits=bits,
                        accuracy=accuracy,
                        classes=max(plan.task.classes, 2),
                    )
