"""Evidence other than held-out scores: description length, learning curves, interventions and patching."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from probing_jax.controls.mdl import description_lengths, learning_curves
from probing_jax.report.figures.canvas import (
    GREY,
    LINE,
    SMALL,
    Plot,
    entry,
    legend,
    name_axes,
    panels,
    style,
    tick_names,
)
from probing_jax.report.figures.forms import colour_bar, colour_range, curves, ticks
from probing_jax.report.words import short_names
from probing_jax.scores import tables
from probing_jax.scores.records import OnlineBlock, PatchingGrid, Run
from probing_jax.stats.comparison_table import group_by
from probing_jax.stats.phrases import place_name

_MOST_TOKENS = 60


def online_code(subject: str, blocks: Sequence[OnlineBlock]) -> Plot:
    """Compression by layer, over all of its heads, and each probe's learning curve where its code is shortest."""
    lengths = description_lengths(blocks).dropna(subset="bits")
    learning = learning_curves(blocks)
    parts = []
    place = ["layer", "head"] if "head" in lengths else ["layer"]
    names = ["description length", "learning curve"]
    figure, (upper, lower) = panels(f"compression and accuracy of an online code\n{subject}", names, [1.3, 1.5])
    for position, (probe, codes) in enumerate(lengths.groupby("probe", sort=False)):
        totals = codes.groupby("layer")[["uniform_bits", "bits"]].sum()
        compression = (totals["uniform_bits"] / totals["bits"]).rename("compression")
        best = codes.groupby(place, as_index=False)["compression"].mean().nlargest(1, "compression")[place]
        curve = learning[learning["probe"] == probe].merge(best).groupby([*place, "block"])[["trained_on", "accuracy"]]
        points, where = curve.mean().reset_index().drop(columns="block"), best.iloc[0]
        look = {"ms": 2.5, "lw": 1.1, **style(position)}
        upper.plot(compression, **look)  # type: ignore[arg-type]
        name = entry(f"{probe} (below: {place_name(where['layer'], where.get('head'))})")
        lower.plot(points["trained_on"], points["accuracy"], label=name, **look)  # type: ignore[arg-type]
        parts += [compression.reset_index().assign(probe=probe), points.assign(probe=probe)]
        sizes = points["trained_on"].iloc[:: 1 + len(points) // 6]
        lower.set_xscale("log")
        lower.set_xticks(sizes, [f"{size:,.0f}" for size in sizes])
        lower.minorticks_off()
    upper.axhline(1, color=GREY, lw=0.8, ls=":", label="uniform code")
    upper.xaxis.set_major_locator(ticks(7, whole=True))
    name_axes([upper], "layer", "compression")
    name_axes([lower], "training examples", "accuracy")
    legend(figure)
    figure.numbers = pd.concat(parts) if parts else lengths
    figure.caption = (
        "Compression is the length of a uniform code for the labels over that of an online code: the higher, the fewer "
        "examples a probe needs. A label that is mostly one class compresses without any help from the model."
    )
    return figure


def interventions(shown: Mapping[str, pd.DataFrame]) -> Plot:
    effects = pd.concat(part.assign(panel=panel) for panel, part in shown.items())
    random = effects["direction"] == "random"
    series = effects["probe"].mask(random, effects["probe"] + ", random " + effects["draw"].astype(str))
    numbers = effects.assign(series=series, value=effects["change"], **effects[["low", "high"]].mask(random))
    looks = {probe: style(position) for position, probe in enumerate(effects["probe"].unique())}
    looks |= {name: {"color": "#999999", "label": "random directions"} for name in series[random]}
    numbers = numbers[["panel", "series", "strength", "value", "low", "high", "share"]]
    title = "change in the answer under a shift along a probe"
    figure = curves(title, numbers, "strength", "change in P(1) - P(0)", looks)
    for ax in figure.axes:
        ax.axhline(0, color=GREY, lw=0.6)
    legend(figure)
    figure.caption = "Strength 1 is the distance between the classes' means along the probe's direction."
    figure.caption += " Random directions have the same norm." * bool(random.any())
    return figure


def patching(p: PatchingGrid) -> Plot:
    """Of the prefix that the prompts share, where no patch changes anything, only the last tokens are shown."""
    start = max(0, int(np.argmax(np.abs(p.grid - p.corrupted).max(axis=0) > 1e-3)) - 3)
    tokens = [token.replace("\n", "\\n") for token in p.tokens[start:]]
    title = "logit difference with one block output patched"
    height = max(LINE * min(len(tokens), _MOST_TOKENS), 1.5)
    about = f"{short_names([p.model])[p.model]}: corrupted {p.corrupted:.2f}, clean {p.clean:.2f}"
    figure, (ax,) = panels(title, [about], [height])
    # Unpatched cells sit at the corrupted run's value, so that is where the scale starts.
    low, high = colour_range([pd.DataFrame(p.grid), pd.DataFrame([p.clean, p.corrupted])])
    colours = "Blues" if p.clean >= p.corrupted else "Blues_r"
    image = ax.imshow(p.grid[:, start:].T, cmap=colours, vmin=low, vmax=high, aspect="auto", interpolation="none")
    tick_names(ax, "y", tokens, _MOST_TOKENS, 14)
    ax.xaxis.set_major_locator(ticks(7, whole=True))
    chosen = group_by(sorted(p.chosen), p.chosen.get)
    for layer, slots in chosen.items():
        ax.axvline(layer, color="#D55E00", lw=0.8, ls="--", label="chosen layers")
        ax.text(layer, 1.01, ",".join(slots), transform=ax.get_xaxis_transform(), fontsize=SMALL, ha="center")
    name_axes([ax], "layer", "token")
    colour_bar(figure, image, [ax], "logit difference")
    legend(figure)
    figure.numbers = tables.patching_table(Run(patching=[p]))
    figure.caption = "Each cell is the corrupted run with one block's output at one token taken from the clean run."
    return figure
