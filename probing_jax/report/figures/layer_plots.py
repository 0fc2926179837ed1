"""Curves of held-out scores: along layers, layer groups, relative depth, training checkpoints and sparsity."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from probing_jax.controls.base import Control
from probing_jax.controls.registry import compare_probes
from probing_jax.report.figures.canvas import GREY, Plot, legend, style
from probing_jax.report.figures.forms import curves
from probing_jax.report.figures.series import (
    CurvePoint,
    Series,
    along,
    control_captions,
    level,
    mean_chance,
    probe_looks,
    probe_names,
    reads_no_layer,
    series_of,
    with_controls,
)
from probing_jax.report.words import data_name, model_names, plotted_metric, short_names, subject, titles, unit_of
from probing_jax.scores.records import Evaluation, Run
from probing_jax.stats.comparison_table import group_by, probe_pairs, reference_probe
from probing_jax.stats.estimates import default_metric, has_scores
from probing_jax.stats.phrases import METRICS
from probing_jax.stats.places import relative_depth
from probing_jax.stats.selection import best_layer
from probing_jax.stats.verdicts import MARGIN
from probing_jax.support.phrases import listing

# A panel's name -> the evaluations whose mean it shows.
Panels = Mapping[str, Sequence[Evaluation]]
_SPREAD = "Intervals come from the spread between groups of held-out examples."


def _finished(figure: Plot, *caption: str) -> Plot:
    legend(figure)
    figure.caption = " ".join(filter(None, caption))
    return figure


def _over_heads(evaluations: Sequence[Evaluation]) -> str:
    return ", mean over heads" * any(e.heads is not None for e in evaluations)


def _domains(name: str, evaluations: Sequence[Evaluation]) -> Panels:
    """Scores on the dataset that was trained on are never averaged with those on others."""
    shown = {}
    for crossed, members in sorted(group_by(evaluations, lambda e: e.train != e.eval).items()):
        pairs = {data_name(e) for e in members}
        data = f"mean of {len(pairs)}" if len(pairs) > 1 else min(pairs)
        setting = "cross-dataset" if crossed else "in-domain"
        shown[f"{name}\n{setting}: {data}"] = members
    return shown


def by_layer(run: Run, evaluations: Sequence[Evaluation], metric: str | None = None) -> Plot:
    metric, rows = metric or plotted_metric(run, evaluations[0]), []
    title = f"{METRICS[metric]} by layer{_over_heads(evaluations)}"
    shown: Panels = {name: [e] for e, name in titles(evaluations).items()}
    if crossed := len(evaluations) > 1 and any(e.train != e.eval for e in evaluations):
        names, models = model_names(evaluations), group_by(evaluations, lambda e: e.title)
        shown = {name: part for model in models for name, part in _domains(names[model], models[model]).items()}
        title += f" on {listing(short_names(e.eval for e in evaluations).values(), 4)}"
    drawn = {panel: with_controls(run, members, metric) for panel, members in shown.items()}
    for panel, members in shown.items():
        rows += _panel(panel, drawn[panel], members, metric)
    numbers = pd.DataFrame(rows).astype({"layer": "Int64"})
    columns = 2 if crossed and len(shown) > 2 else 0
    figure = curves(title, numbers, "layer", METRICS[metric], probe_looks(run), columns=columns)
    return _finished(figure, _SPREAD, control_captions([series for own in drawn.values() for series in own]))


def _panel(panel: str, drawn: Sequence[Series], evaluations: Sequence[Evaluation], metric: str) -> list[CurvePoint]:
    """Each series by layer, and chance."""
    rows = []
    for series in drawn:
        points = along(series.evaluations, series.probe, metric)
        if reads_no_layer(series.evaluations[0]):
            points = [level(points[0]["value"], metric)]
        rows += [{"panel": panel, "series": series.name, **point} for point in points]
    if not np.isnan(guess := mean_chance(evaluations, metric)):
        rows.append({"panel": panel, "series": "chance", **level(guess, metric)})
    return rows


def differences(run: Run, evaluations: Sequence[Evaluation]) -> Plot:
    known, metric, looks, parts = probe_looks(run), default_metric(evaluations[0]), {}, []
    for e, panel in titles(evaluations).items():
        for a, b in probe_pairs(e):
            looks[f"{a} - {b}"] = known[a]
            tests = compare_probes(run, [e], a, b).by_layer.rename(columns={"difference": "value"})
            parts.append(tests.assign(panel=panel, series=f"{a} - {b}", metric=metric))
    numbers = pd.concat(parts)[["panel", "series", "layer", "metric", "value", "low", "high", "pvalue", "verdict"]]
    name = f"difference in {METRICS[metric]}"
    figure = curves(f"{name} between probes", numbers, "layer", name, looks, "95%, all layers at once")
    for ax in figure.axes:
        ax.axhline(0, color=GREY, lw=0.6)
        for edge in (-MARGIN, MARGIN):
            ax.axhline(edge, color=GREY, lw=0.6, ls=":", label=f"margin, ±{MARGIN}")
    return _finished(figure, f"A difference matters if it is significant (the band excludes zero) and above {MARGIN}.")


def of_control(run: Run, evaluations: Sequence[Evaluation], control: Control) -> Plot:
    """For a control that has a figure of its own."""
    metric = default_metric(evaluations[0])
    rows = []
    for e, panel in titles(evaluations).items():
        rows += _panel(panel, list(series_of(control, run, [e], metric)), [e], metric)
    title = f"{METRICS[metric]} {control.figure}{_over_heads(evaluations)}"
    numbers = pd.DataFrame(rows).astype({"layer": "Int64"})
    return _finished(curves(title, numbers, "layer", METRICS[metric], probe_looks(run)), control.caption)


def by_slot(run: Run, evaluations: Sequence[Evaluation]) -> Plot:
    metric, rows = plotted_metric(run, evaluations[0]), []
    for family in group_by(evaluations, lambda e: e.family or e.model).values():
        for panel, members in _domains(listing(model_names(family).values(), 2), family).items():
            for probe in probe_names(members):
                points = along([e for e in members if probe in e.probes], probe, metric, "layer group")
                rows += [{"panel": panel, "series": probe, **point} for point in points]
    title = f"{METRICS[metric]} by layer group on {listing(short_names(e.eval for e in evaluations).values(), 4)}"
    figure = curves(title, pd.DataFrame(rows), "layer group", METRICS[metric], probe_looks(run))
    return _finished(
        figure, "Patching chose each model's layers, from early (a) to last (d). Models of one family are averaged."
    )


def by_depth(evaluations: Sequence[Evaluation], metric: str | None = None) -> Plot:
    """Several models, or readings of one, on the same data."""
    first, names = evaluations[0], model_names(evaluations)
    metric, probe, rows = metric or default_metric(first), reference_probe(first), []
    for e in evaluations:
        depth = dict(zip(e.layers, relative_depth(e), strict=True))
        where = {"panel": subject(evaluations), "series": names[e.title]}
        rows += [{**where, "relative depth": depth[point["layer"]], **point} for point in along([e], probe, metric)]
    looks = {name: style(position) for position, name in enumerate(names.values())}
    title = f"{METRICS[metric]} of the {probe} probe by relative depth"
    figure = curves(title, pd.DataFrame(rows), "relative depth", METRICS[metric], looks)
    return _finished(figure, "Depth runs from a model's first block to its last.", _SPREAD)


def _at_best(e: Evaluation, probe: str, metric: str) -> CurvePoint:
    best = best_layer(e, probe, metric)
    low, high = best.interval
    return {"layer": best.layer, "metric": metric, "value": best.score, "low": low, "high": high}


def by_revision(run: Run, evaluations: Sequence[Evaluation], metric: str | None = None) -> Plot:
    """One model's training checkpoints, in the order of the number in their names, and those without one last."""

    def step(e: Evaluation) -> float:
        return int(found[1]) if (found := re.match(r"[a-z_-]*(\d+)\b", e.revision, re.IGNORECASE)) else np.inf

    metric, first = metric or default_metric(evaluations[0]), evaluations[0]
    panel = ", ".join(filter(None, (subject(evaluations), first.site, first.pooling)))
    rows = [
        {"panel": panel, "series": probe, "checkpoint": e.revision, **_at_best(e, probe, metric)}
        for e in sorted(evaluations, key=step)
        for probe in e.probes
    ]
    title = f"{METRICS[metric]} at the best {unit_of(first)}, by training checkpoint"
    figure = curves(title, pd.DataFrame(rows), "checkpoint", METRICS[metric], probe_looks(run))
    return _finished(figure, "Checkpoints are spaced evenly, whatever the steps between them.")


