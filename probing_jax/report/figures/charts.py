"""Which figures a run has data for, each with its file name. Nothing is drawn until it is asked for."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import pandas as pd

from probing_jax.controls.registry import CONTROLS
from probing_jax.report.figures import direction_plots, evidence_plots, layer_plots, matrix_plots, row_plots
from probing_jax.report.figures.canvas import COLOURS, Plot
from probing_jax.report.figures.fonts import with_fallbacks
from probing_jax.report.words import data_name, model_names, plotted_metric, short_names, subject, titles
from probing_jax.scores import tables
from probing_jax.scores.records import Evaluation, Run, title_of
from probing_jax.stats.comparison_table import group_by, probe_pairs, reference_probe
from probing_jax.stats.estimates import default_metric
from probing_jax.stats.slices import has_slices, slices

T = TypeVar("T")
# The figure's kind, what sets it apart from others of its kind, and how to draw it.
Found = Iterator[tuple[str, str, Callable[[], Plot]]]
PANELS, ROWS, MATRIX_ROWS, FEW = 8, 30, 14, 4

CONTROL_FIGURES = {control.name: control for control in CONTROLS if control.figure}
KINDS = (
    *("layers", "heads", "differences", "layer_groups", "sparsity", "models", "depth", "checkpoints", "transfer"),
    *("transfer_layers", "slices", "gains", "labels", "description_length"),
    *CONTROL_FIGURES,
    *("intervention", "patching", "pca", "cosines"),
)


@dataclass(frozen=True)
class Chart:
    """`name` is safe as a file name, and distinct within a run."""

    kind: str
    name: str
    _draw: Callable[[], Plot]

    def draw(self) -> Plot:
        with_fallbacks(figure := self._draw())
        return figure


def charts(run: Run, results: pd.DataFrame, metric: str | None = None) -> list[Chart]:
    """Every figure of the run, in the order of `KINDS`. `metric` replaces the task's own in figures of scores."""
    found = [*_evidence(run), *_geometry(run)]
    experiments = group_by(run.real, lambda e: (e.experiment, e.task == "regression"))
    for (experiment, _), evaluations in experiments.items():
        fits = results[results["experiment"] == experiment]
        if len(evaluations) > 1 and any(e.train != e.eval for e in evaluations):
            own = [*_transfer(run, evaluations, metric)]
        else:
            own = [*_each(run, evaluations, metric), *_across(run, evaluations, metric)]
            own += _labels(run, fits, evaluations)
        for kind, about, draw in (*own, *_between(run, evaluations, metric), *_any(run, evaluations, metric)):
            found.append((kind, f"{experiment} {about}" if len(experiments) > 1 else about, draw))
    named = []
    for kind in KINDS:
        same = [(about, draw) for other, about, draw in found if other == kind]
        for number, (about, draw) in enumerate(same, 1):
            slug = re.sub(r"[^a-z0-9]+", "-", about.lower())[:60].strip("-")
            named.append(Chart(kind, kind if len(same) == 1 else f"{kind}-{number}-{slug}".rstrip("-"), draw))
    return named


