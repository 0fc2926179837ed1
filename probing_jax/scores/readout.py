"""From the trainer's outcomes to records: which fit scored which example of which dataset."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from probing_jax.activations.layers import Activations, Place
from probing_jax.data.task_names import SEVERAL_OUTPUTS
from probing_jax.probes.base import Probe
from probing_jax.scores.records import PER_FIT, Evaluation, ProbeScores
from probing_jax.support.findings import Finding
from probing_jax.train.outcomes import LayerOutcome
from probing_jax.train.plan import Plan, View

_MOST_SHOWN = 600  # Of each dataset, in a figure of principal components.


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Where activations come from.

    Attributes:
        extraction: what a later run needs to get the same ones for new texts.
        reading, variant: their site, pooling and revision; and those of the three of which the run has several.
        tokens: the pieces of a training example's text, where every token is kept.
    """

    model: str = "activations"
    family: str = ""
    slots: Mapping[int, str] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    extraction: Mapping[str, Any] | None = None
    reading: Mapping[str, str] = field(default_factory=dict)
    variant: Mapping[str, Any] = field(default_factory=dict)
    tokens: Callable[[int], Sequence[str]] | None = None

    @property
    def title(self) -> str:
        return f"{self.model} ({', '.join(self.variant.values())})" if self.variant else self.model


def read_evaluations(plan: Plan, outcomes: list[LayerOutcome], x: Activations, origin: Origin) -> Iterator[Evaluation]:
    """The real ones come first, in the order of the views."""
    for role in dict.fromkeys(fit.role for fit in plan.fits if fit.role != "refit"):
        grid = np.reshape(plan.with_role(role), (len(plan.seeds), -1))
        scores = {name: _scores(plan, name, grid, [each[name] for each in outcomes]) for name in plan.probes}
        views, control = plan.views if role in ("real", "untrained") else plan.views[:1], "" if role == "real" else role
        found = (evaluation(plan, view, origin, scores, x.places, plan.seeds, control) for view in views)
        own, *others = (replace(each, width=x.width, depth=x.depth) for each in found)
        labels = plan.targets[plan.fits[grid.flat[0]].target, plan.views[0].rows]
        yield replace(own, labels=labels, split_folds=_split_folds(plan, grid))
        yield from others


def _split_folds(plan: Plan, grid: np.ndarray) -> np.ndarray | None:
    folds = np.tile(plan.folds, (len(grid), 1))
    for (seed, _), index in np.ndenumerate(grid):
        folds[seed, plan.fits[index].test] = plan.fits[index].fold
    return folds[:, plan.views[0].rows] if (folds != folds[0]).any() else None


def _scores(plan: Plan, name: str, grid: np.ndarray, layers: list[dict[str, Any]]) -> ProbeScores:
    """Over all rows and labels of the plan. `grid` holds the indices of the fits, [seeds, folds]."""
    logits = np.full((len(grid), len(layers), len(plan.folds), plan.task.outputs), np.nan, plan.targets.dtype)
    for (seed, _), index in np.ndenumerate(grid):
        rows = plan.fits[index].test
        logits[seed][:, rows] = [layer["logits"][index, : len(rows)] for layer in layers]
    per_fit: dict[str, Any] = {item: np.stack([layer[item][grid] for layer in layers], axis=1) for item in PER_FIT}
    real, probe = plan.fits[grid.flat[0]].role == "real", plan.probes[name]
    directions, support = (
        np.stack([layer[item] for layer in layers]) if real and item in layers[0] else None
        for item in ("direction", "support")
    )
    twins = [other for other, each in plan.probes.items() if _but_for_pooling(each) == _but_for_pooling(probe)]
    return ProbeScores(
        logits=logits,
        kind=probe.kind,
        pooling=probe.pooling,
        unpooled=min(twins, key=lambda other: plan.probes[other].pooling != "mean"),
        linear=probe.traits.linear,
        fixed_steps=probe.traits.fixed_steps,
        approximate=probe.traits.linear and not probe.traits.optimal,
        calibrated=probe.traits.calibrated,
        reads_tokens=probe.traits.tokens,
        metric=probe.traits.metric,
        directions=directions,
        support=support,
        **per_fit,
    )


def _but_for_pooling(probe: Probe) -> tuple[object, ...]:
    return type(probe), *(getattr(probe, f.name) for f in fields(probe) if f.compare and f.name != "pooling")


