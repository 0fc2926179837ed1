"""What the figures share. They are made without pyplot, so none is registered anywhere or needs closing."""

import io
import math
import textwrap
from collections.abc import Sequence

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.backends import backend_pdf  # noqa: F401  A study imports this module while its probes train.
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from probing_jax.report.figures.fonts import drawable, outlines_only
from probing_jax.report.words import plain
from probing_jax.scores.charts import GREY, Chart

# Every figure is one column of a two-column paper wide, so that its text prints at the size that it has here.
WIDTH = 3.3
SMALL, LARGE = 7, 8
LINE = 0.135  # The height of a line of text, in inches like all lengths.
_LETTER = 0.0082  # The mean width of a letter, for each point of its size.


class Plot(Figure):
    """A figure with the `numbers` that it shows and a `caption` on its marks. It shows itself in a notebook."""

    numbers: pd.DataFrame
    caption = ""

    def _repr_png_(self) -> bytes:
        return render(self, ["png"], dpi=160)["png"]


def label(text: object, limit: int = 48) -> str:
    """A user's text as Matplotlib will print it: not typeset, nor left out of a legend for a leading underscore."""
    name = plain(drawable(plain(text, limit)), limit).replace("$", r"\$")
    return " " * name.startswith("_") + name


def wrapped(text: str, width: float = WIDTH, size: int = SMALL) -> str:
    """A `label` in lines that fit."""
    letters = int(width / (_LETTER * size))
    lines = [
        line
        for part in text.split("\n")
        for line in textwrap.wrap(drawable(plain(part, 4 * letters)), letters, break_on_hyphens=False)
    ]
    return "\n".join(line.replace("$", r"\$") for line in lines)


def panels(
    chart: Chart, names: Sequence[str], heights: Sequence[float], columns: int = 1, share_y: bool = False
) -> tuple[Plot, list[Axes]]:
    """A panel for each name, in rows of these heights without their titles. A lone panel's name joins the title."""
    title = chart.title
    if len(names) == 1:
        title, names = f"{title}\n{names[0]}", [""]
    title = wrapped(title[0].upper() + title[1:], size=LARGE)
    names = [wrapped(name, (WIDTH - 0.5) / columns) for name in names]
    lines = len(title.splitlines()) + len(heights) * max(len(name.splitlines()) for name in names)
    figure = Plot(figsize=(WIDTH, sum(heights) + LINE * lines + 0.45), layout="constrained")
    FigureCanvasAgg(figure)
    figure.suptitle(title, fontsize=LARGE)
    grid = figure.add_gridspec(len(heights), columns, height_ratios=heights)
    axes: list[Axes] = []
    for position, name in enumerate(names):
        ax = figure.add_subplot(grid[position], sharey=axes[0] if share_y and axes else None)
        ax.set_title(name, fontsize=SMALL, pad=3, y=1)  # Given no height, Matplotlib measures every label for one.
        ax.tick_params(labelsize=SMALL, length=2, pad=2, labelleft=not (share_y and position % columns))
        ax.yaxis.get_offset_text().set_fontsize(SMALL)
        ax.set_xlabel(wrapped(chart.x, (WIDTH - 0.6) / columns) * (position >= len(names) - columns), fontsize=SMALL)
        ax.set_ylabel(wrapped(chart.y, 1.5) * (position % columns == 0), fontsize=SMALL)
        ax.spines[["top", "right"]].set_visible(False)
        axes.append(ax)
    return figure, axes


def legend(figure: Plot, note: str) -> None:
    """One legend with each name once, and the note. It lies below all panels, where it covers nothing."""
    found = {each.get_label(): each for ax in figure.axes for each in ax.get_legend_handles_labels()[0]}
    if found and note:
        found[note] = Line2D([], [], ls="", label=label(note))
    if found:
        widths = [0.31 + _LETTER * SMALL * sum(1.3 if c.isupper() else 0.9 for c in str(name)) for name in found]
        fits = (n for n in range(1, len(widths) + 1) if sum(map(max, np.array_split(widths, n))) < WIDTH)
        fit = max(fits, default=1)
        spacing = {"handlelength": 1.9, "handletextpad": 0.4, "columnspacing": 0.8, "labelspacing": 0.25}
        figure.legend(
            handles=found.values(), loc="outside lower center", ncols=fit, fontsize=SMALL, frameon=False, **spacing
        )
        figure.set_figheight(figure.get_figheight() + 0.1 + LINE * math.ceil(len(found) / fit))
    elif note:
        figure.supxlabel(wrapped(note), fontsize=SMALL, color=GREY)
        figure.set_figheight(figure.get_figheight() + LINE * len(wrapped(note).splitlines()))


def tick_names(ax: Axes, axis: str, names: Sequence[object], most: int, limit: int = 24) -> None:
    """Names the rows ("y") or columns ("x"); where there is room for only `most`, every so many of them."""
    positions = range(0, len(names), math.ceil(len(names) / most))
    shown = [label(names[position], limit) for position in positions]
    if axis == "y":
        ax.set_yticks(positions, shown)
    elif slanted(shown, most):
        ax.set_xticks(positions, shown, rotation=45 if len(shown) < 14 else 70, ha="right", rotation_mode="anchor")
    else:
        ax.set_xticks(positions, shown)


def slanted(names: Sequence[object], most: int) -> float:
    """The height that the names of columns take beyond a line: none if they fit side by side."""
    longest = min(max(len(str(name)) for name in names), 24)
    return 0 if (longest + 1) * min(len(names), most) <= min(3 * most, 45) else 0.7 * _LETTER * SMALL * longest


def render(figure: Figure, formats: Sequence[str], dpi: int = 300) -> dict[str, bytes]:
    """The figure in each format. It is laid out once, which is most of the cost of drawing it."""
    files = {}
    # Publishers refuse Matplotlib's default Type 3 fonts, and only a setting changes them.
    with mpl.rc_context({"pdf.fonttype": 42}), outlines_only():
        if engine := figure.get_layout_engine():
            engine.execute(figure)
        figure.set_layout_engine(None)
        try:
            for name in formats:
                buffer = io.BytesIO()
                figure.savefig(buffer, format=name, dpi=dpi, metadata={"CreationDate": None} if name == "pdf" else None)
                files[name] = buffer.getvalue()
        finally:
            figure.set_layout_engine(engine)
    return files
