"""Heat maps of held-out scores: heads, models by datasets, and transfer between datasets."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from probing_jax.report.figures import row_plots
from probing_jax.report.figures.series import Evaluations, Means, by_dataset, by_groups, is_deep, is_transfer
from probing_jax.report.words import dataset_names, model_names, subject, titles, unit_of
from probing_jax.scores.charts import Chart, HeatMaps, Scale
from probing_jax.scores.records import Evaluation, Run, group_by
from probing_jax.stats.comparison import compare, compare_pairs
from probing_jax.stats.comparison_table import probe_pairs, reference_probe
from probing_jax.stats.estimates import Side, chance, default_metric, estimate
from probing_jax.stats.phrases import METRICS
from probing_jax.stats.places import where
from probing_jax.stats.selection import best
from probing_jax.stats.verdicts import MARGIN

_MOST_PROBES, _MOST_MODELS, _MOST_ROWS = 3, 14, 30
_POINTS = Scale("points", "+.1f", reach=1e-3, factor=100)
_PAIR = ("trained on", "scored on")


def heads(_: Run, evaluations: Evaluations, metric: str | None) -> Iterator[Chart]:
    for e, title in titles([e for e in evaluations if e.heads]).items():
        shown, parts = metric or default_metric(e), {}
        for probe in [reference_probe(e), *dict(probe_pairs(e))][:_MOST_PROBES]:
            found = where(e, probe)
            part = pd.DataFrame({**e.place_columns(), "value": estimate(e, probe, shown).value})
            part["tied"] = part.index.isin(found.tied)
            part["mark"] = np.select([part.index == found.best, part["tied"]], ["○", "•"], "")
            parts[f"{probe} probe"] = part
        yield HeatMaps(
            title=f"{METRICS[shown]} of each attention head\n{title}",
            numbers=pd.concat(part.assign(panel=panel) for panel, part in parts.items()),
            x="layer",
            y="head",
            scales=dict.fromkeys(parts, Scale(METRICS[shown])),
            caption="Each cell is a probe on one head's output. Among so many, the brightest owes something to luck.",
            note="Circled: the best head.\nDotted: heads that are not significantly worse.",
        )


def head_differences(e: Evaluation) -> Chart:
    tests = {f"{a} - {b}": compare([e], a, b).by_layer for a, b in probe_pairs(e)[:_MOST_PROBES]}
    numbers = pd.concat(table.assign(panel=panel) for panel, table in tests.items())
    title = f"difference in {METRICS[default_metric(e)]} at each attention head\n{titles([e])[e]}"
    scales = {panel: Scale(panel, reach=1e-3) for panel in tests}
    return _starred(title, numbers.rename(columns={"difference": "value"}), ("head", "layer"), scales)


def _starred(title: str, numbers: pd.DataFrame, axes: tuple[str, str], scales: Mapping[str, Scale]) -> Chart:
    """With a star where the verdict is a difference."""
    note = ""
    if "verdict" in numbers:
        differs = numbers["verdict"].isin(["better", "worse"])
        numbers = numbers.assign(mark=np.where(differs, "*", ""))
        note = f"* a significant difference of more than {MARGIN}." if differs.any() else "No probe is clearly better."
    return HeatMaps(title=title, numbers=numbers, y=axes[0], x=axes[1], scales=scales, note=note)


def _shared_metric(run: Run, evaluations: Evaluations) -> str:
    """Under a paper's recipe, that of the paper's tables. Datasets of different metrics meet on AUROC."""
    if run.recipe == "default":
        metrics = {default_metric(e) for e in evaluations}
        return metrics.pop() if len(metrics) == 1 else "auroc"
    tasks = {e.task for e in evaluations}
    return "pr_auc" if "multilabel" in tasks else "r2" if tasks == {"regression"} else "accuracy"


def models(run: Run, evaluations: Evaluations, metric: str | None) -> Iterator[Chart]:
    """A matrix of models and datasets; or dots, where only one of the two varies."""
    if len(evaluations) == 1 or is_transfer(evaluations):
        return
    by_model = group_by(evaluations, lambda e: e.title)
    if any(map(is_deep, evaluations)) and 1 in (len(by_model), len({e.eval for e in evaluations})):
        for page in by_dataset(evaluations, _MOST_ROWS):
            yield row_plots.at_best(run, page, metric or default_metric(page[0]))
        return
    names, datasets = model_names(evaluations), dataset_names(evaluations)
    for page in by_groups(by_model, _MOST_MODELS):
        cells = group_by(page, lambda e: (names[e.title], datasets[e.eval]))
        yield _scores_and_gain(run, cells, ("model", "dataset"), metric)


def transfer(run: Run, evaluations: Evaluations, metric: str | None) -> Iterator[Chart]:
    """Of each model. Where all have one layer, their mean comes first."""
    names = dataset_names(evaluations)
    parts: list[Evaluations] = [*group_by(evaluations, lambda e: e.title).values()]
    if len(parts) > 1 and not any(map(is_deep, evaluations)):
        parts.insert(0, evaluations)
    for part in parts if is_transfer(evaluations) else ():
        yield _scores_and_gain(run, group_by(part, lambda e: (names[e.train], names[e.eval])), _PAIR, metric)


def _scores_and_gain(run: Run, cells: Mapping[tuple, Evaluations], axes: tuple[str, str], metric: str | None) -> Chart:
    """The reference probe's scores, those of the first other probe, and their difference, as in the main table.

    `cells` has the evaluations whose mean each shows. Under a paper's recipe the scores are means over layers.
    """
    evaluations = [e for members in cells.values() for e in members]
    metric = metric or _shared_metric(run, evaluations)
    pair = probe_pairs(evaluations[0])[:1]
    probes = [reference_probe(evaluations[0]), *dict(pair)]
    at_best, at, over = run.recipe == "default", "", ""
    if deep := [e for e in evaluations if len(e.layers) > 1]:
        over = f", mean over {unit_of(deep[0])}s"
        at = f" at each probe's best {unit_of(deep[0])}" if at_best else over
    means, gains = Means(metric, "panel", *axes), []
    scales = {f"{probe} probe": Scale(METRICS[metric], ".2f") for probe in probes}
    for cell, members in cells.items():
        members = [e for e in members if set(probes) <= set(e.probes)]
        for side in (Side(e, probe) for probe in probes for e in members):
            means.add((f"{side.probe} probe", *cell), best(side) if at_best else side)
        for a, b in pair if members else ():
            c = compare_pairs([(Side(e, a), Side(e, b)) for e in members], a, b, metric, tests=len(cells))
            scales[panel := f"{a} - {b}{over}, in points of 0.01"] = _POINTS
            gains.append((panel, *cell, metric, c.difference, *c.interval, c.pvalue, c.verdict))
    numbers = means.table()
    if gains:
        numbers = pd.concat([numbers, pd.DataFrame(gains, columns=[*numbers, "pvalue", "verdict"])])
    whose = "mean over " * any(len(members) > 1 for members in cells.values()) + subject(evaluations)
    guesses = {f"{chance(e, metric):.2f}" for e in evaluations} - {"nan"}
    guess = f" (chance is {guesses.pop()})" if len(guesses) == 1 else ""
    return _starred(f"{METRICS[metric]}{at}{guess}\n{whose}", numbers, axes, scales)


def transfer_layers(run: Run, evaluations: Evaluations, metric: str | None) -> Iterator[Chart]:
    """Each model's differences at the layers that patching chose, or else at up to four spread over the depth."""
    datasets = dataset_names(evaluations)
    layered = [e for e in evaluations if is_deep(e) and not e.heads and probe_pairs(e) and is_transfer(evaluations)]
    for ((a, b), _), members in group_by(layered, lambda e: (probe_pairs(e)[0], e.title)).items():
        first, shown = members[0], metric or _shared_metric(run, members)
        spread = [first.layers[i] for i in np.linspace(0, len(first.layers) - 1, 4).round().astype(int)]
        panels = {layer: f"layer {layer} ({first.slots[layer]})" for layer in first.layers if layer in first.slots}
        panels = panels or {layer: f"layer {layer}" for layer in spread}
        parts = []
        for e in members:
            tests = compare_pairs([(Side(e, a), Side(e, b))], a, b, shown, tests=len(members)).by_layer
            cell = dict(zip(_PAIR, (datasets[e.train], datasets[e.eval]), strict=True))
            parts.append(tests.assign(panel=tests["layer"].map(panels), **cell, metric=shown))
        numbers = pd.concat(parts).dropna(subset="panel").rename(columns={"difference": "value"})
        title = f"{METRICS[shown]} of {a} minus {b}, in points of 0.01\n{subject(members)}"
        yield _starred(title, numbers, _PAIR, dict.fromkeys(panels.values(), _POINTS))
