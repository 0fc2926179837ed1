"""The geometry of the activations: principal components, and cosines between the probes' directions."""

import math
from collections.abc import Mapping, Sequence

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from probing_jax.report.figures.canvas import COLOURS, Plot, entry, legend, name_axes, panels
from probing_jax.report.figures.forms import Matrix, colour_bar, heat_maps
from probing_jax.report.words import class_name, plain, short_names, shown_label, titles
from probing_jax.scores.records import Evaluation
from probing_jax.stats.phrases import place_name
from probing_jax.stats.selection import best_layer

_MOST_POINTS, _MOST_VECTORS, _MOST_CLASSES = 4000, 200, 20
_COMPONENTS = ["first component", "second component"]
_OWN_AXES = ("heads", "neurons", "router", "module:")  # Sites at which no two layers share a space.


def projections(evaluations: Sequence[Evaluation]) -> Plot:
    """Of one dataset, so that the panels can share a legend."""
    shown = [(e, e.projection, name) for e, name in titles(evaluations).items() if e.projection]
    names = [f"{name}, {place_name(projection.layer, projection.head)}" for _, projection, name in shown]
    columns = min(len(shown), 2)
    heights = [2.2 if columns == 1 else 1.3] * math.ceil(len(shown) / columns)
    figure, axes = panels("principal components of the activations", names, heights, columns)
    parts = []
    for ax, name, (e, projection, _) in zip(axes, names, shown, strict=True):
        y = e.labels[:, shown_label(e)]
        # In random order, so that no class is painted over another.
        rows = np.random.default_rng(0).permutation(np.flatnonzero(~np.isnan(y)))[:_MOST_POINTS]
        _scatter(figure, ax, e, projection.points[rows], y[rows])
        points = dict(zip(_COMPONENTS, projection.points[rows].T, strict=True))
        parts.append(pd.DataFrame({"panel": name, "row": e.rows[rows], "label": y[rows], **points}).sort_values("row"))
    name_axes(axes, _COMPONENTS[0], _COMPONENTS[1], columns)
    legend(figure)
    figure.numbers = pd.concat(parts)
    figure.caption = "The two directions of most variance, which need not be those that a probe uses."
    return figure


def _scatter(figure: Plot, ax: Axes, e: Evaluation, points: np.ndarray, y: np.ndarray) -> None:
    size = 3 if len(y) > 500 else 7
    ax.set(xticks=[], yticks=[])
    if e.task == "regression" or y.max(initial=0) >= _MOST_CLASSES:
        marks = ax.scatter(points[:, 0], points[:, 1], s=size, c=y, lw=0, rasterized=True)
        colour_bar(figure, marks, [ax], e.label_names[0])
        return
    many = y.max(initial=0) >= len(COLOURS)
    colours = mpl.colormaps["tab20"](range(_MOST_CLASSES)) if many else mpl.colors.to_rgba_array(COLOURS)
    ax.scatter(points[:, 0], points[:, 1], s=size, c=colours[y.astype(int)], alpha=0.6, lw=0, rasterized=True)
    for value in np.unique(y).astype(int):
        ax.plot([], [], "o", ms=3, color=colours[value], label=entry(class_name(e, value)))


def cosine_tables(evaluations: Sequence[Evaluation]) -> dict[str, pd.DataFrame]:
    """Cosines between one model's directions: across layers, across labels, and across probes and training sets."""
    fitted = {
        (e.train, probe): (e, scores.directions)
        for e in sorted(evaluations, key=lambda e: e.train == e.eval)
        for probe, scores in e.probes.items()
        if scores.directions is not None
    }
    if not fitted:
        return {}
    (first, probe), (e, directions) = next(iter(fitted.items()))
    datasets = short_names(train for train, _ in fitted)
    shown = f"{plain(datasets[first], 16)}, {probe}" if len(datasets) > 1 else probe
    best = best_layer(e, probe)
    place, tables = (best.layer, best.head), {}
    if len(e.layers) > 1 and e.heads is None and not (e.site or e.reading.get("site", "")).startswith(_OWN_AXES):
        tables[f"{shown}: between layers"] = _cosines(directions, e.layers)
    if directions.shape[1] > 1:
        names = (e.classes or range(directions.shape[1])) if e.task == "multiclass" else e.label_names
        vectors = directions[e.places.index(place), :, None]
        tables[f"{shown}: between labels, {place_name(*place)}"] = _cosines(vectors, names)
    comparable = {
        (f"{plain(datasets[train], 12)}, {name}" if len(datasets) > 1 else name): other[o.places.index(place)]
        for (train, name), (o, other) in fitted.items()
        if place in o.places
        and other.shape[1:] == directions.shape[1:]
        and (other.shape[1] == 1 or list(o.label_names) == list(e.label_names))
    }
    if len(comparable) > 1:
        tables[f"between probes, {place_name(*place)}"] = _cosines(np.stack([*comparable.values()]), list(comparable))
    return tables


def _cosines(vectors: np.ndarray, names: Sequence[object]) -> pd.DataFrame:
    """For [items, outputs, width]: the mean cosine over the outputs that both items have a direction for."""
    vectors, shown = np.nan_to_num(vectors[:_MOST_VECTORS]).astype(np.float64), list(names)[:_MOST_VECTORS]
    norms = np.linalg.norm(vectors, axis=-1)
    unit, present = (vectors / np.where(norms > 0, norms, 1)[..., None]).reshape(len(vectors), -1), 1.0 * (norms > 0)
    both = present @ present.T
    cosines = unit @ unit.T / np.where(both > 0, both, np.nan)
    return pd.DataFrame(cosines, pd.Index(shown, name="a"), pd.Index(shown, name="b"))


def cosines(subject: str, tables: Mapping[str, pd.DataFrame]) -> Plot:
    matrices = [Matrix(name, table, (-1, 1), "cosine", ".2f") for name, table in tables.items()]
    figure = heat_maps(f"cosines between probe directions\n{subject}", matrices)
    figure.numbers = figure.numbers.rename(columns={"value": "cosine"})
    figure.caption = "Near 1 or -1, two probes read the same direction."
    return figure
