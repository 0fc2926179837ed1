"""The geometry of the activations: principal components, and cosines between the probes' directions."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from probing_jax.errors import InputError
from probing_jax.report.figures.series import Evaluations, pages
from probing_jax.report.words import (
    class_name,
    dataset_names,
    model_names,
    plain,
    position_of,
    short_names,
    shown_label,
    subject,
)
from probing_jax.scores.charts import COLOURS, MARKERS, Chart, HeatMaps, Scale, Scatter, Style
from probing_jax.scores.records import Evaluation, Run, group_by
from probing_jax.stats.choice import choose
from probing_jax.stats.comparison_table import reference_probe
from probing_jax.stats.phrases import place_name
from probing_jax.stats.selection import best_layer

_MOST_VECTORS, _MOST_CLASSES, _MOST_MODELS = 200, 20, 4
_X, _Y = "first component", "second component"
_OWN_AXES = ("heads", "neurons", "router", "module:")  # Sites at which no two layers share a space.


def pca(run: Run, layer: int | None = None, head: int | None = None) -> Iterator[Chart]:
    """A figure for each training set, with a panel for each model. The datasets of a transfer are overlaid."""
    projected = [e for e in run.real if e.components is not None]
    for members in group_by(projected, lambda e: (e.experiment, e.train)).values():
        for page in pages(list(group_by(members, lambda e: e.title).values())[: 2 * _MOST_MODELS], _MOST_MODELS):
            models, datasets = model_names(members), dataset_names(members)
            points = pd.concat(_points(e, own[0], models[e.title], datasets, layer, head) for own in page for e in own)
            overlaid = points["dataset"].nunique() > 1
            points["series"] = points["class"] + ", " + points["dataset"] if overlaid else points["class"]
            kinds = points.drop_duplicates("series").sort_values(["dataset", "value"])
            named = members[0].task != "regression" and len(kinds) <= _MOST_CLASSES
            styles = {
                name: Style(COLOURS[i % len(COLOURS)], MARKERS[(source + i // len(COLOURS)) % len(MARKERS)])
                for i, (name, source) in enumerate(zip(kinds["series"], kinds["dataset"].factorize()[0], strict=True))
            }
            yield Scatter(
                title=f"principal components of {datasets[members[0].train]}",
                numbers=points,
                x=_X,
                y=_Y,
                styles=styles if named else {},
                caption="The training set's two directions of most variance, which a probe need not use.",
            )


def _points(
    e: Evaluation, first: Evaluation, model: str, datasets: dict[str, str], layer: int | None, head: int | None
) -> pd.DataFrame:
    """By default at the best place of the panel's `first` evaluation."""
    assert e.components is not None and e.component_rows is not None
    known = np.isfinite(e.components).any(axis=(1, 2))
    if layer is None:
        position = choose(first.source or first, reference_probe(first)).best
        position = position if known[position] else int(known.argmax())
    elif not known[position := position_of(e, layer, head)]:
        raise InputError(
            f"There are no principal components at {place_name(layer, head)}: all examples have one vector there, or "
            "the result is of an earlier release, which kept those of one layer. Choose another, or run again."
        )
    rows = e.component_rows
    y = e.labels[rows, shown_label(e)]
    columns = {
        "panel": f"{model}, {place_name(*e.places[position])}",
        "dataset": e.columns["source"][rows].astype(str) if "source" in e.sliced else datasets[e.eval],
        "row": e.rows[rows],
        "class": ["" if e.task == "regression" or np.isnan(value) else class_name(e, int(value)) for value in y],
        "value": y,
    }
    return pd.DataFrame(columns | dict(zip((_X, _Y), e.components[position].T, strict=True))).dropna()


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
