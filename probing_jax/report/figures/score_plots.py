"""Held-out scores with their 95% intervals: by layer, by layer group, by model and by label."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from probing_jax.report.figures.canvas import GREY, entry, legend, name_axes, panels, style, tick_names
from probing_jax.report.words import BASELINES, METRICS, titles
from probing_jax.scores.records import Evaluation, Run
from probing_jax.stats.comparison import MARGIN, compare, pool
from probing_jax.stats.comparison_table import group_by, probe_pairs
from probing_jax.stats.estimates import Estimate, chance, default_metric, estimate, headline_metric
from probing_jax.stats.selection import bounded

# Title -> the evaluations whose mean the panel shows.
Panels = Mapping[str, Sequence[Evaluation]]
_BASELINE_STYLES = {"majority": (":", "|"), "length": ("-.", "x"), "bag_of_words": ((0, (6, 2)), "+")}


def _probes(evaluations: Sequence[Evaluation]) -> list[str]:
    return list(dict.fromkeys(probe for e in evaluations for probe in e.probes))


def _controls(run: Run, evaluations: Sequence[Evaluation], kind: str) -> list[Evaluation]:
    """The control of each evaluation; none unless all have it, since a mean over other data would mislead."""
    found = [control for e in evaluations if (control := run.control(e, kind))]
    return found if len(found) == len(evaluations) else []


def _curve(evaluations: Sequence[Evaluation], probe: str, metric: str, by_slot: bool = False) -> pd.DataFrame:
    """The mean score and its interval at each layer, or at each slot."""
    points: dict[object, list[tuple[Evaluation, Estimate]]] = {}
    for e in evaluations:
        # Scores that are no logits are left out of a figure of log loss, and refused if that leaves nothing.
        if probe in e.probes and not (metric == "log_loss" and _lacks_logits(e, probe)):
            scores = estimate(e, probe, metric)
            for position, layer in enumerate(e.layers):
                # One layer may fill several slots of a shallow model, as in "a,b".
                places: list[object] = [*filter(str.isalpha, e.slots.get(layer, ""))] if by_slot else [layer]
                for x in places:
                    points.setdefault(x, []).append((e, scores.at(position)))
    rows = {}
    for x, members in points.items():
        mean = members[0][1] if len(members) == 1 else pool(*zip(*members, strict=True))
        rows[x] = np.concatenate([mean.value, *bounded(metric, *mean.interval())])
    return pd.DataFrame(list(rows.values()), list(rows), ["value", "low", "high"]).sort_index()


def _lacks_logits(e: Evaluation, probe: str) -> bool:
    return not e.probes[probe].calibrated and any(scores.calibrated for scores in e.probes.values())


def _band(ax: Axes, curve: pd.DataFrame, position: int, name: str, control: bool = False) -> None:
    if curve.empty:
        return
    x, look = list(curve.index), style(position)
    if control:
        ax.plot(
            x, curve["value"], "--", color=look["color"], lw=1, marker="_" if len(x) == 1 else "", label=entry(name)
        )
    else:
        ax.plot(x, curve["value"], lw=1.5, ms=4 if len(x) <= 16 else 2, label=entry(name), **look)  # type: ignore[arg-type]
    if len(x) == 1:
        ax.vlines(x, curve["low"], curve["high"], color=look["color"], alpha=0.3 if control else 0.7)
    else:
        ax.fill_between(x, curve["low"], curve["high"], color=look["color"], alpha=0.07 if control else 0.18, lw=0)


def layer_axis(ax: Axes, name: str) -> None:
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    ax.grid(axis="y", alpha=0.25, lw=0.5)
    name_axes(ax, "layer", name)


def by_layer(run: Run, shown: Panels, metric: str | None = None) -> Figure:
    figure, axes = panels(list(shown), share_y=len({headline_metric(part[0]) for part in shown.values()}) == 1)
    order = _probes(run.real)
    for ax, evaluations in zip(axes, shown.values(), strict=True):
        name = metric or headline_metric(evaluations[0])
        shuffled, baselines = (_controls(run, evaluations, kind) for kind in ("shuffled", "baseline"))
        for position, probe in enumerate(order):
            _band(ax, _curve(evaluations, probe, name), position, probe)
        for position, probe in enumerate(order):
            _band(ax, _curve(shuffled, probe, name), position, f"{probe}, shuffled labels", control=True)
        for probe in _probes(baselines):
            level, line = _curve(baselines, probe, name)["value"].mean(), _BASELINE_STYLES.get(probe, ":")[0]
            ax.axhline(level, color=GREY, lw=1, ls=line, label=entry(BASELINES.get(probe, probe)))
        layer_axis(ax, METRICS[name])
    legend(figure)
    return figure


def differences(run: Run, evaluations: Sequence[Evaluation]) -> Figure:
    names, order = titles(evaluations), _probes(run.real)
    figure, axes = panels([names[e] for e in evaluations], share_y=True)
    for ax, e in zip(axes, evaluations, strict=True):
        ax.axhspan(-MARGIN, MARGIN, color=GREY, alpha=0.15, lw=0, label=f"margin, ±{MARGIN}")
        ax.axhline(0, color=GREY, lw=0.6)
        for a, b in probe_pairs(e):
            curve = compare([e], a, b).by_layer.set_index("layer").rename(columns={"difference": "value"})
            _band(ax, curve.sort_index(), order.index(a), f"{a} - {b}")
        layer_axis(ax, f"difference in {METRICS[default_metric(e)]}")
    legend(figure)
    return figure


def erasure(run: Run, evaluations: Sequence[Evaluation]) -> Figure:
    names, order = titles(evaluations), _probes([*run.real, *run.evaluations])
    figure, axes = panels([names[e] for e in evaluations], share_y=True)
    for ax, e in zip(axes, evaluations, strict=True):
        metric = default_metric(e)
        for kind, name in (("erased", "erased"), ("erased_shuffled", "erased, shuffled labels")):
            for position, probe in enumerate(order):
                curve = _curve(_controls(run, [e], kind), probe, metric)
                _band(ax, curve, position, f"{probe}, {name}", control=kind != "erased")
        ax.axhline(chance(e), color=GREY, lw=1, ls=":", label="chance")
        layer_axis(ax, METRICS[metric])
    legend(figure)
    return figure


def by_slot(run: Run, evaluations: Sequence[Evaluation]) -> Figure:
    families = group_by(evaluations, lambda e: e.family or e.model)
    figure, axes = panels(list(families), share_y=True)
    metric = headline_metric(evaluations[0])
    for ax, members in zip(axes, families.values(), strict=True):
        for position, probe in enumerate(_probes(run.real)):
            _band(ax, _curve(members, probe, metric, by_slot=True), position, probe)
        ax.grid(axis="y", alpha=0.25, lw=0.5)
        name_axes(ax, "layer group", METRICS[metric])
    legend(figure)
    return figure


def _rows_figure(title: str, rows: Sequence[str], pitch: float, metric: str) -> tuple[Figure, Axes]:
    figure, (ax,) = panels([title], size=(6.8, 1.2 + pitch * len(rows)))
    tick_names(ax, "y", rows, most=len(rows), limit=40)
    ax.set_ylim(len(rows) - 0.5, -0.5)
    ax.grid(alpha=0.25, lw=0.5)
    name_axes(ax, METRICS[metric], "")
    return figure, ax


def by_model(run: Run, evaluations: Sequence[Evaluation], metric: str | None = None) -> Figure:
    """For evaluations of one layer, which have no curve: a row each."""
    metric, order = metric or headline_metric(evaluations[0]), _probes(evaluations)
    figure, ax = _rows_figure("", list(titles(evaluations).values()), 0.12 + 0.09 * len(order), metric)
    rows = np.arange(len(evaluations))

    def column(kind: str, probe: str) -> pd.DataFrame:
        curves = [_curve(_controls(run, [e], kind), probe, metric) for e in evaluations]
        return pd.DataFrame([curve.mean() for curve in curves], dtype=float)

    def mark(x: pd.Series, y: np.ndarray, name: str, **look: str) -> None:
        if x.notna().any():
            ax.plot(x, y, ls="", ms=5, label=entry(name), **look)  # type: ignore[arg-type]

    for position, probe in enumerate(order):
        y, real = rows + 0.7 * ((position + 0.5) / len(order) - 0.5), column("", probe)
        ax.hlines(y, real["low"], real["high"], color=style(position)["color"], lw=1.2)
        mark(real["value"], y, probe, **style(position))
        mark(column("shuffled", probe)["value"], y, f"{probe}, shuffled labels", mfc="none", **style(position))
    for probe, (_, marker) in _BASELINE_STYLES.items():
        mark(column("baseline", probe)["value"], rows, BASELINES[probe], color=GREY, marker=marker)
    legend(figure)
    return figure


def by_label(title: str, fits: pd.DataFrame) -> Figure:
    """Average precision of the commonest labels beside their prevalence, which is what guessing would score."""
    prevalence = fits.groupby("label")["prevalence"].mean().sort_values(ascending=False).head(60)
    scores = fits.groupby(["label", "probe"])["average_precision"].mean().unstack("probe").reindex(prevalence.index)
    figure, ax = _rows_figure(title, list(prevalence.index), 0.17, "average_precision")
    rows = np.arange(len(prevalence))
    ax.barh(rows, prevalence, color="#cccccc", height=0.6, label="prevalence")
    for position, probe in enumerate(fits["probe"].unique()):
        ax.plot(scores[probe], rows, ls="", ms=4, label=entry(probe), **style(position))  # type: ignore[arg-type]
    for row in rows[scores.isna().all(axis=1)]:
        ax.text(0.5, row, "too rare to score", fontsize=7, color=GREY, ha="center", va="center")
    ax.set_xlim(0, 1.02)
    legend(figure)
    return figure
