"""The calibrated comparison of anything but two probes of one evaluation: each side is at its best layer."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from probing_jax.scores.records import BASELINE_LAYER
from probing_jax.stats.comparison import Comparison, Pair, compare_pairs
from probing_jax.stats.estimates import Side
from probing_jax.stats.places import relative_depth
from probing_jax.stats.selection import at_best_heads, at_places, best


def between(
    pairs: Sequence[Pair], a: str, b: str, metric: str | None = None, margin: float | None = None
) -> Comparison:
    """At the best layers. For one pair, `by_layer` goes along relative depth."""
    c = at_best(pairs, a, b, metric, margin)
    return replace(c, by_layer=_along_depth(pairs[0], c) if len(pairs) == 1 else c.by_layer)


def at_best(
    pairs: Sequence[Pair], a: str, b: str, metric: str | None = None, margin: float | None = None, tests: int = 1
) -> Comparison:
    """The same without `by_layer`, as one of `tests` comparisons."""
    return compare_pairs([(best(first), best(second)) for first, second in pairs], a, b, metric, margin, tests=tests)


def _along_depth(pair: Pair, c: Comparison) -> pd.DataFrame:
    """Each layer of the side that has fewer, against the other's layer at the nearest relative depth."""
    first, second = pair
    if list(second.e.layers) == [BASELINE_LAYER]:
        second = _at_every_place(second, first)
    elif list(first.e.layers) == [BASELINE_LAYER]:
        first = _at_every_place(first, second)
    elif first.e.places != second.e.places or first.e.depth != second.e.depth:
        sides = [at_best_heads(_with_depth(side)) for side in pair]
        depths = [relative_depth(side.e) for side in sides]
        anchors = min(depths, key=len)[:, None]
        first, second = (at_places(s, abs(d - anchors).argmin(axis=1)) for s, d in zip(sides, depths, strict=True))
    table = compare_pairs([(first, second)], c.a, c.b, c.metric, c.margin).by_layer
    return table.assign(layer_b=second.e.layers, depth=relative_depth(first.e), depth_b=relative_depth(second.e))


def _at_every_place(baseline: Side, other: Side) -> Side:
    repeated = at_places(baseline, np.zeros(len(other.e.layers), int)).e
    return Side(replace(repeated, layers=other.e.layers, heads=other.e.heads, depth=other.e.depth), baseline.probe)


def _with_depth(side: Side) -> Side:
    """With a depth that stays when layers are left out."""
    return Side(replace(side.e, depth=max(side.e.depth, max(side.e.layers) + 1)), side.probe)
