"""Curves of held-out scores: along layers, layer groups, relative depth, training checkpoints and sparsity.

Each function gives the charts of its kind for the evaluations of one experiment. A `metric` replaces the run's own.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from probing_jax.controls.base import Control
from probing_jax.controls.registry import compare_probes
from probing_jax.report.figures import matrix_plots, row_plots, series
from probing_jax.report.figures.series import PANELS, Evaluations, Means, by_dataset, by_groups, is_deep, is_transfer
from probing_jax.report.words import data_name, in_domain, model_names, plotted_metric, subject, titles, unit_of
from probing_jax.scores.charts import COLOURS, GREY, Chart, Curves, Style, style
from probing_jax.scores.records import BASELINE_LAYER, Evaluation, Run, group_by
from probing_jax.stats.comparison_table import probe_pairs, reference_probe
from probing_jax.stats.estimates import Side, default_metric, has_scores
from probing_jax.stats.phrases import METRICS
from probing_jax.stats.places import relative_depth
from probing_jax.stats.selection import best
from probing_jax.stats.verdicts import MARGIN
from probing_jax.support.phrases import listing

_MOST_ROWS = 40


def _curves(means: Means, what: str, **options: Any) -> Curves:
    numbers = means.table()
    name = METRICS[numbers["metric"].iloc[0]]
    return Curves(title=f"{name} {what}", numbers=numbers, x=numbers.columns[2], y=name, **options)


def _domains(groups: Mapping[str, list[Evaluation]]) -> dict[Evaluation, str]:
    """The panels of each group: scores on the dataset that was trained on are never averaged with those on others."""
    names = model_names([e for own in groups.values() for e in own])
    panels: dict[Evaluation, str] = {}
    for own in groups.values():
        whose = listing(dict.fromkeys(names[e.title] for e in own), 2)
        for crossed, members in sorted(group_by(own, lambda e: e.train != e.eval).items()):
            pairs = {data_name(e) for e in members}
            data = f"mean of {len(pairs)}" if len(pairs) > 1 else min(pairs)
            panels |= dict.fromkeys(members, f"{whose}\n{'cross-dataset' if crossed else 'in-domain'}: {data}")
    return panels


def _by_layer(run: Run, panels: Mapping[Evaluation, str], metric: str, what: str, roles: Sequence[str] = ()) -> Curves:
    means = Means(metric, "panel", "series", "layer")
    for panel, members in group_by(list(panels), panels.get).items():
        for name, side in series.series(run, members, metric, roles):
            for position, layer in enumerate(side.e.layers):
                means.add((panel, name, None if layer == BASELINE_LAYER else layer), side, position)
        for e in members:
            means.add_chance((panel, "chance", None), e)
    caption = "Intervals come from the spread between groups of held-out examples. "
    caption += series.control_captions(run, list(panels), metric)
    return _curves(means, what + ", mean over heads" * any(e.heads for e in panels), caption=caption)


def layers(run: Run, evaluations: Evaluations, metric: str | None) -> Iterator[Chart]:
    deep, flat = [e for e in evaluations if is_deep(e)], [e for e in evaluations if not is_deep(e)]
    if is_transfer(evaluations):
        for page in by_groups(group_by(deep, lambda e: e.title), PANELS // 2):
            panels = _domains(group_by(page, lambda e: e.title))
            yield _by_layer(run, panels, metric or plotted_metric(run, page[0]), f"by layer\n{subject(page)}")
    else:
        for page in by_dataset(deep):
            yield _by_layer(run, titles(page), metric or plotted_metric(run, page[0]), "by layer")
    if len(flat) <= _MOST_ROWS or not is_transfer(evaluations):  # More are left to the transfer's matrices.
        for page in by_dataset(flat, _MOST_ROWS):
            yield row_plots.at_best(run, page, metric or plotted_metric(run, page[0]))


def of_control(control: Control, run: Run, evaluations: Evaluations, metric: str | None) -> Iterator[Chart]:
    """For a control whose curves have a figure of their own."""
    for page in by_dataset([e for e in evaluations if run.control(e, control.roles[0])]):
        chart = _by_layer(run, titles(page), metric or default_metric(page[0]), control.figure, control.roles)
        yield replace(chart, caption=control.caption)


def differences(run: Run, evaluations: Evaluations, _: str | None) -> Iterator[Chart]:
    known = series.probe_styles(run)
    paired = [e for e in evaluations if probe_pairs(e)]
    for page in by_dataset([e for e in paired if is_deep(e) and not e.heads and not is_transfer(evaluations)]):
        numbers = pd.concat(
            compare_probes(run, [e], a, b).by_layer.assign(panel=panel, series=f"{a} - {b}", metric=default_metric(e))
            for e, panel in titles(page).items()
            for a, b in probe_pairs(e)
        )
        name = f"difference in {METRICS[default_metric(page[0])]}"
        yield Curves(
            title=f"{name} between probes",
            numbers=numbers.rename(columns={"difference": "value"}),
            x="layer",
            y=name,
            caption=f"A difference matters if it is significant (the band excludes zero) and above {MARGIN}.",
            styles={f"{a} - {b}": known[a] for e in page for a, b in probe_pairs(e)},
            interval="95%, all layers at once",
            guides={0: "", -MARGIN: f"margin, ±{MARGIN}", MARGIN: f"margin, ±{MARGIN}"},
        )
    yield from (matrix_plots.head_differences(e) for e in paired if e.heads)


def layer_groups(run: Run, evaluations: Evaluations, metric: str | None) -> Iterator[Chart]:
    slotted = [e for e in evaluations if set(e.slots) & set(e.layers)]
    for page in by_groups(group_by(slotted, lambda e: e.family or e.model), PANELS // 2):
        means = Means(metric or plotted_metric(run, page[0]), "panel", "series", "layer group")
        for e, panel in _domains(group_by(page, lambda e: e.family or e.model)).items():
            # One layer may fill several slots of a shallow model, as in "a,b".
            slots = [(slot, i) for i, layer in enumerate(e.layers) for slot in e.slots.get(layer, "") if slot.isalpha()]
            for probe in e.probes:
                for slot, position in sorted(slots):
                    means.add((panel, probe, slot), Side(e, probe), position)
        caption = "Patching chose each model's layers, from early (a) to last (d). Models of one family are averaged."
        yield _curves(means, f"by layer group\n{subject(page)}", caption=caption)


def depth(_: Run, evaluations: Evaluations, metric: str | None) -> Iterator[Chart]:
    """Models, or readings of one, on the same data."""
    layered = [e for e in in_domain(evaluations) if is_deep(e) and not e.heads]
    for (*_data, probe), members in group_by(layered, lambda e: (e.train, e.eval, reference_probe(e))).items():
        for page in series.pages(members, len(COLOURS)) if len(members) > 1 else ():
            names, means = model_names(page), Means(metric or default_metric(page[0]), "panel", "series", "depth")
            for e in page:
                for position, share in enumerate(relative_depth(e)):
                    means.add((subject(page), names[e.title], share), Side(e, probe), position)
            styles = {name: style(position) for position, name in enumerate(names.values())}
            caption = "Depth runs from a model's first block to its last."
            yield _curves(means, f"of the {probe} probe by relative depth", styles=styles, caption=caption)


def checkpoints(_: Run, evaluations: Evaluations, metric: str | None) -> Iterator[Chart]:
    """One model's revisions, in the order of the number in their names, and those without one last."""

    def step(e: Evaluation) -> float:
        return int(found[1]) if (found := re.match(r"[a-z_-]*(\d+)\b", e.revision, re.IGNORECASE)) else np.inf

    revised = [e for e in in_domain(evaluations) if e.revision]
    for members in group_by(revised, lambda e: (e.model, e.train, e.eval, e.site, e.pooling)).values():
        first = members[0]
        panel = ", ".join(filter(None, (subject(members), first.site, first.pooling)))
        means = Means(metric or default_metric(first), "panel", "series", "checkpoint")
        for e in sorted(members, key=step):
            for probe in e.probes:
                means.add((panel, probe, e.revision), best(Side(e, probe)))
        if len(members) > 1:
            caption = "Checkpoints are spaced evenly, whatever the steps between them."
            yield _curves(means, f"at the best {unit_of(first)}, by training checkpoint", caption=caption)