def sparse_probes(e: Evaluation) -> dict[str, int]:
    """Each probe whose fits read a set number of features, and that k. An L1 penalty's number varies."""
    found = {}
    for probe, scores in e.probes.items():
        if scores.support is not None and (fits := has_scores(e, probe).sum(axis=(0, 2))).any():
            counts = scores.support.sum(axis=2) / np.where(fits, fits, np.nan)
            if 0 < np.nanmedian(counts) == (k := int(np.nanmax(counts))):
                found[probe] = k
    return found


def by_k(run: Run, evaluations: Sequence[Evaluation], metric: str | None = None) -> Plot:
    metric, rows, known = metric or default_metric(evaluations[0]), [], probe_looks(run)
    looks = {"sparse": style(2)}
    for e, panel in titles(evaluations).items():
        sizes = sparse_probes(e)
        rows += [{"panel": panel, "series": "sparse", "k": k, **_at_best(e, p, metric)} for p, k in sizes.items()]
        if (dense := reference_probe(e)) not in sizes:
            looks[series := f"{dense}, all features"] = {"color": known[dense]["color"], "ls": "--"}
            rows.append({"panel": panel, "series": series, **level(_at_best(e, dense, metric)["value"], metric, "k")})
    numbers = pd.DataFrame(rows).astype({"k": "Int64", "layer": "Int64"})
    title = f"{METRICS[metric]} at the best {unit_of(evaluations[0])}, reading only k features"
    figure = curves(title, numbers, "k", METRICS[metric], looks)
    ticks = sorted(set(numbers["k"].dropna()))
    for ax in figure.axes:
        ax.set_xscale("log", base=2)
        ax.set_xticks(ticks, map(str, ticks))
        ax.minorticks_off()
    return _finished(figure, "Each fold chooses its features on its training rows.")