def evaluation(
    plan: Plan,
    view: View,
    origin: Origin,
    scores: Mapping[str, ProbeScores],
    places: Sequence[Place],
    seeds: Sequence[int],
    control: str,
) -> Evaluation:
    """One view's part of the scores over all rows and labels of a plan."""
    data, rows = plan.datasets[view.dataset], view.rows
    own, trained = map(list, zip(*view.labels, strict=True))
    outputs = slice(None) if plan.task.kind in SEVERAL_OUTPUTS else trained

    def narrow(each: ProbeScores) -> ProbeScores:
        per_fit = {item: getattr(each, item)[..., trained] for item in PER_FIT if getattr(each, item).ndim}
        each = replace(each, directions=None, support=None) if view.dataset else each
        logits = each.logits[:, :, rows + sum(map(len, plan.datasets[: view.dataset]))][..., outputs]
        return replace(each, logits=logits, **per_fit)

    warnings: tuple[Finding | str, ...] = (*origin.warnings, *plan.train.warnings, *data.warnings, *view.warnings)
    return Evaluation(
        experiment=plan.experiment,
        model=origin.model,
        family=origin.family,
        reading=origin.reading,
        **origin.variant,
        train=plan.train.name,
        eval=data.name,
        control=control,
        task=data.task,
        label_names=[data.label_names[i] for i in own],
        classes=data.classes,
        layers=[place.layer for place in places],
        heads=[place.head for place in places if place.head is not None] or None,
        seeds=seeds,
        rows=data.rows[rows],
        positions=rows,
        total=len(data),
        labels=data.targets.values[rows][:, own],
        groups=data.groups[rows],
        folds=view.folds,
        probes={name: narrow(each) for name, each in scores.items()},
        texts=None if control or not data.texts else [data.shown[row] for row in rows],
        slots=origin.slots,
        notes=() if control else tuple(dict.fromkeys(warnings)),
    )


def with_components(evaluations: Sequence[Evaluation], plan: Plan, x: Activations) -> list[Evaluation]:
    """Gives the evaluation of each view a sample of its examples on the training set's principal components."""
    if plan.task.kind == "tree":  # There is no label to colour them by.
        return list(evaluations)
    rng = np.random.default_rng(0)
    shown = [np.sort(rng.permutation(len(view.rows))[:_MOST_SHOWN]) for view in plan.views]
    starts = np.cumsum([0, *map(len, plan.datasets)])
    parts = [view.rows[own] + starts[view.dataset] for view, own in zip(plan.views, shown, strict=True)]
    fitted_on = parts[0] if len(plan.views[0].rows) == len(plan.train) else rng.permutation(starts[1])[:_MOST_SHOWN]
    rows = np.unique(np.concatenate([fitted_on, *parts]))
    basis = np.searchsorted(rows, fitted_on) if len(fitted_on) < len(rows) else slice(None)
    with threadpool_limits(1):  # The products are too small to share.
        points = np.stack([_components(x.read(*place, rows=rows, less_origin=True), basis) for place in x.places])
    return [
        replace(e, components=points[:, np.searchsorted(rows, part)], component_rows=own)
        for e, part, own in zip(evaluations, parts, shown, strict=True)
    ]


def _components(values: np.ndarray, basis: np.ndarray | slice) -> np.ndarray:
    """[rows, 2] on the axes of the rows `basis`, standardised so that no massive feature is all that they show."""
    mean = values[basis].mean(0)
    values = values - mean
    sample = values[basis]
    spread = np.sqrt(np.einsum("ij,ij->j", sample, sample) / len(sample))
    scale = (1 / np.where(spread > 1e-5 * np.abs(mean) + 1e-18, spread, np.inf))[:, None]
    if min(sample.shape) < 2 or not scale.any():
        return np.full((len(values), 2), np.nan, np.float32)
    # Subspace iteration, which is several times quicker than a library's SVD where only two axes are wanted.
    span = np.random.default_rng(0).standard_normal((len(sample), 8), np.float32)
    for _ in range(4):
        span = np.linalg.qr(sample @ (scale * (scale * (sample.T @ span))))[0]
    axes = np.linalg.svd(scale * (sample.T @ span), full_matrices=False)[0][:, :2]
    return values @ (scale * axes)
