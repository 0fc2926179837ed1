"""Which classes the linear probe takes for which."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from probing_jax.report.words import plain, position_of, titles, unit_of
from probing_jax.scores.charts import Chart, Dots, HeatMaps, Scale
from probing_jax.scores.records import Evaluation, ProbeScores, Run
from probing_jax.scores.tables import class_names
from probing_jax.stats.comparison_table import reference_probe
from probing_jax.stats.estimates import Side
from probing_jax.stats.phrases import place_name
from probing_jax.stats.selection import at_places, best

_MOST_CLASSES, _MOST_PAIRS, _MOST_FIGURES = 20, 20, 8
_CAPTION = "Each value is a share of the held-out examples of the true class."


def confusion(run: Run, tasks: tuple[str, ...], layer: int | None = None, head: int | None = None) -> Iterator[Chart]:
    """The matrix; or with many classes, the pairs that are confused most often."""
    for e, title in titles([e for e in run.real if e.task in tasks][:_MOST_FIGURES]).items():
        probe = reference_probe(e)
        side = best(Side(e, probe)) if layer is None else at_places(Side(e, probe), [position_of(e, layer, head)])
        at = f"the best {unit_of(e)}" if layer is None and len(e.layers) > 1 else ""
        at = at or place_name(*(e if layer is None else side.e).places[0])
        cells = _cells(e, side.e.probes[probe]).assign(panel=f"{probe} probe at {at}")
        if len(class_names(e)) <= _MOST_CLASSES:
            scales = dict.fromkeys(cells["panel"], Scale("share", ".2f"))
            title = f"confusion matrix\n{title}"
            yield HeatMaps(title=title, numbers=cells, x="predicted", y="true", scales=scales, caption=_CAPTION)
            continue
        pairs = cells[(cells["true"] != cells["predicted"]) & (cells["n"] > 0)].nlargest(_MOST_PAIRS, "n")
        names = pairs[["true", "predicted", "n"]].to_numpy()
        numbers = pairs.assign(row=[f"{plain(a, 40)} → {plain(b, 40)} ({n:,})" for a, b, n in names], series=probe)
        title = f"most confused classes: true → predicted (examples)\n{title}"
        yield Dots(title=title, numbers=numbers, x="share of the true class", caption=_CAPTION)


def _cells(e: Evaluation, scores: ProbeScores) -> pd.DataFrame:
    """For each pair of classes that the first seed's scores of one layer give, their number and their share."""
    names, y, logits = class_names(e).astype(str), e.labels[:, 0], scores.logits[0, 0]
    known = ~np.isnan(y) & np.isfinite(logits).all(axis=1)
    predicted = logits.argmax(axis=1) if e.task == "multiclass" else (logits[:, 0] > 0).astype(int)
    counts = np.zeros((len(names), len(names)), int)
    np.add.at(counts, (y[known].astype(int), predicted[known]), 1)
    pairs = pd.MultiIndex.from_product([names, names], names=["true", "predicted"])
    cells = pd.DataFrame({"n": counts.ravel()}, pairs).reset_index()
    return cells.assign(value=cells["n"] / cells.groupby("true")["n"].transform("sum"))
