"""Every kind of figure, by the section of the report that shows it. A run has those for which it has data."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from probing_jax.controls.registry import CONTROLS
from probing_jax.report import causal
from probing_jax.report.figures import direction_plots, layer_plots, matrix_plots, row_plots
from probing_jax.report.figures.confusion import confusion
from probing_jax.report.figures.series import Evaluations, probe_styles
from probing_jax.scores.charts import Chart
from probing_jax.scores.records import Run, group_by

Maker = Callable[[Run], Iterable[Chart]]
AT_A_LAYER = ("pca", "confusion")


class Named(NamedTuple):
    """`name` is safe as a file name, and distinct within a run. The last two are known once it is drawn."""

    kind: str
    name: str
    chart: Chart
    caption: str = ""
    png: str = ""


def sections(
    metric: str | None = None, asked: bool = False, layer: int | None = None, head: int | None = None
) -> dict[str, dict[str, Maker]]:
    """`layer` and `head` are for the kinds in `AT_A_LAYER`. Two classes get a confusion matrix only if `asked`."""
    tasks = ("multiclass", "binary") if asked else ("multiclass",)

    def each(maker: Callable[[Run, Evaluations, str | None], Iterable[Chart]]) -> Maker:
        return partial(_of_each_experiment, maker, metric)

    of_controls = {kind: maker for c in CONTROLS if not c.flag for kind, maker in c.charts().items()}
    of_controls |= {c.name: each(partial(layer_plots.of_control, c)) for c in CONTROLS if c.figure}
    return {
        "Layers": {
            "layers": each(layer_plots.layers),
            "heads": each(matrix_plots.heads),
            "differences": each(layer_plots.differences),
            "layer_groups": each(layer_plots.layer_groups),
        },
        **{c.name.replace("_", " ").capitalize(): dict(c.charts()) for c in CONTROLS if c.flag},
        "Models": {
            "models": each(matrix_plots.models),
            "depth": each(layer_plots.depth),
            "checkpoints": each(layer_plots.checkpoints),
        },
        "Transfer": {"transfer": each(matrix_plots.transfer), "transfer_layers": each(matrix_plots.transfer_layers)},
        "Slices and labels": {
            "confusion": partial(confusion, tasks=tasks, layer=layer, head=head),
            "slices": each(row_plots.by_slice),
            "gains": each(row_plots.gains),
            "labels": each(row_plots.labels),
        },
        "Sparse probes": {"sparsity": each(layer_plots.sparsity)},
        "As a monitor": {},
        "Controls": of_controls,
        "Causes": {"intervention": causal.intervention_charts, "patching": causal.patching_charts},
        "Geometry": {"pca": partial(direction_plots.pca, layer=layer, head=head), "cosines": direction_plots.cosines},
    }


def charts(run: Run, metric: str | None = None, only: str | None = None, **place: int | None) -> Iterator[Named]:
    """Those of `only` one kind, or all. `metric` replaces the run's own in figures of scores."""
    styles = probe_styles(run)
    for makers in sections(metric, only is not None, **place).values():
        for kind in (kind for kind in makers if only in (None, kind)):
            found = [chart for chart in makers[kind](run) if len(chart.numbers)]
            for number, chart in enumerate(found, 1):
                about = chart.title.partition("\n")[2] or chart.numbers["panel"].iloc[0]
                slug = re.sub(r"[^a-z0-9]+", "-", about.lower())[:60].strip("-")
                name = kind if len(found) == 1 else f"{kind}-{number}-{slug}".rstrip("-")
                yield Named(kind, name, replace(chart, styles={**styles, **chart.styles}))


def _of_each_experiment(maker: Callable[..., Iterable[Chart]], metric: str | None, run: Run) -> Iterator[Chart]:
    """The probes of trees are drawn apart, by their metrics."""
    parts = group_by([part for e in run.evaluations for part in e.by_metric().items()], lambda part: part[0])
    for own, members in parts.items():
        if metric in parts and metric != own:
            continue
        part = run if len(parts) == 1 else replace(run, evaluations=[e for _, e in members])
        for evaluations in group_by(part.real, lambda e: (e.experiment, e.task == "regression")).values():
            yield from maker(part, evaluations, metric)
