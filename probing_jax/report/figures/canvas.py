"""What the figures share. They are made without pyplot, so none is registered anywhere or needs closing."""

import io
import math
import textwrap
from collections.abc import Sequence

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends import backend_pdf  # noqa: F401  A study imports this module while its probes train.
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from probing_jax.report.figures.fonts import drawable, outlines_only
from probing_jax.report.words import plain

# Okabe and Ito's palette, which colour-blind readers can tell apart; markers repeat the difference for print.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999933")
MARKERS = "osD^vP*X"
GREY = "#555555"
# Every figure is one column of a two-column paper wide, so that its text prints at the size that it has here.
WIDTH = 3.3
SMALL, LARGE = 7, 8
LINE = 0.135  # The height of a line of text, in inches like all lengths.
_LETTER = 0.0082  # The mean width of a letter, for each point of its size.


class Plot(Figure):
    """A figure with the `numbers` that it shows and a `caption` on its marks. It shows itself in a notebook."""

    numbers: pd.DataFrame
    caption = ""
    keys: tuple[Artist, ...] = ()  # Legend entries that belong to no one series.

    def _repr_png_(self) -> bytes:
        return render(self, ["png"], dpi=160)["png"]


def label(text: object, limit: int = 48) -> str:
    """A user's text as Matplotlib will print it, and not typeset it."""
    return plain(drawable(plain(text, limit)), limit).replace("$", r"\$")


def wrapped(text: str, width: float = WIDTH, size: int = SMALL) -> str:
    """A `label` in lines that fit."""
    letters = int(width / (_LETTER * size))
    lines = [
        line
        for part in text.split("\n")
        for line in textwrap.wrap(drawable(plain(part, 4 * letters)), letters, break_on_hyphens=False)
    ]
    return "\n".join(line.replace("$", r"\$") for line in lines)


def style(position: int) -> dict[str, str]:
    return {"color": COLOURS[position % len(COLOURS)], "marker": MARKERS[position % len(MARKERS)]}


def panels(
    title: str, names: Sequence[str], heights: Sequence[float], columns: int = 1, share_y: bool = False
) -> tuple[Plot, list[Axes]]:
    """A panel for each name, in rows of these heights without their titles. A lone panel's name joins the title."""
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
        ax.spines[["top", "right"]].set_visible(False)
        axes.append(ax)
    return figure, axes


def name_axes(axes: Sequence[Axes], x: str, y: str, columns: int = 1) -> None:
    """Names x under the lowest panels, and y beside those on the left."""
    for position, ax in enumerate(axes):
        ax.set_xlabel(wrapped(x, (WIDTH - 0.6) / columns) * (position >= len(axes) - columns), fontsize=SMALL)
        ax.set_ylabel(wrapped(y, 1.5) * (position % columns == 0), fontsize=SMALL)


def legend(figure: Plot) -> None:
    """One legend with each name once. It lies below all panels, where it covers nothing."""
    found: dict[str, Artist] = {}
    for ax in figure.axes:
        handles, names = ax.get_legend_handles_labels()
        found.update(zip(names, handles, strict=True))
    found |= {str(key.get_label()): key for key in figure.keys}
    if found:
        widths = [0.31 + _LETTER * SMALL * sum(1.3 if c.isupper() else 0.9 for c in name) for name in found]
        fits = (n for n in range(1, len(widths) + 1) if sum(map(max, np.array_split(widths, n))) < WIDTH)
        fit = max(fits, default=1)
        spacing = {"handlelength": 1.9, "handletextpad": 0.4, "columnspacing": 0.8, "labelspacing": 0.25}
        figure.legend(
            handles=found.values(), loc="outside lower center", ncols=fit, fontsize=SMALL, frameon=False, **spacing
        )
        figure.set_figheight(figure.get_figheight() + 0.1 + LINE * math.ceil(len(found) / fit))


def footnote(figure: Figure, text: str) -> None:
    """In place of a legend."""
    note = figure.supxlabel(wrapped(text), fontsize=SMALL, color=GREY)
    figure.set_figheight(figure.get_figheight() + LINE * len(note.get_text().splitlines()))


def entry(text: object) -> str:
    """A legend entry. Matplotlib leaves out those that start with an underscore."""
    name = label(text, 48)
    return f" {name}" if name.startswith("_") else name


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
