"""Draws a chart with Matplotlib: as curves, rows of dots, a scatter plot or heat maps."""

import math
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.ticker import MaxNLocator
from pandas.api.types import is_integer_dtype, is_numeric_dtype

from probing_jax.report.figures import canvas
from probing_jax.report.figures.canvas import LINE, SMALL, Plot, label, panels, slanted, tick_names, wrapped
from probing_jax.report.figures.fonts import add_fallbacks
from probing_jax.scores.charts import GREY, Chart, Curves, Dots, HeatMaps, Scale, Scatter, Style

Parts = dict[Any, pd.DataFrame]  # The numbers of each panel.


def draw(chart: Chart) -> Plot:
    forms: dict[type, Any] = {Curves: _curves, Dots: _dots, Scatter: _scatter, HeatMaps: _heat_maps}
    optional = {name: np.nan for name in ("low", "high", "mark", "verdict") if name not in chart.numbers}
    figure = forms[type(chart)](chart, dict(list(chart.numbers.assign(**optional).groupby("panel", sort=False))))
    canvas.legend(figure, chart.note)
    figure.numbers = chart.numbers
    figure.caption = f"{chart.caption} {figure.caption}".strip()
    add_fallbacks(figure)
    return figure


def _ticks(most: int, whole: bool = False) -> MaxNLocator:
    return MaxNLocator(most, integer=whole, min_n_ticks=1 if whole else 2, steps=[1, 2, 5, 10])


