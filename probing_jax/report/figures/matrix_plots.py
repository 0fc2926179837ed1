"""Heat maps: patching, models by datasets, transfer between datasets, and cosines between directions."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from probing_jax.report.figures.canvas import colour_bar, colour_range, heat_map, label, name_axes, panels
from probing_jax.report.words import METRICS, plain, short_names
from probing_jax.scores.records import Evaluation, PatchingGrid
from probing_jax.stats.comparison_table import group_by, probe_pairs, reference_probe
from probing_jax.stats.selection import best_layer

_MOST_VECTORS = 200


def patching(p: PatchingGrid) -> Figure:
    """Of the prefix that the prompts share, where no patch changes anything, only the last tokens are shown."""
    start = max(0, int(np.argmax(np.abs(p.grid - p.corrupted).max(axis=0) > 1e-3)) - 3)
    layers, tokens = p.grid[:, start:].shape
    figure, (ax,) = panels([p.model], size=(float(np.clip(2 + 0.22 * tokens, 5, 12)), 4.2))
    # Unpatched cells sit at the corrupted run's value, so that is where the scale starts.
    low, high = colour_range([pd.DataFrame(p.grid), pd.DataFrame([p.clean, p.corrupted])], signed=False)
    table = pd.DataFrame(p.grid, columns=[token.replace("\n", "\\n") for token in p.tokens]).iloc[:, start:]
    image = heat_map(ax, table, (low, high), most=60)
    image.set_cmap("Blues" if p.clean >= p.corrupted else "Blues_r")
    ax.set_yticks(range(0, layers, max(1, layers // 10)), map(str, range(0, layers, max(1, layers // 10))))
    ax.set_ylim(-0.5, layers - 0.5)
    for layer, slots in group_by(sorted(p.chosen), p.chosen.get).items():
        ax.axhline(layer, color="#D55E00", lw=0.9, ls="--")
        text = label(f" {', '.join(slots)}: {layer}")
        ax.text(1, layer, text, transform=ax.get_yaxis_transform(), color="#B04A00", fontsize=8, va="center")
    name_axes(ax, "token", "layer")
    colour_bar(figure, image, [ax], f"logit difference (corrupted {p.corrupted:.2f}, clean {p.clean:.2f})")
    return figure


def paper_metric(evaluations: Sequence[Evaluation]) -> str:
    tasks = {e.task for e in evaluations}
    return "pr_auc" if "multilabel" in tasks else "r2" if tasks == {"regression"} else "accuracy"


def _cells(fits: pd.DataFrame, evaluations: Sequence[Evaluation]) -> tuple[pd.DataFrame, str, str]:
    """Per model, train, eval and layer: the reference probe's `score` and the other's `gain`; and a name for each."""
    metric, reference, pairs = paper_metric(evaluations), reference_probe(evaluations[0]), probe_pairs(evaluations[0])
    cell = ["model", "train", "eval", "layer"]
    scores = fits.groupby([*cell, "label", "probe"], sort=False)[metric].mean().unstack("probe")
    cells = pd.DataFrame({"score": scores[reference]})
    if pairs:
        cells["gain"] = 100 * (scores[pairs[0][0]] - scores[reference])
    gain = f"{pairs[0][0]} - {reference}, {METRICS[metric]} points" if pairs else ""
    return cells.groupby(cell, sort=False).mean().reset_index(), f"{reference}, {METRICS[metric]}", gain


def _matrix(cells: pd.DataFrame, order: pd.DataFrame, rows: str, columns: str, value: str) -> pd.DataFrame:
    down, across = short_names(order[rows].unique()), short_names(order[columns].unique())
    if rows == "train":  # The same order on both axes puts the in-domain cells on the diagonal.
        across = {**{name: across[name] for name in down if name in across}, **across}
    table = cells.groupby([rows, columns])[value].mean().unstack(columns)
    return table.reindex(index=list(down), columns=list(across)).rename(index=down, columns=across)


def models_by_datasets(fits: pd.DataFrame, evaluations: Sequence[Evaluation]) -> Figure:
    cells, score, gain = _cells(fits, evaluations)
    shown = {"gain": gain, "score": score} if gain else {"score": score}
    size = (3 + 0.42 * min(cells["eval"].nunique(), 12), 1.5 + 0.22 * min(cells["model"].nunique(), 40))
    figure, axes = panels(list(shown.values()), size=size)
    for ax, value in zip(axes, shown, strict=True):
        table = _matrix(cells, fits, "model", "eval", value)
        image = heat_map(ax, table, colour_range([table], value == "gain"), "+.1f" if value == "gain" else ".2f")
        colour_bar(figure, image, [ax], "")
    return figure


def transfer(
    fits: pd.DataFrame, evaluations: Sequence[Evaluation], shown: Mapping[str, Mapping[str, object]]
) -> Figure:
    """A train x eval matrix for each title in `shown`, over the cells that have its values (a model, a layer)."""
    cells, score, gain = _cells(fits, evaluations)
    tables = []
    for wanted in shown.values():
        part = cells
        for column, value in wanted.items():
            part = part[part[column] == value]
        tables.append(_matrix(part, fits, "train", "eval", "gain" if gain else "score"))
    rows, columns = (min(count, 12) for count in tables[0].shape)
    size = (1.7 + 0.38 * max(columns, 4), 1.4 + 0.28 * max(rows, 3))
    figure, axes = panels(list(shown), size=(size[0] + (len(tables) == 1), size[1]))
    for ax, table in zip(axes, tables, strict=True):
        image = heat_map(ax, table, colour_range(tables, bool(gain)), "+.1f" if gain else ".2f")
        name_axes(ax, "scored on", "trained on")
    colour_bar(figure, image, axes, gain or score)
    return figure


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
    layer = best_layer(e, probe).layer
    tables = {}
    if len(e.layers) > 1:
        tables[f"{shown}: between layers"] = _cosines(directions, e.layers)
    if directions.shape[1] > 1:
        names = (e.classes or range(directions.shape[1])) if e.task == "multiclass" else e.label_names
        tables[f"{shown}: between labels, layer {layer}"] = _cosines(
            directions[list(e.layers).index(layer), :, None], names
        )
    comparable = {
        (f"{plain(datasets[train], 16)}, {name}" if len(datasets) > 1 else name): other[list(o.layers).index(layer)]
        for (train, name), (o, other) in fitted.items()
        if layer in o.layers
        and other.shape[1:] == directions.shape[1:]
        and (other.shape[1] == 1 or list(o.label_names) == list(e.label_names))
    }
    if len(comparable) > 1:
        tables[f"between probes, layer {layer}"] = _cosines(np.stack(list(comparable.values())), list(comparable))
    return tables


def _cosines(vectors: np.ndarray, names: Sequence[object]) -> pd.DataFrame:
    """For [items, outputs, width]: the mean cosine over the outputs that both items have a direction for."""
    vectors, shown = np.nan_to_num(vectors[:_MOST_VECTORS]).astype(np.float64), list(names)[:_MOST_VECTORS]
    norms = np.linalg.norm(vectors, axis=-1)
    unit, present = (vectors / np.where(norms > 0, norms, 1)[..., None]).reshape(len(vectors), -1), 1.0 * (norms > 0)
    both = present @ present.T
    return pd.DataFrame(unit @ unit.T / np.where(both > 0, both, np.nan), shown, shown)


def cosines(model: str, tables: Mapping[str, pd.DataFrame]) -> Figure:
    many = any(len(table) > 12 and "labels" in title for title, table in tables.items())
    figure, axes = panels(list(tables), size=(5.4, 4.8) if many else (4.4 if len(tables) == 1 else 3.9, 3.2), columns=2)
    for ax, (title, table) in zip(axes, tables.items(), strict=True):
        image = heat_map(ax, table, (-1, 1), ".2f" if len(table) <= 7 else "", 10 if title.endswith("layers") else 36)
        ax.tick_params(labelsize=7)
    figure.suptitle(label(model), fontsize=10)
    colour_bar(figure, image, axes, "cosine")
    return figure
