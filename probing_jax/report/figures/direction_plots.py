"""The geometry of the activations: principal components, and cosines between the probes' directions."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from probing_jax.report.figures.series import Evaluations, pages
from probing_jax.report.words import class_name, plain, short_names, shown_label, subject, titles
from probing_jax.scores.charts import COLOURS, MARKERS, Chart, HeatMaps, Scale, Scatter, Style
from probing_jax.scores.records import Run, group_by
from probing_jax.stats.phrases import place_name
from probing_jax.stats.selection import best_layer

_MOST_POINTS, _MOST_VECTORS, _MOST_CLASSES, _MOST_MODELS = 4000, 200, 20, 4
_X, _Y = "first component", "second component"
_OWN_AXES = ("heads", "neurons", "router", "module:")  # Sites at which no two layers share a space.


def pca(run: Run) -> Iterator[Chart]:
    """A figure is of one dataset, so that its panels can share a legend."""
    projected = [e for e in run.real if e.projection][: 3 * _MOST_MODELS]
    for page in (page for members in group_by(projected, lambda e: e.eval).values() for page in pages(members)):
        parts, styles = [], {}
        for e, title in titles(page).items():
            assert e.projection
            y, (first, second) = e.labels[:, shown_label(e)], e.projection.points.T
            if e.task != "regression" and np.nanmax(y, initial=0) < _MOST_CLASSES:
                for value in np.unique(y[~np.isnan(y)]).astype(int):
                    styles[class_name(e, value)] = Style(COLOURS[value % 8], MARKERS[value // 8])
            panel = f"{title}, {place_name(e.projection.layer, e.projection.head)}"
            part = pd.DataFrame({"panel": panel, "row": e.rows, "value": y, _X: first, _Y: second}).dropna()
            part = part.iloc[:: 1 + len(part) // _MOST_POINTS]
            parts.append(part.assign(series=[class_name(e, int(value)) if styles else "" for value in part["value"]]))
        title = "principal components of the activations"
        caption = "The two directions of most variance, which need not be those that a probe uses."
        yield Scatter(title=title, numbers=pd.concat(parts), x=_X, y=_Y, styles=styles, caption=caption)


def cosines(run: Run) -> Iterator[Chart]:
    for members in list(group_by(run.real, lambda e: e.title).values())[:_MOST_MODELS]:
        if parts := dict(_cosine_panels(members)):
            yield HeatMaps(
                title=f"cosines between probe directions\n{subject(members)}",
                numbers=pd.concat(part.assign(panel=panel) for panel, part in parts.items()),
                x="against",
                y="direction",
                scales=dict.fromkeys(parts, Scale("cosine", ".2f", reach=1)),
                caption="Near 1 or -1, two probes read the same direction.",
            )


def _cosine_panels(evaluations: Evaluations) -> Iterator[tuple[str, pd.DataFrame]]:
    """Between one model's directions: across layers, across labels, and across probes and training sets."""
    fitted = {
        (e.train, probe): (e, scores.directions)
        for e in sorted(evaluations, key=lambda e: e.train == e.eval)
        for probe, scores in e.probes.items()
        if scores.directions is not None
    }
    if not fitted:
        return
    datasets = short_names(train for train, _ in fitted)
    names = {(train, probe): f"{datasets[train]}, " * (len(datasets) > 1) + probe for train, probe in fitted}
    key, (e, directions) = next(iter(fitted.items()))
    best = best_layer(e, key[1])
    place = best.layer, best.head
    if len(e.layers) > 1 and e.heads is None and not (e.site or e.reading.get("site", "")).startswith(_OWN_AXES):
        yield f"{plain(names[key])}: between layers", _cosines(directions, e.layers)
    if directions.shape[1] > 1:
        labels = (e.classes or range(directions.shape[1])) if e.task == "multiclass" else e.label_names
        vectors = directions[e.places.index(place), :, None]
        yield f"{plain(names[key])}: between labels, {place_name(*place)}", _cosines(vectors, labels)
    comparable = {
        names[key]: other[o.places.index(place)]
        for key, (o, other) in fitted.items()
        if place in o.places
        and other.shape[1:] == directions.shape[1:]
        and (other.shape[1] == 1 or list(o.label_names) == list(e.label_names))
    }
    if len(comparable) > 1:
        yield f"between probes, {place_name(*place)}", _cosines(np.stack([*comparable.values()]), list(comparable))


def _cosines(vectors: np.ndarray, names: Sequence[object]) -> pd.DataFrame:
    """For [items, outputs, width]: the mean cosine over the outputs that both items have a direction for."""
    vectors = np.nan_to_num(vectors[:_MOST_VECTORS]).astype(np.float64)
    norms = np.linalg.norm(vectors, axis=-1)
    unit = (vectors / np.where(norms > 0, norms, 1)[..., None]).reshape(len(vectors), -1)
    both = 1.0 * (norms > 0) @ (norms > 0).T
    cosines = unit @ unit.T / np.where(both > 0, both, np.nan)
    pairs = pd.MultiIndex.from_product([list(names)[:_MOST_VECTORS]] * 2, names=["direction", "against"])
    return pd.DataFrame({"value": cosines.ravel()}, pairs).reset_index()
