"""Heat maps of held-out scores: heads, models by datasets, and transfer between datasets."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from probing_jax.report.figures.canvas import Plot, footnote
from probing_jax.report.figures.forms import Matrix, colour_range, heat_maps
from probing_jax.report.figures.series import CurvePoint, mean_chance, score
from probing_jax.report.words import dataset_names, model_names, short_names, subject, titles, unit_of
from probing_jax.scores.records import Evaluation, Run
from probing_jax.stats.comparison import compare, compare_pairs
from probing_jax.stats.comparison_table import cell_tests, group_by, probe_pairs, reference_probe
from probing_jax.stats.estimates import Side, default_metric, estimate
from probing_jax.stats.phrases import METRICS
from probing_jax.stats.places import where
from probing_jax.stats.selection import at_best_layers, best_layer
from probing_jax.stats.verdicts import MARGIN

# The names of a row and of a column -> the evaluations whose mean the cell shows.
Cells = Mapping[tuple[str, str], Sequence[Evaluation]]
_MOST_PROBES = 3


def heads(e: Evaluation, metric: str | None = None) -> Plot:
    metric = metric or default_metric(e)
    probes = [reference_probe(e), *(a for a, _ in probe_pairs(e))][:_MOST_PROBES]
    tables = [_by_head(e, estimate(e, probe, metric).value) for probe in probes]
    matrices = [
        Matrix(f"{probe} probe", table, colour_range(tables), METRICS[metric])
        for probe, table in zip(probes, tables, strict=True)
    ]
    figure = heat_maps(f"{METRICS[metric]} of each attention head\n{titles([e])[e]}", matrices, "layer", "head")
    tied = {probe: [e.places[position] for position in where(e, probe).tied] for probe in probes}
    for ax, probe, table in zip(figure.axes, probes, tables, strict=False):
        best = best_layer(e, probe, metric)
        ax.plot(table.columns.get_loc(best.layer), table.index.get_loc(best.head), "o", ms=5, mfc="none", mec="red")
        cells = [(table.columns.get_loc(layer), table.index.get_loc(head)) for layer, head in tied[probe]]
        ax.plot(*np.reshape(cells, (-1, 2)).T, ".", ms=2, color="red")
    places = figure.numbers[["panel", "layer", "head"]].to_numpy()
    figure.numbers["tied"] = [(layer, head) in tied[panel.removesuffix(" probe")] for panel, layer, head in places]
    footnote(figure, "Circled: the best head.\nDotted: heads that are not significantly worse.")
    figure.caption = "Each cell is a probe on one head's output. Among so many, the brightest owes something to luck."
    return figure


def head_differences(e: Evaluation) -> Plot:
    matrices = []
    for a, b in probe_pairs(e)[:_MOST_PROBES]:
        tests = compare([e], a, b).by_layer
        table, found = _by_head(e, tests["difference"].to_numpy()), _by_head(e, _differs(tests).to_numpy())
        matrices.append(Matrix(f"{a} - {b}", table, colour_range([table], signed=True), f"{a} - {b}", "", found))
    title = f"difference in {METRICS[default_metric(e)]} at each attention head\n{titles([e])[e]}"
    return _with_stars(heat_maps(title, matrices, "layer", "head"), matrices)


def _differs(tests: pd.DataFrame) -> pd.Series:
    return tests["verdict"].isin(["better", "worse"])


def _by_head(e: Evaluation, values: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame({**e.place_columns(), "value": values}).pivot(index="head", columns="layer", values="value")


def _with_stars(figure: Plot, matrices: Sequence[Matrix]) -> Plot:
    marks = [m.significant.to_numpy().any() for m in matrices if m.significant is not None]
    said = f"* a significant difference of more than {MARGIN}" if any(marks) else "No probe is clearly better"
    if marks:
        footnote(figure, f"{said}.")
    if any(m.table.isna().to_numpy().any() for m in matrices):
        figure.caption = "Hatched cells were not run, share no labels or could not be scored."
    return figure


def _shared_metric(run: Run, evaluations: Sequence[Evaluation]) -> str:
    """Under a paper's recipe, that of the paper's tables. Datasets of different metrics meet on AUROC."""
    if run.recipe == "default":
        metrics = {default_metric(e) for e in evaluations}
        return metrics.pop() if len(metrics) == 1 else "auroc"
    tasks = {e.task for e in evaluations}
    return "pr_auc" if "multilabel" in tasks else "r2" if tasks == {"regression"} else "accuracy"


def models_by_datasets(run: Run, evaluations: Sequence[Evaluation], metric: str | None = None) -> Plot:
    models, datasets = model_names(evaluations), short_names(e.eval for e in evaluations)
    cells = group_by(evaluations, lambda e: (models[e.title], datasets[e.eval]))
    return _scores_and_gain(run, cells, ("model", "dataset"), metric)


def transfer(run: Run, evaluations: Sequence[Evaluation], metric: str | None = None) -> Plot:
    """Of one model, or the mean over several."""
    return _scores_and_gain(run, _pairs(evaluations), ("trained on", "scored on"), metric)


def _pairs(evaluations: Sequence[Evaluation]) -> Cells:
    names = dataset_names(evaluations)
    return group_by(evaluations, lambda e: (names[e.train], names[e.eval]))


def _scores_and_gain(run: Run, cells: Cells, axes: tuple[str, str], metric: str | None) -> Plot:
    """The reference probe's scores, those of the first other probe, and their difference, as in the main table.

    Under a paper's recipe the scores are means over layers, as in the paper.
    """
    evaluations = [e for members in cells.values() for e in members]
    metric = metric or _shared_metric(run, evaluations)
    probes = [reference_probe(evaluations[0]), *(a for a, _ in probe_pairs(evaluations[0])[:1])]
    cells = {cell: [e for e in members if set(probes) <= set(e.probes)] for cell, members in cells.items()}
    at_best = run.recipe == "default"
    at = over = ""
    if deep := [e for e in evaluations if len(e.layers) > 1]:
        over = f", mean over {unit_of(deep[0])}s"
        at = f" at each probe's best {unit_of(deep[0])}" if at_best else over
    rows: list[CurvePoint] = []
    for cell, members in cells.items():
        if members:
            about = {**dict(zip(axes, cell, strict=True)), "examples": len(members[0].rows)}
            scored = [at_best_layers(e) if at_best else e for e in members]
            rows += [{"panel": probe, **about, **score(scored, probe, metric)} for probe in probes]
            if len(probes) > 1:
                b, a = probes
                c = compare_pairs([(Side(e, a), Side(e, b)) for e in members], a, b, metric, tests=len(cells))
                test = {"value": c.difference, "low": c.interval[0], "high": c.interval[1], "pvalue": c.pvalue}
                rows.append({"panel": f"{c.a} - {c.b}", **about, "metric": metric, **test, "verdict": c.verdict})
    numbers = pd.DataFrame(rows)
    tables = [_table(numbers, probe, axes, "value") for probe in probes]
    matrices = [
        Matrix(f"{probe} probe", table, colour_range(tables), METRICS[metric], ".2f")
        for probe, table in zip(probes, tables, strict=True)
    ]
    matrices += _gains(
        numbers, axes, {f"{a} - {probes[0]}": f"{a} - {probes[0]}{over}, in points of 0.01" for a in probes[1:]}
    )
    whose = "mean over " * any(len(members) > 1 for members in cells.values()) + subject(evaluations)
    guesses = {f"{mean_chance([e], metric):.2f}" for e in evaluations} - {"nan"}
    guess = f" (chance is {guesses.pop()})" if len(guesses) == 1 else ""
    return _finished(f"{METRICS[metric]}{at}{guess}\n{whose}", matrices, numbers, axes)


def transfer_by_layer(run: Run, evaluations: Sequence[Evaluation], metric: str | None = None) -> Plot:
    """One model's differences at the layers that patching chose, or else at up to four spread over the depth."""
    first, metric = evaluations[0], metric or _shared_metric(run, evaluations)
    (a, b), axes = probe_pairs(first)[0], ("trained on", "scored on")
    layers = [layer for layer in first.layers if layer in first.slots]
    layers = layers or [first.layers[i] for i in np.linspace(0, len(first.layers) - 1, 4).round().astype(int)]
    names = {layer: f"layer {layer}" + (f" ({first.slots[layer]})" if layer in first.slots else "") for layer in layers}
    tests = cell_tests([e for e in evaluations if {a, b} <= e.probes.keys()], a, b, metric)
    datasets = dataset_names(evaluations)
    about = {
        "panel": tests["layer"].map(names),
        axes[0]: tests["train"].map(datasets),
        axes[1]: tests["eval"].map(datasets),
    }
    numbers = pd.DataFrame({**about, "metric": metric, "value": tests["difference"]})
    numbers = numbers.join(tests[["low", "high", "pvalue", "score_a", "score_b", "verdict"]]).dropna(subset="panel")
    title = f"{METRICS[metric]} of {a} minus {b}, in points of 0.01\n{subject(evaluations)}"
    return _finished(title, _gains(numbers, axes, {name: name for name in names.values()}), numbers, axes)


def _table(numbers: pd.DataFrame, panel: str, axes: tuple[str, str], value: str) -> pd.DataFrame:
    down, across = (list(numbers[name].unique()) for name in axes)
    # The same order on both axes puts a transfer's in-domain cells on the diagonal.
    across = list(dict.fromkeys([*(name for name in down if name in across), *across]))
    table = numbers[numbers["panel"] == panel].pivot(index=axes[0], columns=axes[1], values=value)
    return table.reindex(index=down, columns=across)


def _gains(numbers: pd.DataFrame, axes: tuple[str, str], names: Mapping[str, str]) -> list[Matrix]:
    tables = {panel: 100 * _table(numbers, panel, axes, "value") for panel in names}
    found = {panel: _table(numbers, panel, axes, "verdict").isin(["better", "worse"]) for panel in names}
    return [
        Matrix(name, tables[panel], colour_range([*tables.values()], signed=True), "points", "+.1f", found[panel])
        for panel, name in names.items()
    ]


def _finished(title: str, matrices: Sequence[Matrix], numbers: pd.DataFrame, axes: tuple[str, str]) -> Plot:
    figure = heat_maps(title, matrices, axes[1], axes[0])
    figure.numbers = numbers
    return _with_stars(figure, matrices)
