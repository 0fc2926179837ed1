"""Which figures a run has data for, each with its file name and caption. Nothing is drawn until it is asked for."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from probing_jax.report.figures import evidence_plots, matrix_plots, score_plots
from probing_jax.report.figures.fonts import with_fallbacks
from probing_jax.report.words import short_names, titles
from probing_jax.scores import tables
from probing_jax.scores.records import Evaluation, Run
from probing_jax.stats.comparison_table import group_by
from probing_jax.stats.estimates import headline_metric

T = TypeVar("T")
# The figure's kind, what sets it apart from others of its kind, and how to draw it.
Found = Iterator[tuple[str, str, Callable[[], Figure]]]
PANELS, ROWS, COSINE_MODELS = 12, 40, 4

KINDS = {
    "layers": (
        "Scores by layer",
        "Held-out scores with 95% intervals from the spread between groups of examples. Dashed lines and hollow marks "
        "are shuffled labels, and grey ones are baselines that never see the model. A transfer shows the mean over its "
        "pairs of datasets.",
    ),
    "differences": (
        "Differences between probes",
        "Each probe minus the linear reference. The 95% bands hold for all layers at once.",
    ),
    "layer_groups": (
        "Scores by layer group and family",
        "The mean over a family's models and datasets at the layers chosen by patching, with 95% bands.",
    ),
    "models": (
        "Models and datasets",
        "Means over folds, labels and layers; a point is 0.01. Hatched cells were not run or could not be scored.",
    ),
    "labels": (
        "Scores by label",
        "Means over models, layers and folds, for up to 60 labels. Guessing scores about a label's prevalence.",
    ),
    "transfer": (
        "Transfer between datasets",
        "Means over the labels that two datasets share; hatched cells share none, or were not run. A point is 0.01.",
    ),
    "description_length": (
        "Description length and learning curve",
        "Compression is the length of a uniform code for the labels over that of an online code: the higher, the fewer "
        "examples a probe needs. A label that is mostly one class compresses without any help from the model.",
    ),
    "erasure": (
        "After linear erasure",
        "Scores once LEACE has removed all linear information about the labels from the training rows. Erasing can "
        "itself leave a trace of the labels, so only what rises above both chance and the dashed reference counts.",
    ),
    "pca": ("Principal components", "The two directions of most variance, which need not be those a probe uses."),
    "cosines": (
        "Cosines between probe directions",
        f"Values near 1 or -1 mean that two probes read the same direction. Up to {COSINE_MODELS} models are shown.",
    ),
    "intervention": (
        "Intervention",
        "The change in the model's answer when its residual stream is shifted along a probe's direction, with 95% "
        "bands, beside random directions of the same norm.",
    ),
    "patching": (
        "Activation patching",
        "The corrupted run's logit difference with one block output taken from the clean run. Dashed lines mark the "
        "layers chosen from it.",
    ),
}


@dataclass(frozen=True)
class Chart:
    """`name` is safe as a file name, and distinct within a run."""

    kind: str
    name: str
    subject: str
    _draw: Callable[[], Figure]

    def draw(self) -> Figure:
        return with_fallbacks(self._draw())


def charts(run: Run, results: pd.DataFrame, metric: str | None = None) -> list[Chart]:
    """Every figure of the run, in the order of `KINDS`. `metric` replaces the task's own in scores by layer."""
    found = [*_evidence(run)]
    experiments = group_by(run.real, lambda e: (e.experiment, e.task == "regression"))
    for (experiment, _), evaluations in experiments.items():
        fits = results[results["experiment"] == experiment]
        for kind, subject, draw in (*_scores(run, evaluations, metric), *_matrices(fits, evaluations)):
            found.append((kind, f"{experiment} {subject}".strip() if len(experiments) > 1 else subject, draw))
    named = []
    for kind in KINDS:
        same = [(subject, draw) for other, subject, draw in found if other == kind]
        for number, (subject, draw) in enumerate(same, 1):
            slug = re.sub(r"[^a-z0-9]+", "-", subject.lower())[:60].strip("-")
            named.append(Chart(kind, kind if len(same) == 1 else f"{kind}-{number}-{slug}".rstrip("-"), subject, draw))
    return named


