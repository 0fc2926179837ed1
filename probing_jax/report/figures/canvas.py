"""What the figures share. They are made without pyplot, so none is registered anywhere or needs closing."""

import io
import math
from collections.abc import Iterable, Sequence

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from probing_jax.report.figures.fonts import drawable
from probing_jax.report.words import plain

# Okabe and Ito's palette, which colour-blind readers can tell apart; markers repeat the difference for print.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999933")
MARKERS = "osD^vP*X"
GREY = "#555555"


class Plot(Figure):
    """A figure that shows itself in a notebook."""

    def _repr_png_(self) -> bytes:
        return render(self, ["png"], dpi=110)["png"]


def label(text: object, limit: int = 48) -> str:
    """A user's text as Matplotlib will print it, and not typeset it."""
    return plain(drawable(plain(text, limit)), limit).replace("$", r"\$")


def style(position: int) -> dict[str, str]:
    return {"color": COLOURS[position % len(COLOURS)], "marker": MARKERS[position % len(MARKERS)]}


def panels(
    titles: Sequence[str], size: tuple[float, float] | None = None, columns: int = 3, share_y: bool = False
) -> tuple[Figure, list[Axes]]:
    """A figure with one titled panel of `size` inches for each title, and room for a legend."""
    columns = 2 if len(titles) == 4 and columns == 3 else min(columns, len(titles))
    rows = math.ceil(len(titles) / columns)
    width, height = size or ((6.4, 3.3) if len(titles) == 1 else (3.6, 2.6))
    figure = Plot(figsize=(width * columns, height * rows + 0.4), layout="constrained")
    FigureCanvasAgg(figure)
    axes: list[Axes] = []
    for position, title in enumerate(titles):
        ax = figure.add_subplot(rows, columns, position + 1, sharey=axes[0] if share_y and axes else None)
        ax.set_title(label(title, int(width * 12)), fontsize=9.5 if len(title) < 9 * width else 7.5)
        ax.tick_params(labelsize=8)
        ax.spines[["top", "right"]].set_visible(False)
        axes.append(ax)
    return figure, axes


def name_axes(ax: Axes, x: str, y: str) -> None:
    ax.set_xlabel(label(x, 60), fontsize=9)
    ax.set_ylabel(label(y, 60), fontsize=9)


def legend(figure: Figure) -> None:
    """One legend below all panels, with each name once."""
    found: dict[str, Artist] = {}
    for ax in figure.axes:
        handles, names = ax.get_legend_handles_labels()
        found.update(zip(names, handles, strict=True))
    if found:
        fit = int(figure.get_figwidth() / (0.6 + 0.055 * max(map(len, found))))
        figure.legend(handles=found.values(), loc="outside lower center", ncols=max(fit, 1), fontsize=8, frameon=False)


def entry(text: object) -> str:
    """A legend entry. Matplotlib leaves out those that start with an underscore."""
    name = label(text, 36)
    return f" {name}" if name.startswith("_") else name


def tick_names(ax: Axes, axis: str, names: Sequence[object], most: int = 40, limit: int = 28) -> None:
    """Names the rows ("y") or columns ("x"); where there are too many, every so many of them."""
    positions = range(0, len(names), math.ceil(len(names) / most))
    shown = [label(names[position], limit) for position in positions]
    if axis == "y":
        ax.set_yticks(positions, shown)
    elif max(map(len, shown)) > 3:
        ax.set_xticks(positions, shown, rotation=50, ha="right", rotation_mode="anchor")
    else:
        ax.set_xticks(positions, shown)


def colour_range(tables: Iterable[pd.DataFrame], signed: bool) -> tuple[float, float]:
    values = np.concatenate([table.to_numpy(float).ravel() for table in tables])
    values = values[np.isfinite(values)]
    if signed:
        reach = float(np.abs(values).max(initial=1e-3))
        return -reach, reach
    return (float(values.min()), float(values.max()) + 1e-9) if len(values) else (0, 1)


def heat_map(ax: Axes, table: pd.DataFrame, limits: tuple[float, float], number: str = "", most: int = 40) -> AxesImage:
    """Cells of `table`, written out in the format `number` where they fit. Missing ones are left hatched and empty."""
    values = table.to_numpy(float)
    colours = "RdBu_r" if limits[0] == -limits[1] else "viridis"
    image = ax.imshow(values, cmap=colours, vmin=limits[0], vmax=limits[1], aspect="auto", interpolation="none")
    if np.isnan(values).any():
        ax.patch.set(hatch="////", edgecolor="#cccccc")
    tick_names(ax, "x", list(table.columns), most)
    tick_names(ax, "y", list(table.index), most)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    if number and values.shape[1] <= 10 and values.shape[0] <= most:
        light = image.to_rgba(values)[..., :3] @ [0.3, 0.59, 0.11] > 0.5
        for row, column in np.argwhere(np.isfinite(values)):
            colour = "black" if light[row, column] else "white"
            text = format(values[row, column], number)
            ax.text(column, row, text, ha="center", va="center", fontsize=7, color=colour, in_layout=False)
    return image


def colour_bar(figure: Figure, image: AxesImage, axes: Sequence[Axes], name: str) -> None:
    bar = figure.colorbar(image, ax=list(axes), aspect=30, pad=0.02)
    bar.set_label(label(name, 60), fontsize=9)
    bar.ax.tick_params(labelsize=8)


def render(figure: Figure, formats: Sequence[str], dpi: int = 200) -> dict[str, bytes]:
    """The figure in each format. It is laid out once, which is most of the cost of drawing it."""
    files = {}
    # Publishers refuse Matplotlib's default Type 3 fonts, and only a setting changes them.
    with mpl.rc_context({"pdf.fonttype": 42}):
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
