"""Comparing models, baselines, layers and so on: two sides, paired on shared examples or refused by name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from probing_jax.errors import InputError
from probing_jax.scores.records import BASELINE_LAYER, VARIANTS, Evaluation, Run, group_by
from probing_jax.stats.comparison import Blind, Comparison, Pair, compare, compare_pairs
from probing_jax.stats.comparison_table import reference_probe
from probing_jax.stats.estimates import Side, check_request
from probing_jax.stats.places import relative_depth
from probing_jax.stats.selection import at_best_heads, at_places, best
from probing_jax.support.phrases import listing

BY = ("probe", "model", *VARIANTS, "layer", "head")
Name = str | int | tuple[int, int]  # A layer is a number, and a head is (layer, head).
Rivals = Callable[[Evaluation], Mapping[str, Side]]  # What else its probes may be compared with, such as baselines.
_FIELDS = ("experiment", "train", "eval", "model", *VARIANTS)


def compare_by(
    run: Run,
    a: Name,
    b: Name,
    by: str,
    probe: str | Sequence[str] | None,
    metric: str | None,
    margin: float | None,
    *,
    blind: Blind,
    rivals: Rivals,
) -> Comparison:
    if by not in BY:
        raise InputError(f"by is {by!r}. Choose from {', '.join(BY)}.")
    if by == "probe":
        if probe is not None:
            raise InputError("probe= names the probe that both sides use. Also say what they are, as in by='model'.")
        if both := [e for e in run.real if a in e.probes and b in e.probes]:
            return compare(both, str(a), str(b), metric, margin, blind=blind)
        probe = str(a), str(b)
    probes = [probe] * 2 if isinstance(probe, str | None) else list(probe)
    if len(probes) != 2:
        raise InputError(f"probe is {probe!r}. Give one name, or one for each of the two sides.")
    named = (each for e in run.real for each in rivals(e).items() if by == "probe")
    others = [replace(side.e, probes={name: side.e.probes[side.probe]}) for name, side in named]
    first, second = (_find([*run.real, *others], by, name, its) for name, its in zip((a, b), probes, strict=True))
    pairs, unpaired = _paired(first, second, str(a), str(b))
    c = at_best(pairs, str(a), str(b), metric, margin)
    along_depth = len(pairs) == 1 and by not in ("layer", "head")
    c = replace(c, by_layer=_along_depth(pairs[0], c) if along_depth else c.by_layer.head(0))
    c = c.noting(f"This is the mean over {listing((_described(one.e) for one, _ in pairs), 3)}." * (len(pairs) > 1))
    return c.noting(f"Left out, since the other side lacks them: {listing(unpaired, 3)}." if unpaired else "")


def at_best(
    pairs: Sequence[Pair], a: str, b: str, metric: str | None = None, margin: float | None = None, tests: int = 1
) -> Comparison:
    """Each side at its best layer, as one of `tests` comparisons."""
    return compare_pairs([(best(first), best(second)) for first, second in pairs], a, b, metric, margin, tests=tests)


def _along_depth(pair: Pair, c: Comparison) -> pd.DataFrame:
    """Each layer of the side that has fewer, against the other's layer at the nearest relative depth."""
    first, second = pair
    if first.e.places != second.e.places or first.e.depth != second.e.depth:
        sides = [at_best_heads(side) for side in pair]
        depths = [relative_depth(side.e) for side in sides]
        has_baseline = BASELINE_LAYER in (*first.e.layers, *second.e.layers)  # Which meets every layer.
        anchors = (max if has_baseline else min)(depths, key=len)[:, None]
        first, second = (at_places(s, abs(d - anchors).argmin(axis=1)) for s, d in zip(sides, depths, strict=True))
    table = compare_pairs([(first, second)], c.a, c.b, c.metric, c.margin).by_layer
    return table.assign(layer_b=second.e.layers, depth=relative_depth(first.e), depth_b=relative_depth(second.e))


def _find(evaluations: Sequence[Evaluation], by: str, name: Name, probe: str | None) -> list[Side]:
    """Everything in the result that goes by this name. By default the probe is the first evaluation's linear one."""
    choices = {e: _choices(e, by) for e in evaluations}
    key = name if by in ("layer", "head") else str(name)
    key = tuple(key) if isinstance(key, list) else key
    if not (found := [e for e in evaluations if key in choices[e]]):
        known = listing(map(repr, dict.fromkeys(each for e in evaluations for each in choices[e])), 30)
        others = [other for other in BY if any(name in _choices(e, other) for e in evaluations)]
        hint = f" For the {others[0]} of that name, add by={others[0]!r}." if others else ""
        raise InputError(f"There is no {by} {name!r} in this result. It has {known or 'none to tell apart'}.{hint}")
    probe = probe or reference_probe(evaluations[0])
    unpooled = next((e.probes[probe].unpooled for e in evaluations if probe in e.probes), probe)
    sides = [Side(e, _pooled(e, probe, unpooled, str(name)) if by == "pooling" else probe) for e in found]
    if not (fitted := [side for side in sides if side.probe in side.e.probes]):
        check_request(*sides[0])
    return [at_places(side, choices[side.e][key]) for side in fitted] if by in ("layer", "head") else fitted