def _pages(items: Sequence[T], size: int = PANELS) -> list[Sequence[T]]:
    """Runs of nearly equal length."""
    count = -(-len(items) // size)
    return [items[len(items) * page // count : len(items) * (page + 1) // count] for page in range(count)]


def _by_dataset(evaluations: Sequence[Evaluation], size: int = PANELS) -> Iterator[tuple[str, Sequence[Evaluation]]]:
    """Pages of evaluations: one if all fit, else some for each dataset, or for each model if it is the only one."""
    split = len(evaluations) > size and len({e.model for e in evaluations}) > 1
    for (dataset, _), members in group_by(evaluations, lambda e: (e.eval if split else "", headline_metric(e))).items():
        for page in _pages(members, size):
            yield dataset, page


def _scores(run: Run, evaluations: list[Evaluation], metric: str | None) -> Found:
    crossed = len(evaluations) > 1 and any(e.train != e.eval for e in evaluations)
    deep = [e for e in evaluations if len(e.layers) > 1]
    if crossed:
        models, names = group_by(deep, lambda e: e.model), short_names(e.model for e in deep)
        for part in _pages(list(models)):
            yield "layers", "", partial(score_plots.by_layer, run, {names[m]: models[m] for m in part}, metric)
    else:
        for subject, page in _by_dataset(deep):
            shown = {title: [e] for e, title in titles(page).items()}
            yield "layers", subject, partial(score_plots.by_layer, run, shown, metric)
        for subject, page in _by_dataset([e for e in deep if len(e.probes) > 1]):
            yield "differences", subject, partial(score_plots.differences, run, page)
    flat = [e for e in evaluations if len(e.layers) == 1]
    # A large transfer is left to its matrices.
    for subject, page in _by_dataset([] if crossed and len(flat) > ROWS else flat, ROWS):
        yield "layers", subject, partial(score_plots.by_model, run, page, metric)
    if slotted := [e for e in evaluations if set(e.slots) & set(e.layers)]:
        yield "layer_groups", "", partial(score_plots.by_slot, run, slotted)
    for subject, page in _by_dataset([e for e in evaluations if run.control(e, "erased")]):
        yield "erasure", subject, partial(score_plots.erasure, run, page)


def _matrices(fits: pd.DataFrame, evaluations: list[Evaluation]) -> Found:
    models = short_names(e.model for e in evaluations)
    if all(e.train == e.eval for e in evaluations):
        if len(evaluations) > 1:
            yield "models", "", partial(matrix_plots.models_by_datasets, fits, evaluations)
        for dataset, name in short_names(e.eval for e in evaluations if e.task == "multilabel").items():
            yield "labels", name, partial(score_plots.by_label, name, fits[fits["eval"] == dataset])
    elif all(len(e.layers) == 1 for e in evaluations):
        if len(models) > 1:
            yield "transfer", "mean", partial(matrix_plots.transfer, fits, evaluations, {"mean over models": {}})
        for page in _pages(list(models), 6):
            each = {models[model]: {"model": model} for model in page}
            yield "transfer", "by model", partial(matrix_plots.transfer, fits, evaluations, each)
    else:
        for model, members in group_by(evaluations, lambda e: e.model).items():
            shown = {f"{models[model]}, {name}": {"layer": layer} for name, layer in _few_layers(members[0]).items()}
            yield (
                "transfer",
                models[model],
                partial(matrix_plots.transfer, fits[fits["model"] == model], members, shown),
            )


def _few_layers(e: Evaluation) -> dict[str, int]:
    """The layers chosen by patching, else all of up to six, else six spread over the depth."""
    layers = [layer for layer in e.layers if layer in e.slots]
    layers = layers or [e.layers[i] for i in np.linspace(0, len(e.layers) - 1, 6).round().astype(int)]
    return {f"layer {layer}" + (f" ({e.slots[layer]})" if layer in e.slots else ""): layer for layer in layers}


def _evidence(run: Run) -> Found:
    if run.online:
        curves = tables.learning_curves(run)
        for title, lengths in _by_model_and_data(tables.description_lengths(run)).items():
            own = curves.merge(lengths[["model", "train"]].head(1))
            yield "description_length", title, partial(evidence_plots.online_code, title, lengths, own)
    projected = [e for e in run.real if e.projection]
    if projected:
        subject = f"the first {PANELS} of {len(projected)} evaluations" if len(projected) > PANELS else ""
        yield "pca", subject, partial(evidence_plots.projections, projected[:PANELS])
    models = short_names(e.model for e in run.real)
    for model, members in list(group_by(run.real, lambda e: e.model).items())[:COSINE_MODELS]:
        if cosines := matrix_plots.cosine_tables(members):
            yield "cosines", models[model], partial(matrix_plots.cosines, models[model], cosines)
    if run.interventions:
        effects = _by_model_and_data(tables.records_table(run.interventions))
        for page in _pages(list(effects)):
            yield "intervention", "", partial(evidence_plots.interventions, {title: effects[title] for title in page})
    for grid in run.patching:
        yield "patching", short_names([grid.model])[grid.model], partial(matrix_plots.patching, grid)


def _by_model_and_data(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    models, datasets = short_names(table["model"]), short_names(table["train"])
    return {f"{models[m]}, {datasets[d]}": part for (m, d), part in table.groupby(["model", "train"], sort=False)}
