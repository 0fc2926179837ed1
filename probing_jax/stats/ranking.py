"""Models in the order of their scores, with every pair tested. A model's sites, poolings and revisions rank apart."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np
import pandas as pd

from probing_jax.scores.records import Run, group_by, remembered
from probing_jax.scores.tables import stacked
from probing_jax.stats.comparison_table import Row
from probing_jax.stats.estimates import Side
from probing_jax.stats.places import relative_depth
from probing_jax.stats.selection import best_layer
from probing_jax.stats.sides import at_best, mismatch
from probing_jax.stats.verdicts import ALPHA

_CONTEST = ["experiment", "train", "eval", "probe"]
_TEST = ["score_a", "score_b", "difference", "low", "high", "pvalue", "pvalue_uncorrected", "verdict", "n", "note"]


@remembered
def ranked(run: Run) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The ranking for each dataset and probe; and its pairs, the higher first, corrected for their number."""
    ranks, pairs = [], []
    entrants = [Side(e, probe) for e in run.real for probe in e.probes]
    for key, sides in group_by(entrants, lambda s: (s.e.experiment, s.e.train, s.e.eval, s.probe)).items():
        if len(sides) > 1:
            sides.sort(key=lambda side: np.nan_to_num(best_layer(*side).score, nan=-np.inf), reverse=True)
            contest, tests = dict(zip(_CONTEST, key, strict=True)), list(_tests(sides))
            pairs += [contest | test for test in tests]
            ranks += [{**contest, "rank": i, **_entry(side, sides[0], tests)} for i, side in enumerate(sides, 1)]
    columns = [*_CONTEST, "a", "b", "metric", *_TEST]
    return stacked(pd.DataFrame([row]) for row in ranks), pd.DataFrame(pairs, columns=columns)


def _tests(sides: list[Side]) -> Iterator[Row]:
    pairs = list(combinations(sides, 2))
    for first, second in pairs:
        a, b = first.e.title, second.e.title
        if problem := mismatch(first.e, second.e):
            note = f"Not tested, since the examples differ. {problem}"
            yield {"a": a, "b": b, **dict.fromkeys(_TEST, np.nan), "note": note}
        else:
            c = at_best([(first, second)], a, b, tests=len(pairs))
            yield {**c.row(), "pvalue_uncorrected": c.pvalue_uncorrected}


def _entry(side: Side, top: Side, tests: list[Row]) -> Row:
    e, found = side.e, best_layer(*side)
    position = e.places.index((found.layer, found.head))
    above = {test["a"]: test for test in tests if test["b"] == e.title}
    below = {test["b"]: test for test in tests if test["a"] == e.title}
    to_top = above.get(top.e.title, {"difference": np.nan, "pvalue": np.nan})
    return {
        "title": e.title,
        "model": e.model,
        **e.variant,
        **{name: values[0] for name, values in e.place_columns([position]).items()},
        "depth": relative_depth(e)[position],
        "chosen_on": found.chosen_on,
        "metric": found.metric,
        "score": found.score,
        "low": found.interval[0],
        "high": found.interval[1],
        "difference": -to_top["difference"],
        "pvalue": to_top["pvalue"],
        "better_than": "; ".join(rival for rival, test in below.items() if test["pvalue"] < ALPHA),
        "not_told_from": "; ".join(rival for rival, test in (above | below).items() if test["pvalue"] >= ALPHA),
        "note": next((test["note"] for test in (above | below).values() if np.isnan(test["pvalue"])), ""),
    }