def _sparse_probes(e: Evaluation) -> dict[str, int]:
    """Each probe whose fits read a set number of features, and that k. An L1 penalty's number varies."""
    found = {}
    for probe, scores in e.probes.items():
        if scores.support is not None and (fits := has_scores(e, probe).sum(axis=(0, 2))).any():
            counts = scores.support.sum(axis=2) / np.where(fits, fits, np.nan)
            if 0 < np.nanmedian(counts) == (k := int(np.nanmax(counts))):
                found[probe] = k
    return found


def sparsity(_: Run, evaluations: Evaluations, metric: str | None) -> Iterator[Chart]:
    for page in by_dataset([e for e in evaluations if len(_sparse_probes(e)) > 1]):
        means, styles = Means(metric or default_metric(page[0]), "panel", "series", "k"), {"sparse": style(2)}
        for e, panel in titles(page).items():
            for probe, k in _sparse_probes(e).items():
                means.add((panel, "sparse", k), best(Side(e, probe)))
            if (dense := reference_probe(e)) not in _sparse_probes(e):
                styles[name := f"{dense}, all features"] = Style(GREY, line="--")
                means.add((panel, name, None), best(Side(e, dense)))
        what = f"at the best {unit_of(page[0])}, reading only k features"
        yield _curves(means, what, log=True, styles=styles, caption="Each fold chooses them on its training rows.")
