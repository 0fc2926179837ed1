"""Evidence other than held-out scores: description length, learning curves, PCA and interventions."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from probing_jax.report.figures.canvas import COLOURS, GREY, entry, label, legend, name_axes, panels, style
from probing_jax.report.figures.score_plots import layer_axis
from probing_jax.report.words import titles
from probing_jax.scores.records import Evaluation

_MOST_POINTS = 4000


def online_code(title: str, lengths: pd.DataFrame, curves: pd.DataFrame) -> Figure:
    """Compression by layer, and each probe's learning curve at the layer with its shortest code."""
    figure, (left, right) = panels(["description length", "learning curve"])
    figure.suptitle(label(title, 80), fontsize=10)
    sizes = pd.Series([], dtype=float)
    for position, (probe, codes) in enumerate(lengths.groupby("probe", sort=False)):
        totals = codes.dropna(subset="bits").groupby("layer")[["uniform_bits", "bits"]].sum()
        if totals.empty:
            continue
        compression = totals["uniform_bits"] / totals["bits"]
        layer = compression.idxmax()
        left.plot(compression, ms=3, **style(position))  # type: ignore[arg-type]
        curve = curves[(curves["probe"] == probe) & (curves["layer"] == layer)]
        curve = curve.groupby("block")[["trained_on", "accuracy"]].mean()
        sizes = curve["trained_on"]
        right.plot(sizes, curve["accuracy"], ms=3, label=entry(f"{probe} (curve: layer {layer})"), **style(position))  # type: ignore[arg-type]
    left.axhline(1, color=GREY, lw=1, ls=":", label="uniform code")
    layer_axis(left, "compression")
    if len(sizes):
        right.set_xscale("log")
        ticks = sizes.iloc[:: 1 + len(sizes) // 7]
        right.set_xticks(ticks, [f"{size:,.0f}" for size in ticks])
        right.xaxis.set_minor_locator(NullLocator())
    right.grid(axis="y", alpha=0.25, lw=0.5)
    name_axes(right, "training examples", "accuracy")
    legend(figure)
    return figure


def shown_label(e: Evaluation) -> int:
    """The label that stands for a multi-label task where only one can be shown: the commonest."""
    return int(np.nansum(e.labels, axis=0).argmax()) if e.task == "multilabel" else 0


def class_name(e: Evaluation, value: int) -> str:
    if e.task != "multilabel" and value < len(e.classes):
        return e.classes[value]
    return f"{e.label_names[shown_label(e)]} = {value}"


def projections(evaluations: Sequence[Evaluation]) -> Figure:
    names = titles(evaluations)
    shown = [(e, e.projection) for e in evaluations if e.projection]
    size = (5.4, 3.8) if len(shown) == 1 else (3.8, 3)
    figure, axes = panels([f"{names[e]}, layer {projection.layer}" for e, projection in shown], size=size)
    for ax, (e, projection) in zip(axes, shown, strict=True):
        y = e.labels[:, shown_label(e)]
        # In random order, so that no class is painted over another.
        rows = np.random.default_rng(0).permutation(np.flatnonzero(~np.isnan(y)))[:_MOST_POINTS]
        _scatter(figure, ax, e, projection.points[rows], y[rows])
        name_axes(ax, "first component", "second component")
    return figure


def _scatter(figure: Figure, ax: Axes, e: Evaluation, points: np.ndarray, y: np.ndarray) -> None:
    size = 7 if len(y) > 500 else 14
    if e.task == "regression" or y.max(initial=0) >= len(COLOURS):
        dots = ax.scatter(points[:, 0], points[:, 1], s=size, c=y, lw=0, rasterized=True)
        figure.colorbar(dots, ax=ax).set_label(label(e.label_names[0]), fontsize=9)
        return
    colours = np.array(COLOURS)[y.astype(int)]
    ax.scatter(points[:, 0], points[:, 1], s=size, c=colours, alpha=0.6, lw=0, rasterized=True)
    for value in np.unique(y).astype(int):
        ax.plot([], [], "o", ms=4, color=COLOURS[value], label=entry(class_name(e, value)))
    ax.legend(fontsize=7, loc="upper right", framealpha=0.7)


def interventions(shown: Mapping[str, pd.DataFrame]) -> Figure:
    figure, axes = panels(list(shown), share_y=True)
    order = list(pd.concat(shown.values())["probe"].unique())
    for ax, effects in zip(axes, shown.values(), strict=True):
        ax.axhline(0, color=GREY, lw=0.6)
        for (probe, direction, _), line in effects.groupby(["probe", "direction", "draw"], sort=False):
            line, look = line.sort_values("strength"), style(order.index(probe))
            if direction == "random":
                marker = "." if len(line) == 1 else ""
                ax.plot(
                    line["strength"],
                    line["change"],
                    color="#999999",
                    lw=0.7,
                    marker=marker,
                    label="random directions",
                    zorder=1,
                )
                continue
            ax.plot(line["strength"], line["change"], ms=4, label=entry(probe), **look)  # type: ignore[arg-type]
            ax.fill_between(line["strength"], line["low"], line["high"], color=look["color"], alpha=0.18, lw=0)
        name_axes(ax, "strength", "change in P(1) - P(0)")
    legend(figure)
    return figure
