"""A row of dots for each model, label or slice."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D

from probing_jax.report.figures.canvas import GREY, SMALL, Plot, entry, legend, style
from probing_jax.report.figures.forms import dots
from probing_jax.report.figures.series import control_captions, look_of, mean_chance, probe_looks, with_controls
from probing_jax.report.words import ERRORS, distinctions, plain, plotted_metric, subject, titles, unit_of
from probing_jax.scores.records import Evaluation, Run
from probing_jax.stats.comparison_table import probe_pairs, reference_probe
from probing_jax.stats.phrases import METRICS
from probing_jax.stats.selection import best_layer
from probing_jax.stats.slices import slices
from probing_jax.stats.verdicts import ALPHA

_MOST_LABELS, _MOST_SLICES, _MOST_PANELS = 60, 30, 8


def by_model(run: Run, evaluations: Sequence[Evaluation], metric: str | None = None) -> Plot:
    """Each evaluation at its best layer, or at its only one."""
    metric, looks, rows = metric or plotted_metric(run, evaluations[0]), probe_looks(run), []
    drawn = {e: with_controls(run, [e], metric) for e in evaluations}
    for e, name in distinctions(evaluations).items():
        for series, (own,), probe, _ in drawn[e]:
            best = best_layer(own, probe, metric)
            low, high = (np.nan, np.nan) if own.control else best.interval
            rows.append(
                {"row": name, "series": series, "metric": metric, "value": best.score, "low": low, "high": high}
            )
            if look := look_of(own, probe):
                looks[series] = {"color": looks[series]["color"], "marker": look.marker, "mfc": "none", "mew": 0.7}
        if not np.isnan(guess := mean_chance([e], metric)):
            rows.append({"row": name, "series": "chance", "metric": metric, "value": guess})
    looks["chance"] = {"color": GREY, "marker": "d", "mfc": "none", "mew": 0.7}
    numbers = pd.DataFrame({"panel": subject(evaluations), **pd.DataFrame(rows)})
    where = f" at each probe's best {unit_of(evaluations[0])}" * any(len(e.layers) > 1 for e in evaluations)
    figure = dots(f"held-out {METRICS[metric]}{where}", numbers, METRICS[metric], looks)
    legend(figure)
    figure.caption = control_captions([series for own in drawn.values() for series in own])
    return figure


def by_label(about: str, fits: pd.DataFrame, metric: str) -> Plot:
    """The commonest labels, in "auroc" or "average_precision", beside what guessing would score."""
    prevalence = fits.groupby("label")["prevalence"].mean().sort_values(ascending=False)
    scores = fits.groupby(["label", "probe"], sort=False)[metric].mean().unstack("probe", sort=False)
    guess = {"chance": 0.5} if metric == "auroc" else {"prevalence": prevalence}
    table = scores.assign(**guess).reindex(prevalence.index[:_MOST_LABELS])
    numbers = table.rename_axis("row").reset_index().melt("row", var_name="series")
    numbers = numbers.assign(panel=about, low=np.nan, high=np.nan)
    looks = {probe: style(position) for position, probe in enumerate(fits["probe"].unique())}
    looks |= {name: {"color": GREY, "marker": "|"} for name in guess}
    figure = dots(f"{METRICS[metric]} by label", numbers, METRICS[metric], looks)
    ax, figure.numbers = figure.axes[0], numbers[["panel", "row", "series", "value"]]
    for row in np.flatnonzero(table[scores.columns].isna().all(axis=1)).tolist():
        ax.text(0.5, row, "too rare to score", fontsize=SMALL, color=GREY, ha="center", va="center")
    ax.set_xlim(-0.02, 1.02)
    legend(figure)
    figure.caption = "Means over models, layers and folds."
    figure.caption += " Guessing scores about a label's prevalence." * ("prevalence" in guess)
    figure.caption += f" The commonest {_MOST_LABELS} labels are shown." * (len(prevalence) > _MOST_LABELS)
    return figure


def by_slice(run: Run, e: Evaluation) -> Plot:
    table, reference = slices(e), reference_probe(e)
    table = table[table["column"].isin(e.sliced) & table["probe"].isin([reference, *dict(probe_pairs(e)[:1])])]
    own = table[table["probe"] == reference]
    merit = own["score"].mask(own["metric"].isin(ERRORS), -own["score"])
    numbers = _rows(table, own.loc[merit.sort_values().index], ["score", "low", "high", "pvalue"])
    figure = dots(f"scores by slice, worst first\n{titles([e])[e]}", numbers, "", probe_looks(run))
    if any(own["metric"] == "error_rate"):
        figure.caption = "A slice with one class is judged by its error rate."
    return _finished(figure, METRICS, f"* unlike the rest ({reference})")


def gains(run: Run, e: Evaluation) -> Plot:
    (a, b), table = probe_pairs(e)[0], slices(e)
    table = table[table["probe"] == a]
    largest = table.sort_values("gain", key=abs, ascending=False).groupby(["column", "metric"]).head(_MOST_SLICES)
    numbers = _rows(
        table, largest.sort_values("gain", ascending=False), ["gain", "gain_low", "gain_high", "gain_pvalue"]
    )
    title = f"where the {a} probe gains on the {b} probe\n{titles([e])[e]}"
    figure = dots(title, numbers, "", probe_looks(run), "95%, all rows at once")
    for ax in figure.axes:
        ax.axvline(0, color=GREY, lw=0.6)
    figure.caption = f"To the right of zero the {a} probe is better."
    changes = {metric: f"{'fall' if metric in ERRORS else 'rise'} in {name}" for metric, name in METRICS.items()}
    return _finished(figure, changes, "* significant")


def _rows(table: pd.DataFrame, ordered: pd.DataFrame, values: list[str]) -> pd.DataFrame:
    """A panel for each column and metric, with its first slices in `ordered`. The last of `values` stars them."""
    keys = ["column", "metric", "value"]
    shown = ordered.groupby(keys[:2]).head(_MOST_SLICES).sort_values(keys[:2], kind="stable")
    shown = shown[shown.groupby(keys[:2]).ngroup() < _MOST_PANELS]
    cells = zip(*(shown[name].tolist() for name in ("value", "n", values[-1])), strict=True)
    names = [f"{'*' * (p < ALPHA)}{plain(value, 44)} ({n:,})" for value, n, p in cells]
    panel = shown["metric"].map(METRICS) + " by " + shown["column"] + " (examples)"
    rows = shown[keys].assign(row=names, panel=panel).merge(table, on=keys)
    numbers = rows[values].set_axis(["value", "low", "high", "pvalue"], axis=1)
    about = rows.rename(columns={"value": "slice", "probe": "series"})
    return about[["panel", "row", "column", "slice", "n", "series", "metric"]].join(numbers)


def _finished(figure: Plot, axis_names: Mapping[str, str], star: str) -> Plot:
    for ax, metric in zip(figure.axes, figure.numbers.drop_duplicates("panel")["metric"], strict=True):
        ax.set_xlabel(axis_names[metric])
    if figure.numbers["row"].str.startswith("*").any():
        figure.keys += (Line2D([], [], ls="", label=entry(star)),)
        figure.caption += " Stars allow for the number of slices."
    legend(figure)
    return figure