def _pages(items: Sequence[T], size: int = PANELS) -> list[Sequence[T]]:
    """Runs of nearly equal length."""
    count = -(-len(items) // size)
    return [items[len(items) * page // count : len(items) * (page + 1) // count] for page in range(count)]


def _by_dataset(evaluations: Sequence[Evaluation], size: int = PANELS) -> Iterator[tuple[str, Sequence[Evaluation]]]:
    """Pages of evaluations that share their axes: one if all fit, else some for each dataset."""
    split = len(evaluations) > size and len({e.title for e in evaluations}) > 1
    kinds = group_by(
        evaluations, lambda e: (e.eval * split, e.task == "multilabel", default_metric(e), e.heads is None)
    )
    for (dataset, *_), members in kinds.items():
        for page in _pages(members, size):
            yield dataset, page


def _by_model(evaluations: Sequence[Evaluation], size: int) -> Iterator[list[Evaluation]]:
    for page in _pages(list(group_by(evaluations, lambda e: e.title).values()), size):
        yield [e for members in page for e in members]


def _deep(e: Evaluation) -> bool:
    return len(set(e.layers)) > 1


def _each(run: Run, evaluations: list[Evaluation], metric: str | None) -> Found:
    for about, page in _by_dataset([e for e in evaluations if _deep(e)]):
        yield "layers", about, partial(layer_plots.by_layer, run, page, metric)
    for about, page in _by_dataset([e for e in evaluations if not _deep(e)], ROWS):
        yield "layers", about, partial(row_plots.by_model, run, page, metric)
    for about, page in _by_dataset([e for e in evaluations if _deep(e) and e.heads is None and probe_pairs(e)]):
        yield "differences", about, partial(layer_plots.differences, run, page)


def _across(run: Run, evaluations: list[Evaluation], metric: str | None) -> Found:
    grid = len({e.title for e in evaluations}) > 1 and len({e.eval for e in evaluations}) > 1
    if len(evaluations) > 1 and (grid or not any(map(_deep, evaluations))):
        for part in _by_model(evaluations, MATRIX_ROWS):
            yield "models", "", partial(matrix_plots.models_by_datasets, run, part, metric)
    elif len(evaluations) > 1:
        for about, page in _by_dataset(evaluations, ROWS):
            yield "models", about, partial(row_plots.by_model, run, page, metric or default_metric(page[0]))


def _between(run: Run, evaluations: list[Evaluation], metric: str | None) -> Found:
    """Models, or readings of one, on the same data. A transfer has too many pairs, so its own datasets stand in."""
    inside = [e for e in evaluations if e.train == e.eval] or evaluations
    layered = [e for e in inside if _deep(e) and e.heads is None]
    for members in group_by(layered, lambda e: (e.train, e.eval, reference_probe(e))).values():
        for page in _pages(members, len(COLOURS)) if len(members) > 1 else ():
            yield "depth", data_name(page[0]), partial(layer_plots.by_depth, page, metric)
    revised = [e for e in inside if e.revision]
    for members in group_by(revised, lambda e: (e.model, e.train, e.eval, e.site, e.pooling)).values():
        if len(members) > 1:
            yield "checkpoints", subject(members), partial(layer_plots.by_revision, run, members, metric)


def _labels(run: Run, fits: pd.DataFrame, evaluations: list[Evaluation]) -> Found:
    for dataset, members in group_by([e for e in evaluations if e.task == "multilabel"], lambda e: e.eval).items():
        own, metric = fits[fits["eval"] == dataset], plotted_metric(run, members[0])
        metric = metric if metric == "auroc" else "average_precision"
        yield "labels", data_name(members[0]), partial(row_plots.by_label, subject(members), own, metric)


def _transfer(run: Run, evaluations: list[Evaluation], metric: str | None) -> Found:
    for part in _by_model([e for e in evaluations if _deep(e)], PANELS // 2):
        yield "layers", "", partial(layer_plots.by_layer, run, part, metric)
    flat = [e for e in evaluations if not _deep(e)]
    for about, page in _by_dataset(flat if len(flat) <= 40 else [], 40):  # More are left to the matrices.
        yield "layers", about, partial(row_plots.by_model, run, page, metric)
    names = model_names(evaluations)
    if len(names) > 1 and len(flat) == len(evaluations):
        yield "transfer", "mean", partial(matrix_plots.transfer, run, evaluations, metric)
    for model, members in group_by(evaluations, lambda e: e.title).items():
        yield "transfer", names[model], partial(matrix_plots.transfer, run, members, metric)
        if _deep(first := members[0]) and first.heads is None and probe_pairs(first):
            yield "transfer_layers", names[model], partial(matrix_plots.transfer_by_layer, run, members, metric)


def _any(run: Run, evaluations: list[Evaluation], metric: str | None) -> Found:
    """What sweeps and transfers both have."""
    if slotted := [e for e in evaluations if set(e.slots) & set(e.layers)]:
        for families in _pages(list(group_by(slotted, lambda e: e.family or e.model).values()), PANELS // 2):
            yield "layer_groups", "", partial(layer_plots.by_slot, run, [e for family in families for e in family])
    for name, control in CONTROL_FIGURES.items():
        for about, page in _by_dataset([e for e in evaluations if run.control(e, control.roles[0])]):
            yield name, about, partial(layer_plots.of_control, run, page, control)
    for about, page in _by_dataset([e for e in evaluations if len(layer_plots.sparse_probes(e)) > 1]):
        yield "sparsity", about, partial(layer_plots.by_k, run, page, metric)
    for e, title in titles(evaluations).items():
        if e.heads is not None:
            yield "heads", title, partial(matrix_plots.heads, e, metric)
            if probe_pairs(e):
                yield "differences", title, partial(matrix_plots.head_differences, e)
        if not (e.sliced or (has_slices(e) and len(evaluations) <= FEW)) or slices(e).empty:
            continue
        if e.sliced:
            yield "slices", title, partial(row_plots.by_slice, run, e)
        if probe_pairs(e):
            yield "gains", title, partial(row_plots.gains, run, e)


def _geometry(run: Run) -> Found:
    projected = [e for e in run.real if e.projection][: FEW * 3]
    for dataset, members in group_by(projected, lambda e: e.eval).items():
        for page in _pages(members):
            yield "pca", dataset, partial(direction_plots.projections, page)
    names = model_names(run.real)
    for model, members in list(group_by(run.real, lambda e: e.title).items())[:FEW]:
        if cosines := direction_plots.cosine_tables(members):
            about = f"{names[model]}, {', '.join(short_names(e.train for e in members).values())}"
            yield "cosines", names[model], partial(direction_plots.cosines, about, cosines)


def _evidence(run: Run) -> Found:
    models, datasets = model_names(run.online), short_names(block.train for block in run.online)
    for about, blocks in group_by(run.online, lambda b: f"{models[title_of(b)]}, {datasets[b.train]}").items():
        yield "description_length", about, partial(evidence_plots.online_code, about, blocks)
    models, datasets = (short_names(getattr(x, name) for x in run.interventions) for name in ("model", "train"))
    effects = group_by(run.interventions, lambda x: f"{models[x.model]}, {datasets[x.train]}")
    for page in _pages(list(effects)):
        shown = {about: tables.records_table(effects[about]) for about in page}
        yield "intervention", "", partial(evidence_plots.interventions, shown)
    for grid in run.patching:
        yield "patching", short_names([grid.model])[grid.model], partial(evidence_plots.patching, grid)