def _choices(e: Evaluation, by: str) -> dict[object, list[int]]:
    """The names that the evaluation answers to. Those of layers and heads come with their positions."""
    if by == "layer":
        return group_by(range(len(e.layers)), lambda i: e.places[i][0])
    if by == "head":
        alone = len(set(e.layers)) == 1
        names = [place for place in enumerate(e.places) if e.heads is not None]
        return {name: [i] for i, place in names for name in ([place, place[1]] if alone else [place])}
    values = list(e.probes) if by == "probe" else [getattr(e, by)]
    if by == "pooling" and any(scores.pooling != "mean" for scores in e.probes.values()):
        values += [scores.pooling for scores in e.probes.values() if not scores.reads_tokens]
    return {value: [] for value in values if value}


def _pooled(e: Evaluation, probe: str, unpooled: str, pooling: str) -> str:
    """The probe that reads this pooling: that of the activations, or on a dump of every token its own."""
    if e.pooling == pooling:
        return probe if probe in e.probes else unpooled
    twins = (name for name, scores in e.probes.items() if (scores.unpooled, scores.pooling) == (unpooled, pooling))
    return next(twins, f"{unpooled}@{pooling}")


def _paired(first: list[Side], second: list[Side], a: str, b: str) -> tuple[list[Pair], list[str]]:
    """Matched on whatever varies within a side; and the evaluations that found no match."""
    varied = [name for name in _FIELDS if any(len({getattr(s.e, name) for s in side}) > 1 for side in (first, second))]
    ours, theirs = ({tuple(getattr(s.e, name) for name in varied): s for s in side} for side in (first, second))
    pairs = [(side, theirs[key]) for key, side in ours.items() if key in theirs]
    unpaired = [_described(side.e) for key, side in (ours | theirs).items() if (key in ours) != (key in theirs)]
    if not pairs:
        raise InputError(
            f"{a} and {b} have no evaluation in common: there is {listing(unpaired)}. Run both on the same dataset, "
            "or narrow the result with .select(...)."
        )
    for one, other in pairs:
        if problem := mismatch(one.e, other.e):
            raise InputError(f"{a} and {b} cannot be compared, since their examples differ. {problem}")
    return pairs, unpaired


def _described(e: Evaluation) -> str:
    return f"{e.title} on {e.eval}" + (f" (trained on {e.train})" if e.train != e.eval else "")


def mismatch(a: Evaluation, b: Evaluation) -> str:
    """Sentences on how the examples of two evaluations differ and what to do about it, or nothing."""
    both = f"{_described(a)} and {_described(b)}"
    if a.train != b.train and (a.train != a.eval or b.train != b.eval):
        return f"{both} were trained on different examples. Pick one training set with .select(train=...)."
    ours, theirs = (np.argsort(e.rows, kind="stable") for e in (a, b))
    if not np.array_equal(a.rows[ours], b.rows[theirs]):
        return (
            f"{both} scored {len(ours):,} and {len(theirs):,} examples, and only one of them has rows "
            f"{listing(np.setxor1d(a.rows, b.rows))}. Give both the same data and the same --max_examples, --holdout "
            "and --seed. If one lost examples to truncation, raise --max_length, or probe both in one run, which "
            "keeps the examples that they share."
        )
    if (a.task, a.labels.shape) != (b.task, b.labels.shape):
        return f"{both} have different labels ({listing(a.label_names)}; {listing(b.label_names)}). Give both the same."
    # The first release stored regression targets in float32.
    labels = ~np.isclose(a.labels[ours], b.labels[theirs], rtol=2e-7, atol=0, equal_nan=True).all(axis=1)
    texts = np.array(a.texts, object)[ours] != np.array(b.texts, object)[theirs] if a.texts and b.texts else False
    for what, differ in {"labels": labels, "texts": texts}.items():
        if np.any(differ):
            return f"{both} have different {what} in rows {listing(a.rows[ours][differ])}. Give both the same data."
    return ""
