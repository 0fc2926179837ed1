"""Held-out scores as the rows that figures are drawn from, and how each probe, control and baseline looks."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from probing_jax.controls.base import Control, Look
from probing_jax.controls.registry import CONTROLS, control_of
from probing_jax.report.figures.canvas import GREY, style
from probing_jax.scores.records import BASELINE_LAYER, Evaluation, Run
from probing_jax.stats.estimates import chance, estimate
from probing_jax.stats.influence import Estimate, pool
from probing_jax.stats.selection import bounded

CurvePoint = dict[str, Any]


class Series(NamedTuple):
    """One line of a figure: the mean of a probe over these evaluations, which are real or all of one control."""

    name: str
    evaluations: list[Evaluation]
    probe: str
    control: Control | None = None


def mean_chance(evaluations: Sequence[Evaluation], metric: str) -> float:
    return float(np.mean([chance(e, metric) for e in evaluations]))


def probe_names(evaluations: Sequence[Evaluation]) -> list[str]:
    return list(dict.fromkeys(probe for e in evaluations for probe in e.probes))


def reads_no_layer(e: Evaluation) -> bool:
    return list(e.layers) == [BASELINE_LAYER]


def look_of(e: Evaluation, probe: str) -> Look | None:
    return control_of(e.control).look(e.control, probe)


def probe_looks(run: Run) -> dict[str, dict[str, Any]]:
    """By the name of a series. A probe has one colour in all figures of a run, and what reads no layer is grey."""
    probes = probe_names([*run.real, *(e for e in run.evaluations if not reads_no_layer(e))])
    looks: dict[str, dict[str, Any]] = {probe: style(position) for position, probe in enumerate(probes)}
    for e in run.evaluations:
        for probe in e.probes:
            if look := look_of(e, probe):
                colour = GREY if reads_no_layer(e) else looks[probe]["color"]
                looks.setdefault(look.label, {"color": colour, "ls": look.line})
    return looks | {"chance": {"color": GREY, "lw": 0.6}}


def with_controls(run: Run, evaluations: Sequence[Evaluation], metric: str) -> list[Series]:
    """The probes, and then the controls that have no figure of their own."""
    real = [Series(probe, having, probe) for probe, having in _by_probe(evaluations, metric)]
    shared = [control for control in CONTROLS if not control.figure]
    return real + [series for control in shared for series in series_of(control, run, evaluations, metric)]


def series_of(control: Control, run: Run, evaluations: Sequence[Evaluation], metric: str) -> Iterator[Series]:
    """A control counts only if all evaluations have it, since a mean over others would mislead."""
    for role in control.roles:
        found = [own for e in evaluations if (own := run.control(e, role))]
        for probe, having in _by_probe(found, metric) if len(found) == len(evaluations) else ():
            if look := control.look(role, probe):
                yield Series(look.label, having, probe, control)


def _by_probe(evaluations: Sequence[Evaluation], metric: str) -> Iterator[tuple[str, list[Evaluation]]]:
    for probe in probe_names(evaluations):
        if having := [e for e in evaluations if probe in e.probes and not _left_out(e, probe, metric)]:
            yield probe, having


def _left_out(e: Evaluation, probe: str, metric: str) -> bool:
    """Scores that are no logits are left out of a figure of log loss, and refused if that leaves nothing."""
    return metric == "log_loss" and not e.probes[probe].calibrated and any(s.calibrated for s in e.probes.values())


def control_captions(shown: Sequence[Series]) -> str:
    return " ".join(dict.fromkeys(series.control.caption for series in shown if series.control))


def mean_of(members: Sequence[tuple[Evaluation, Estimate]], metric: str) -> CurvePoint:
    """The mean over evaluations and their layers, with its interval."""
    mean = pool(*zip(*members, strict=True))
    low, high = bounded(metric, *mean.interval())
    return {"metric": metric, "value": float(mean.value[0]), "low": float(low[0]), "high": float(high[0])}


def score(evaluations: Sequence[Evaluation], probe: str, metric: str) -> CurvePoint:
    return mean_of([(e, estimate(e, probe, metric)) for e in evaluations], metric)


def along(evaluations: Sequence[Evaluation], probe: str, metric: str, x: str = "layer") -> list[CurvePoint]:
    """A row for each layer, or for each "layer group": the mean over the evaluations, and over a layer's heads."""
    points: dict[Any, list[tuple[Evaluation, Estimate]]] = {}
    for e in evaluations:
        scores = estimate(e, probe, metric)
        for position, layer in enumerate(e.layers):
            # One layer may fill several slots of a shallow model, as in "a,b".
            places: list[Any] = [layer] if x == "layer" else [*filter(str.isalpha, e.slots.get(layer, ""))]
            for place in places:
                points.setdefault(place, []).append((e, scores.at(position)))
    return [{x: place, **mean_of(points[place], metric)} for place in sorted(points)]


def level(value: float, metric: str, x: str = "layer") -> CurvePoint:
    return {x: np.nan, "metric": metric, "value": value, "low": np.nan, "high": np.nan}
