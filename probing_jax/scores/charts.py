"""What a figure shows, as plain values: a long table, and one of four forms to draw it in."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd

# Okabe and Ito's palette, which colour-blind readers can tell apart; markers repeat the difference for print.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999933")
MARKERS = "osD^vP*X"
GREY = "#555555"


class Style(NamedTuple):
    """Of a series, in Matplotlib's terms. Controls are `faint`. Series that share a `label` share a legend entry."""

    colour: str
    marker: str = "o"
    line: Any = "-"
    faint: bool = False
    label: str = ""


def style(position: int) -> Style:
    return Style(COLOURS[position % len(COLOURS)], MARKERS[position % len(MARKERS)])


@dataclass(frozen=True, kw_only=True, eq=False)
class Chart:
    """The `numbers` have a column "panel", and those that the form names. They are saved beside the figure.

    Attributes:
        x, y: the names of the axes.
        caption, note: sentences for the report, and a few words within the figure.
        styles: by the names in the column "series". Probes and controls have theirs already.
        interval: what the columns "low" and "high" are, if there are any.
        guides: where to draw a line across the values, with its legend entry or "".
    """

    title: str
    numbers: pd.DataFrame
    x: str
    y: str = ""
    caption: str = ""
    note: str = ""
    styles: Mapping[str, Style] = field(default_factory=dict)
    interval: str = "95% interval"
    guides: Mapping[float, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, eq=False)
class Curves(Chart):
    """The "value" of each "series" along the column `x`. A series without an `x` is a level."""

    log: bool = False


class Dots(Chart):
    """The "value" of each "series" in each "row"."""


class Scatter(Chart):
    """The columns `x` and `y`, in the style of their "series"; or without styles, coloured by their "value"."""


class Scale(NamedTuple):
    """The colours of a heat map. Panels with the same scale share its limits.

    Attributes:
        number: the format in which cells are written out, if they fit; they then need no colour bar.
        reach: for colours that diverge from zero, the least value at which they are full.
        factor: what the values are multiplied by.
    """

    name: str
    number: str = ""
    reach: float = 0
    factor: float = 1


@dataclass(frozen=True, kw_only=True, eq=False)
class HeatMaps(Chart):
    """The "value" at the columns `x` and `y`, with any "mark". A cell with a "verdict" and no mark is paled."""

    scales: Mapping[str, Scale]  # By panel.
