"""Models in the order of their scores, with every pair tested. A model's sites, poolings and revisions rank apart."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np
import pandas as pd

from probing_jax.scores.records import Run
from probing_jax.scores.tables import stacked
from probing_jax.stats.between import at_best
from probing_jax.stats.comparison_table import Row, group_by
from probing_jax.stats.estimates import Side, remembered
from probing_jax.stats.places import relative_depth
from probing_jax.stats.selection import best_layer
from probing_jax.stats.sides import mismatch
from probing_jax.stats.verdicts import ALPHA

_CONTEST = ["experiment", "train", "eval", "probe"]
_TEST = ["score_a", "score_b", "difference", "low", "high", "pvalue", "pvalue_uncorrected", "verdict", "n", "note"]


@remembered
def ranking(run: Run) -> pd.DataFrame:
    """For each dataset and probe. `difference` and `pvalue` are against the first."""
    return stacked(
        pd.DataFrame([{**contest, "rank": rank, **_entry(side), **_standing(side, sides[0], tests)}])
        for contest, sides, tests in _contests(run)
        for rank, side in enumerate(sides, 1)
    )


@remembered
def pairwise(run: Run) -> pd.DataFrame:
    """Each ranking's pairs, the higher first, corrected for their number."""
    rows = [{**contest, **row} for contest, _, tests in _contests(run) for row in tests]
    return pd.DataFrame(rows, columns=[*_CONTEST, "a", "b", "metric", *_TEST])


@remembered
def _contests(run: Run) -> list[tuple[Row, list[Side], list[Row]]]:
    """What each ranking is about, its entrants in order, and the tests of their pairs."""

    def score(side: Side) -> float:
        return float(np.nan_to_num(best_layer(*side).score, nan=-np.inf))

    entrants = [Side(e, probe) for e in run.real for probe in e.probes]
    contests = group_by(entrants, lambda s: (s.e.experiment, s.e.train, s.e.eval, s.probe))
    ranked = {key: sorted(sides, key=score, reverse=True) for key, sides in contests.items() if len(sides) > 1}
    return [(dict(zip(_CONTEST, key, strict=True)), sides, list(_tests(sides))) for key, sides in ranked.items()]


def _tests(sides: list[Side]) -> Iterator[Row]:
    pairs = list(combinations(sides, 2))
    for first, second in pairs:
        row: Row = {"a": first.e.title, "b": second.e.title, **dict.fromkeys(_TEST, np.nan)}
        if problem := mismatch(first.e, second.e):
            yield {**row, "note": f"Not tested, since the examples differ. {problem}"}
        else:
            c = at_best([(first, second)], row["a"], row["b"], tests=len(pairs))
            numbers = *c.scores, c.difference, *c.interval, c.pvalue, c.pvalue_uncorrected, c.verdict, c.n, c.note
            yield {**row, "metric": c.metric, **dict(zip(_TEST, numbers, strict=True))}


def _entry(side: Side) -> Row:
    e = side.e
    found = best_layer(*side)
    position = e.places.index((found.layer, found.head))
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
    }


def _standing(side: Side, top: Side, tests: list[Row]) -> Row:
    title = side.e.title
    above = {test["a"]: test for test in tests if test["b"] == title}
    below = {test["b"]: test for test in tests if test["a"] == title}
    own, to_top = above | below, above.get(top.e.title, {"difference": np.nan, "pvalue": np.nan})
    return {
        "difference": -to_top["difference"],
        "pvalue": to_top["pvalue"],
        "better_than": "; ".join(rival for rival, test in below.items() if test["pvalue"] < ALPHA),
        "not_told_from": "; ".join(rival for rival, test in own.items() if test["pvalue"] >= ALPHA),
        "note": next((test["note"] for test in own.values() if np.isnan(test["pvalue"])), ""),
    }
