"""The calibrated comparison: a difference, its interval and p-value, a verdict, and what qualifies it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from probing_jax.errors import InputError
from probing_jax.scores import metrics
from probing_jax.scores.records import Evaluation, remembered
from probing_jax.stats.estimates import (
    IN_UNITS,
    Side,
    chance,
    contrast,
    default_metric,
    difference,
    estimate,
    has_scores,
    ranking_metric,
    unit,
)
from probing_jax.stats.influence import Estimate, pool
from probing_jax.stats.phrases import SENTENCES, p_value, with_interval
from probing_jax.stats.verdicts import ALPHA, MARGIN, judge, sits_on_margin
from probing_jax.support.findings import Finding
from probing_jax.support.phrases import listing

DEFICIT = 0.02  # A non-linear probe that lies further than this below a linear one has failed to fit.
Pair = tuple[Side, Side]
Blind = Callable[[Evaluation, str, str], bool]  # Whether a difference between two probes could not have been seen.


@dataclass(frozen=True)
class Comparison:
    """`a` minus `b` in `metric`. Probes are compared on their mean over layers, and anything else at its best layer.

    Attributes:
        difference, interval, pvalue: with a 95% interval and a two-sided test. `scores` are the two that it subtracts.
        verdict: on `a`. "better" or "worse" if the interval excludes zero and the difference exceeds `margin`;
            "equivalent" if the whole interval lies within the margin; "mixed" if the mean hides real differences among
            its `parts`, which then names those that are "better" and "worse"; and otherwise "inconclusive".
        n: the number of independent groups of examples.
        by_layer: the same for each layer, corrected for their number.
        note: sentences on what qualifies the verdict, among which are the next four.
        on_margin: another run may well give another verdict.
        blind: the run also missed non-linearity that was planted in it.
        at_chance: the difference is significant, but neither side beats chance, and so neither wins.
        failed_to_fit: a non-linear probe lies well below the linear one.
    """

    a: str
    b: str
    metric: str
    difference: float
    interval: tuple[float, float]
    pvalue: float
    verdict: str
    margin: float
    n: int
    note: str
    by_layer: pd.DataFrame = field(repr=False, compare=False)
    scores: tuple[float, float]
    pvalue_uncorrected: float
    on_margin: bool
    blind: bool
    at_chance: bool
    failed_to_fit: bool = False
    parts: Mapping[str, Sequence[str]] = field(default_factory=dict, repr=False, compare=False)

    def row(self) -> dict[str, Any]:
        """As the columns of a table."""
        same = ("a", "b", "metric", "difference", "pvalue", "verdict", "margin", "n", "note")
        pairs = zip(("low", "high", "score_a", "score_b"), (*self.interval, *self.scores), strict=True)
        return {name: getattr(self, name) for name in same} | dict(pairs)

    def noting(self, *sentences: str) -> "Comparison":
        return replace(self, note=" ".join(dict.fromkeys(filter(None, (self.note, *sentences)))))


def compare(
    evaluations: Sequence[Evaluation],
    a: str,
    b: str,
    metric: str | None = None,
    margin: float | None = None,
    *,
    blind: Blind | None = None,
) -> Comparison:
    """Two probes, over one evaluation or the mean of several."""
    pairs = [(Side(e, a), Side(e, b)) for e in evaluations]
    missed = sum(blind(e, a, b) for e in evaluations) if blind else 0
    c = compare_pairs(pairs, a, b, metric, margin, blind=2 * missed > len(evaluations))
    failures = [*failed_to_fit(evaluations, a, b), *failed_to_fit(evaluations, b, a)]
    return replace(c, failed_to_fit=bool(failures)).noting(*(finding.worded(SENTENCES) for finding in failures))


def compare_pairs(
    pairs: Sequence[Pair],
    a: str,
    b: str,
    metric: str | None = None,
    margin: float | None = None,
    *,
    tests: int = 1,
    blind: bool = False,
) -> Comparison:
    """The mean over pairs, each on shared examples and layer by layer, as one of `tests` such comparisons.

    The margin is in the metric's units. By default it is `MARGIN`, and for mse and mae that share of a guess's error.
    """
    if margin is not None and not 0 <= margin < np.inf:
        raise InputError(f"margin is {margin}. Give a difference that is too small to matter, such as {MARGIN}.")
    evaluations = [first.e for first, _ in pairs]
    metric = metric or default_metric(*pairs[0][0])
    scale = float(np.mean([unit(e, metric) for e in evaluations]))
    within = MARGIN * scale if margin is None else margin

    def judged(d: Estimate, tests: int, sides: Sequence[Pair], overall: bool) -> dict[str, np.ndarray]:
        row = judge(d, within, lower_is_better=metric in metrics.LOWER_IS_BETTER, unit=scale, tests=tests)
        withheld = {
            "better": _hollow_win(sides, overall),
            "worse": _hollow_win([(second, first) for first, second in sides], overall),
            "equivalent": blind,
        }
        doubted = np.any([(row["verdict"] == verdict) & where for verdict, where in withheld.items()], axis=0)
        return {**row, "verdict": np.where(doubted, "inconclusive", row["verdict"])}

    firsts, seconds, differences = zip(*(contrast(*pair, metric) for pair in pairs), strict=True)
    overall = pool(evaluations, differences)
    row = judged(overall, tests, pairs, overall=True)
    by_layer = {**evaluations[0].place_columns(), **judged(differences[0], tests, pairs[:1], overall=False)}
    table = pd.DataFrame({**by_layer, "score_a": firsts[0], "score_b": seconds[0]})
    gap, low, high = (float(row[name][0]) for name in ("difference", "low", "high"))
    shared = [x[~np.isnan(d.value)] for x, d in zip(firsts, differences, strict=True)]
    score = np.nan if np.isnan(gap) else float(np.mean([x.mean() for x in shared if len(x)]))
    c = Comparison(
        a=a,
        b=b,
        metric=metric,
        difference=gap,
        interval=(low, high),
        pvalue=float(row["pvalue"][0]),
        verdict=str(row["verdict"][0]),
        margin=within,
        n=overall.influence.shape[1],
        note="",
        by_layer=table if len(pairs) == 1 else table.head(0),
        scores=(score, score - gap),
        pvalue_uncorrected=float(row["pvalue_uncorrected"][0]),
        on_margin=sits_on_margin(gap, low, high, within),
        blind=blind and row["verdict"][0] == "inconclusive",
        at_chance=row["verdict"][0] == "inconclusive" and row["pvalue"][0] < ALPHA and _neither_beats_chance(pairs),
    )
    # No one verdict holds where the parts differ both ways, or where evaluations differ and their mean is equivalent.
    if len(pairs) > 1:
        each = (judged(d.mean(), tests * len(pairs), [pair], True) for pair, d in zip(pairs, differences, strict=True))
        several = len({e.title for e in evaluations}) > 1
        names = [f"{e.train} → " * (e.train != e.eval) + e.eval + f" ({e.title})" * several for e in evaluations]
        parts = _differing(names, [row["verdict"][0] for row in each])
        mixed = len(parts) == 2 or (bool(parts) and c.verdict == "equivalent")
    else:
        parts = _differing([f"layer {layer}" for layer in table["layer"]], list(table["verdict"]))
        mixed = len(parts) == 2 and c.verdict not in parts
    if mixed:
        c = replace(c, verdict="mixed", parts=parts, on_margin=False, blind=False, at_chance=False)
    return c.noting(*_notes(c, pairs))


def _hollow_win(pairs: Sequence[Pair], overall: bool) -> np.ndarray:
    """Where a win of the first side would show nothing: at each layer of one pair, or in the mean over all.

    Either the loser's solver gave up, or the winner does not beat chance. Against a loser that is clearly below chance
    even a guess wins, so there the winner must be clearly above it.
    """
    winner, loser = (_above_chance(sides, overall) for sides in zip(*pairs, strict=True))
    stalled = np.concatenate([_stalled(*side) for _, side in pairs])
    if overall:
        stalled = stalled.mean(keepdims=True) > 0.5
    return stalled | (winner.value <= 0) | ((loser.interval()[1] < 0) & ~(winner.interval()[0] > 0))


def _neither_beats_chance(pairs: Sequence[Pair]) -> bool:
    return not any(_above_chance(sides, overall=True).interval()[0][0] > 0 for sides in zip(*pairs, strict=True))


def _above_chance(sides: Sequence[Side], overall: bool) -> Estimate:
    gains = []
    for e, probe in sides:
        metric = ranking_metric(e, probe)
        score = estimate(e, probe, metric)
        gains.append(replace(score, value=score.value - chance(e, metric)))
    return pool([e for e, _ in sides], gains) if overall else gains[0]


def _differing(names: Sequence[str], verdicts: Sequence[str]) -> dict[str, list[str]]:
    named = dict.fromkeys(zip(names, verdicts, strict=True))
    return {word: [name for name, own in named if own == word] for word in ("better", "worse") if word in verdicts}


def evidence(c: Comparison) -> str:
    """The two scores that a verdict rests on, and their difference."""
    if np.isnan(c.difference):
        return "not scored"
    test = ", ".join(filter(None, (with_interval(c.difference, c.interval, "+"), p_value(c.pvalue))))
    return f"{c.scores[0]:.3f} against {c.scores[1]:.3f}, a difference of {test}"


def mixed_note(c: Comparison) -> str:
    """A sentence on the parts that differ, or nothing."""
    said = "; it is ".join(f"{word} in {listing(names)}" for word, names in c.parts.items())
    return f"Against {c.b}, {c.a} is {said}." if said else ""


def _notes(c: Comparison, pairs: Sequence[Pair]) -> Iterator[str]:
    yield mixed_note(c)
    if c.at_chance:
        yield "Neither side clearly beats chance, so neither wins."
    if c.blind:
        yield (
            "A curved concept planted in these activations was not found either, so this run could not have seen "
            "non-linearity."
        )
    if c.on_margin:
        yield f"This verdict sits on the margin of {c.margin:.3g}: another run may well fall on its other side."
    sides = [side for pair in pairs for side in pair]
    for probe in dict.fromkeys(side.probe for side in sides):
        evaluations = [side.e for side in dict.fromkeys(sides) if side.probe == probe]
        yield from (finding.worded(SENTENCES) for finding in below_its_best(evaluations, probe))
    if c.metric in IN_UNITS and (len(sides[0].e.label_names) > 1 or len({side.e.eval for side in sides}) > 1):
        yield f"The mean {c.metric} is led by the targets with the largest units. On r2 all count alike."
    if np.isnan(c.interval[0]):
        yield "Too few groups have scores from both probes to tell them apart."


def could_copy(e: Evaluation, a: str, b: str) -> bool:
    """Whether probe `a` is non-linear, and reads the same vectors as the linear `b`."""
    first, second = e.probes[a], e.probes[b]
    same_pooling = first.pooling == second.pooling
    return not first.linear and second.linear and same_pooling and not (first.reads_tokens or second.reads_tokens)


def beats_chance(e: Evaluation, probe: str) -> np.ndarray:
    """[layers], allowing for their number."""
    metric = default_metric(e, probe)
    return estimate(e, probe, metric).interval(ALPHA / len(e.layers))[0] > chance(e, metric)


@remembered
def unfitted_layers(e: Evaluation, a: str, b: str) -> tuple[int, ...]:
    """Where the non-linear probe `a` lies well below the linear `b`, which it could have copied.

    The deficit must be significant: on average, which counts for all layers, or at single ones. It takes a `b` that
    beats chance, since two probes fitted to noise often differ as much. On another dataset it is no sign of a bad fit.
    """
    if not could_copy(e, a, b) or e.train != e.eval:
        return ()
    d = difference(e, a, b, default_metric(e))
    skilled = beats_chance(e, b) & ~np.isnan(d.value)
    if not skilled.any():
        return ()
    verdicts = judge(d, DEFICIT)["verdict"]
    means = [d.mean(), replace(d, value=np.where(skilled, d.value, np.nan)).mean()]
    if any(judge(mean, DEFICIT)["verdict"][0] == "worse" for mean in means) and "better" not in verdicts:
        return tuple(e.layers)
    return tuple(np.array(e.layers)[skilled & (verdicts == "worse")].tolist())


def failed_to_fit(evaluations: Sequence[Evaluation], a: str, b: str) -> Iterator[Finding]:
    """Its `layers` are those of the first evaluation in which `a` failed, and none if it failed at all of them."""
    if failed := [e for e in evaluations if unfitted_layers(e, a, b)]:
        e, layers = failed[0], unfitted_layers(failed[0], a, b)
        where = {"layers": list(dict.fromkeys(layers)) if len(layers) < len(e.layers) else [], "heads": bool(e.heads)}
        counts = {"count": len(failed), "evaluations": len(evaluations)}
        yield Finding("failed_to_fit", {"probe": a, "reference": b, "deficit": DEFICIT, **where, **counts})


@remembered
def fits_converged(e: Evaluation, probe: str) -> tuple[np.ndarray, np.ndarray]:
    """[layers] each: the fits that converged, and all fits that gave scores."""
    fitted = has_scores(e, probe)
    return (e.per_fit(probe, "converged").astype(bool) & fitted).sum(axis=(0, 2, 3)), fitted.sum(axis=(0, 2, 3))


def not_converged(evaluations: Sequence[Evaluation], probe: str) -> list[Finding]:
    converged, fits = np.sum([np.sum(fits_converged(e, probe), axis=1) for e in evaluations], axis=0).tolist()
    fixed_steps = any(e.probes[probe].fixed_steps for e in evaluations)
    facts = {"probe": probe, "count": fits - converged, "fits": fits, "fixed_steps": fixed_steps}
    return [Finding("not_converged", facts)] if converged < fits else []


def below_its_best(evaluations: Sequence[Evaluation], probe: str) -> list[Finding]:
    """Why the probe may score below the best of its shape."""
    approximate = any(e.probes[probe].approximate for e in evaluations)
    return not_converged(evaluations, probe) or [Finding("not_optimal", {"probe": probe})] * approximate


def _stalled(e: Evaluation, probe: str) -> np.ndarray:
    """Layers at which a linear probe was meant to converge and mostly did not."""
    converged, fits = fits_converged(e, probe)
    return (2 * converged < fits) & (e.probes[probe].linear and not e.probes[probe].fixed_steps)