def _curves(chart: Curves, parts: Parts) -> Plot:
    along = chart.numbers[chart.x].dropna()
    steps = [] if is_numeric_dtype(along) else list(along.unique())
    columns = 1 if len(parts) <= 3 else 2
    height = (1.75 if len(parts) == 1 else 1.25) + (slanted(steps, 16 // columns) if steps else 0)
    figure, axes = panels(chart, list(parts), [height] * math.ceil(len(parts) / columns), columns, share_y=True)
    for ax, part in zip(axes, parts.values(), strict=True):
        part = part.assign(x=part[chart.x].map(steps.index) if steps else part[chart.x])
        for name, own in part.groupby("series", sort=False):
            _curve(ax, own.sort_values("x"), str(name), chart.styles[str(name)])
        for value, name in chart.guides.items():
            ax.axhline(value, color=GREY, lw=0.6, ls=":" if name else "-", label=name)
        if steps:
            tick_names(ax, "x", steps, 16 // columns)
        elif chart.log:
            shown = np.unique(along.to_numpy(float))[:: 1 + along.nunique() // 8]
            ax.set_xscale("log")
            ax.set_xticks(shown, [f"{value:,.0f}" for value in shown])
            ax.minorticks_off()
        else:
            ax.xaxis.set_major_locator(_ticks(7 // columns, whole=is_integer_dtype(along)))
        ax.yaxis.set_major_locator(_ticks(5))
        ax.grid(axis="y", alpha=0.25, lw=0.5)
    if any(part["low"].notna().any() for part in parts.values()):
        axes[-1].fill_between([], [], color=GREY, alpha=0.2, lw=0, label=chart.interval)
    return figure


def _curve(ax: Axes, part: pd.DataFrame, name: str, style: Style) -> None:
    x, value, low, high = (part[column].to_numpy(float, na_value=np.nan) for column in ("x", "value", "low", "high"))
    line: dict[str, Any] = {"color": style.colour, "ls": style.line, "label": label(style.label or name)}
    if np.isnan(x).all():
        ax.axhline(value.mean(), lw=0.7, **line)
    elif len(x) == 1:
        ax.plot(x, value, ms=3.5, marker="_" if style.faint else style.marker, **line)
        ax.vlines(x, low, high, color=style.colour, alpha=0.3 if style.faint else 0.7)
    else:
        marker = "" if style.faint else style.marker
        ax.plot(x, value, lw=0.8 if style.faint else 1.1, marker=marker, ms=3 if len(x) <= 16 else 1.7, **line)
        ax.fill_between(x, low, high, color=style.colour, alpha=0.07 if style.faint else 0.18, lw=0)


def _dots(chart: Dots, parts: Parts) -> Plot:
    """Within a row, the series that have intervals are set apart. Those of controls are not shown."""
    bounded = pd.concat(parts.values()).dropna(subset="low")["series"].unique()
    apart = [name for name in bounded if not chart.styles[name].faint]
    rows = [{row: wrapped(str(row), 1.55) for row in part["row"].unique()} for part in parts.values()]
    pitch = max(LINE * max(len(name.splitlines()) for names in rows for name in names.values()), 0.07 * len(apart))
    figure, axes = panels(chart, list(parts), [0.25 + pitch * len(names) for names in rows])
    for ax, part, names in zip(axes, parts.values(), rows, strict=True):
        for name, own in part.dropna(subset="value").groupby("series", sort=False):
            style = chart.styles[str(name)]
            y = own["row"].map(list(names).index).to_numpy(float)
            if name in apart:
                y = y + 0.7 * ((apart.index(name) + 0.5) / len(apart) - 0.5)
                ax.hlines(y, own["low"], own["high"], color=style.colour, lw=0.9)
            fill = "none" if style.faint else style.colour
            ax.plot(own["value"], y, style.marker, ms=3.2, color=style.colour, mfc=fill, mew=0.7, label=label(name))
        for value in chart.guides:
            ax.axvline(value, color=GREY, lw=0.6)
        ax.set_yticks(range(len(names)), list(names.values()))
        ax.set_ylim(len(names) - 0.4, -0.6)
        ax.xaxis.set_major_locator(_ticks(5))
        ax.grid(alpha=0.25, lw=0.5)
    if apart:
        axes[-1].plot([], [], color=GREY, lw=0.9, label=chart.interval)
    return figure


def _scatter(chart: Scatter, parts: Parts) -> Plot:
    columns = min(len(parts), 2)
    heights = [2.2 if columns == 1 else 1.3] * math.ceil(len(parts) / columns)
    figure, axes = panels(chart, list(parts), heights, columns)
    for ax, part in zip(axes, parts.values(), strict=True):
        ax.set(xticks=[], yticks=[])
        dots: dict[str, Any] = {"s": 3 if len(part) > 500 else 7, "lw": 0, "rasterized": True}
        if not set(part["series"]) <= chart.styles.keys():
            _colour_bar(figure, ax.scatter(part[chart.x], part[chart.y], c=part["value"], **dots), [ax], "label")
            continue
        styles = {name: chart.styles[name] for name in sorted(set(part["series"]))}
        part = part.sample(frac=1, random_state=0)  # So that no class is painted over another.
        for marker, own in part.groupby(part["series"].map(lambda name, styles=styles: styles[name].marker)):
            colours = [styles[name].colour for name in own["series"]]
            ax.scatter(own[chart.x], own[chart.y], c=colours, marker=str(marker), alpha=0.6, **dots)
        for name, style in styles.items():
            ax.plot([], [], style.marker, ms=3, color=style.colour, label=label(name))
    return figure


def _heat_maps(chart: HeatMaps, parts: Parts) -> Plot:
    """One below another."""
    tables = [_pivoted(chart, part) for part in parts.values()]
    most_rows = [10 if is_numeric_dtype(table.index) else 60 for table in tables]
    heights = [0.16 * max(min(len(table), most), 2) for table, most in zip(tables, most_rows, strict=True)]
    figure, axes = panels(chart, list(parts), heights)
    bars: dict[Scale, list[Axes]] = {}
    for position, (ax, name, table) in enumerate(zip(axes, parts, tables, strict=True)):
        scale, across = chart.scales[name], table["value"].columns
        tick_names(ax, "y", list(table.index), most_rows[position])
        if position + 1 < len(axes) and across.equals(tables[position + 1]["value"].columns):
            ax.set_xticks([])
        else:
            most = 10 if is_numeric_dtype(across) else 20
            tick_names(ax, "x", list(across), most)
            figure.set_figheight(figure.get_figheight() + LINE + slanted(list(across), most))
        number = scale.number if len(across) <= 7 and len(table) <= most_rows[position] else ""
        _cells(ax, table, scale.factor, _colours(chart, scale), number)
        if not number:
            bars.setdefault(scale, []).append(ax)
        if table["value"].isna().any(axis=None):
            ax.patch.set(hatch="////", edgecolor="#cccccc")
            figure.caption = "Hatched cells were not run, share no labels or could not be scored."
    for scale, beside in bars.items():
        _colour_bar(figure, _colours(chart, scale), beside, scale.name)
    return figure


def _pivoted(chart: HeatMaps, part: pd.DataFrame) -> pd.DataFrame:
    """Its "value", "mark" and "verdict" as grids. Names that both axes have meet on the diagonal."""
    part = part.infer_objects()
    down, across = (part[name].unique().tolist() for name in (chart.y, chart.x))
    if not is_numeric_dtype(part[chart.x]):
        across = list(dict.fromkeys([*(name for name in down if name in across), *across]))
    items = ["value", "mark", "verdict"]
    table = part.pivot(index=chart.y, columns=chart.x, values=items)
    return table.reindex(index=down, columns=pd.MultiIndex.from_product([items, across]))


def _colours(chart: HeatMaps, scale: Scale) -> ScalarMappable:
    values = scale.factor * chart.numbers["value"][[chart.scales[name] == scale for name in chart.numbers["panel"]]]
    values = values.dropna() if values.notna().any() else np.zeros(1)
    if scale.reach:
        reach = max(scale.reach, np.abs(values).max())
        return ScalarMappable(Normalize(-reach, reach), "RdBu_r")
    return ScalarMappable(Normalize(values.min(), values.max() + 1e-9), "viridis")


def _cells(ax: Axes, table: pd.DataFrame, factor: float, colours: ScalarMappable, number: str) -> None:
    values = factor * table["value"].to_numpy(float)
    marks = table["mark"].astype(object).fillna("").to_numpy()
    pale = table["verdict"].notna().to_numpy() & (marks == "") & np.isfinite(values)
    low, high = colours.get_clim()
    ax.imshow(values, cmap=colours.cmap, vmin=low, vmax=high, aspect="auto", interpolation="none")
    if pale.any():
        ax.imshow(np.dstack([np.ones((*values.shape, 3)), 0.8 * pale]), aspect="auto", interpolation="none")
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    dark = ~pale & (colours.to_rgba(values)[..., :3] @ [0.3, 0.59, 0.11] < 0.5)
    for row, column in np.argwhere(np.isfinite(values) if number else marks != ""):
        text = (format(values[row, column], number) if number else "") + marks[row, column]
        colour = "white" if dark[row, column] else "black"
        ax.text(column, row, text, ha="center", va="center", fontsize=SMALL, color=colour, in_layout=False)


def _colour_bar(figure: Plot, colours: ScalarMappable, axes: list[Axes], name: str) -> None:
    bar = figure.colorbar(colours, ax=axes, aspect=20 * len(axes), pad=0.02, ticks=_ticks(6))
    bar.set_label(wrapped(name, 1.5 * len(axes)), fontsize=SMALL)
    bar.ax.tick_params(labelsize=SMALL, length=2, pad=2)
