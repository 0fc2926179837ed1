"""A row of dots for each model, label or slice."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from probing_jax.report.figures.series import Evaluations, Means, control_captions, is_transfer, series
from probing_jax.report.words import ERRORS, distinctions, plain, plotted_metric, subject, titles, unit_of
from probing_jax.scores.charts import GREY, Chart, Dots, Style
from probing_jax.scores.records import Run, group_by
from probing_jax.scores.tables import results_table
from probing_jax.stats.comparison_table import probe_pairs, reference_probe
from probing_jax.stats.phrases import METRICS
from probing_jax.stats.selection import best
from probing_jax.stats.slices import has_slices, slices
from probing_jax.stats.verdicts import ALPHA

_MOST_LABELS, _MOST_SLICES, _MOST_PANELS, _FEW = 60, 30, 8, 4


def at_best(run: Run, evaluations: Evaluations, metric: str) -> Chart:
    """Each evaluation at its best layer, or at its only one."""
    panel, means = subject(evaluations), Means(metric, "panel", "row", "series")
    for e, row in distinctions(evaluations).items():
        for name, side in series(run, [e], metric):
            means.add((panel, row, name), best(side))
        means.add_chance((panel, row, "chance"), e)
    where = f" at each probe's best {unit_of(evaluations[0])}" * any(len(e.layers) > 1 for e in evaluations)
    caption = control_captions(run, evaluations, metric)
    return Dots(title=f"held-out {METRICS[metric]}{where}", numbers=means.table(), x=METRICS[metric], caption=caption)


def labels(run: Run, evaluations: Evaluations, _: str | None) -> Iterator[Chart]:
    """The commonest labels, beside what guessing would score."""
    several = [e for e in evaluations if e.task == "multilabel" and not is_transfer(evaluations)]
    for members in group_by(several, lambda e: e.eval).values():
        fits = results_table(members)
        metric = "auroc" if plotted_metric(run, members[0]) == "auroc" else "average_precision"
        prevalence = fits.groupby("label")["prevalence"].mean().sort_values(ascending=False)
        scores = fits.groupby(["label", "probe"], sort=False)[metric].mean().unstack("probe", sort=False)
        guess = {"chance": 0.5} if metric == "auroc" else {"prevalence": prevalence}
        rare = {label: f"{label} (too rare to score)" for label in scores.index[scores.isna().all(axis=1)]}
        table = scores.assign(**guess).reindex(prevalence.index[:_MOST_LABELS]).rename(index=rare)
        yield Dots(
            title=f"{METRICS[metric]} by label",
            numbers=table.rename_axis("row")
            .reset_index()
            .melt("row", var_name="series")
            .assign(panel=subject(members)),
            x=METRICS[metric],
            caption=f"Means over models, layers and folds, for the {len(table)} commonest of {len(scores)} labels.",
            styles={"prevalence": Style(GREY, "|")},
        )


def by_slice(_run: Run, evaluations: Evaluations, _: str | None) -> Iterator[Chart]:
    for e, title in titles(evaluations).items():
        if e.sliced and len(table := slices(e)):
            reference = reference_probe(e)
            table = table[table["column"].isin(e.sliced) & table["probe"].isin([reference, *dict(probe_pairs(e)[:1])])]
            own = table[table["probe"] == reference]
            merit = own["score"].mask(own["metric"].isin(ERRORS), -own["score"])
            yield _slice_dots(
                table.assign(shown=table["metric"].map(METRICS)),
                own.loc[merit.sort_values().index],
                ["score", "low", "high", "pvalue"],
                title=f"scores by slice, worst first\n{title}",
                caption="A slice with one class is judged by its error rate.",
                note=f"* unlike the rest ({reference})",
            )


def gains(_run: Run, evaluations: Evaluations, _: str | None) -> Iterator[Chart]:
    changes = {metric: f"{'fall' if metric in ERRORS else 'rise'} in {name}" for metric, name in METRICS.items()}
    for e, title in titles(evaluations).items():
        if probe_pairs(e) and (e.sliced or (has_slices(e) and len(evaluations) <= _FEW)) and len(table := slices(e)):
            a, b = probe_pairs(e)[0]
            table = table[table["probe"] == a]
            largest = table.sort_values("gain", key=abs, ascending=False).groupby(["column", "metric"])
            yield _slice_dots(
                table.assign(shown=table["metric"].map(changes)),
                largest.head(_MOST_SLICES).sort_values("gain", ascending=False),
                ["gain", "gain_low", "gain_high", "gain_pvalue"],
                title=f"where the {a} probe gains on the {b} probe\n{title}",
                caption=f"To the right of zero the {a} probe is better.",
                note="* significant",
                interval="95%, all rows at once",
                guides={0: ""},
            )


def _slice_dots(table: pd.DataFrame, ordered: pd.DataFrame, values: list[str], note: str, **options: Any) -> Chart:
    """A panel for each column and metric, with its first slices in `ordered`. The last of `values` stars them."""
    keys = ["column", "metric", "value"]
    first = ordered.groupby(keys[:2]).head(_MOST_SLICES).sort_values(keys[:2], kind="stable")
    first = first[first.groupby(keys[:2]).ngroup() < _MOST_PANELS]
    cells = zip(first["value"], first["n"], first[values[-1]] < ALPHA, strict=True)
    rows = first[keys].assign(row=[f"{'*' * star}{plain(value, 44)} ({n:,})" for value, n, star in cells])
    rows = rows.merge(table, on=keys).rename(columns={"value": "slice", "probe": "series"})
    rows["panel"] = rows["shown"] + " by " + rows["column"] + " (examples)"
    about = rows[["panel", "row", "column", "slice", "n", "series", "metric"]]
    numbers = about.join(rows[values].set_axis(["value", "low", "high", "pvalue"], axis=1))
    return Dots(numbers=numbers, x="", note=note if np.any(first[values[-1]] < ALPHA) else "", **options)
