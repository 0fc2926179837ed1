"""The best layer, and a probe's scores at the layers that were chosen for its examples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from probing_jax.scores import metrics
from probing_jax.scores.records import PER_FIT, Evaluation, ProbeScores, remembered
from probing_jax.stats.choice import Choice, choose, not_clearly_below
from probing_jax.stats.estimates import Side, check_request, default_metric, estimate

# Among close layers, the rows that choose for some examples are scored themselves, so luck counts twice; and a poor
# pick costs its whole fold. That adds these shares of the variance between the layers. For normal scores and layers
# that tie exactly it is at most 0.36. These are what the calibration benchmark needs where they nearly tie.
_CHOICE_VARIANCE = {"inner split": 0.6, "training dataset": 0.6, "other held-out rows": 1.2}
_SLACK = 2


@dataclass(frozen=True)
class BestLayer:
    """The layer to use, and the held-out score of choosing a layer this way, with its 95% interval.

    No example is scored at a layer that it helped to choose, so `score` is not the maximum over layers.

    Attributes:
        chosen_on: "inner split" if each fold chose by its validation loss; `layer` then has the lowest mean loss.
            Without an inner split it is "other held-out rows", and `layer` has the highest held-out score; or, for
            scores on another dataset, "training dataset". With one layer it is "only layer".
        by_fold: the layer at which each fold of the first seed was scored, or most of it.
        head, heads_by_fold: complete those where heads were probed, and the choice is among all heads of all layers.
    """

    probe: str
    layer: int
    metric: str
    score: float
    interval: tuple[float, float]
    chosen_on: str
    by_fold: tuple[int, ...]
    head: int | None = None
    heads_by_fold: tuple[int, ...] = ()


def best_layer(e: Evaluation, probe: str, metric: str | None = None) -> BestLayer:
    check_request(e, probe, metric)
    metric = metric or default_metric(e, probe)
    choice = choose(e, probe)
    score = estimate(*best(Side(e, probe)), metric)
    low, high = bounded(metric, *score.interval())
    layer, head = e.places[choice.best]
    return BestLayer(
        probe=probe,
        layer=layer,
        metric=metric,
        score=float(score.value[0]),
        interval=(float(low[0]), float(high[0])),
        chosen_on=choice.chosen_on,
        by_fold=tuple(int(e.layers[position]) for position in choice.by_fold[0]),
        head=head,
        heads_by_fold=() if e.heads is None else tuple(int(e.heads[position]) for position in choice.by_fold[0]),
    )


def bounded(metric: str, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An interval cut to the values that its metric can take."""
    floor = {"r2": -np.inf, "spearman": -1}.get(metric, 0)
    ceiling = np.inf if metric in metrics.LOWER_IS_BETTER else 1
    return np.maximum(low, floor), np.minimum(high, ceiling)


def best(side: Side) -> Side:
    """The probe at one pseudo-layer, in which each example has the scores of the layer that was chosen for it."""
    return side if len(side.e.layers) == 1 else _best(*side)


@remembered
def _best(e: Evaluation, probe: str) -> Side:
    return at_choice(Side(e, probe), choose(e, probe), _choice_variance(e, probe))


def _choice_variance(e: Evaluation, probe: str) -> float:
    """As a share of one layer's variance."""
    choice = choose(e, probe)
    score = estimate(e, probe, default_metric(e, probe))
    # A lucky layer leaves its rivals behind in this sample, though it would not in the next. Hence the slack.
    rivals = not_clearly_below(score.value, score, choice.best, slack=_SLACK)
    rivals[choice.best] = False
    own = score.influence[choice.best]
    if not rivals.any() or not own.any():
        return 0.0
    # The median, since the slack lets in a few far layers that are hardly ever chosen.
    between_layers = np.median(np.square(score.influence[rivals] - own).sum(axis=1)) / 2
    of_one_layer = (np.median(np.square(score.influence[rivals]).sum(axis=1)) + own @ own) / 2
    return float(_CHOICE_VARIANCE[choice.chosen_on] * between_layers / of_one_layer)


def at_best_layers(e: Evaluation) -> Evaluation:
    """Every probe as `best` gives it."""
    if len(e.layers) == 1:
        return e
    probes = {probe: best(Side(e, probe)).e.probes[probe] for probe in e.probes}
    return replace(e, layers=[0], heads=None, source=None, probes=probes)


def at_best_heads(side: Side) -> Side:
    """Each layer at its best head."""
    e, probe = side
    if e.heads is None:
        return side
    layers = np.unique(e.layers).tolist()
    parts = [best(at_places(side, np.flatnonzero(np.equal(e.layers, layer)))).e.probes[probe] for layer in layers]
    joined = {name: np.concatenate([getattr(part, name) for part in parts], axis=1) for name in ("logits", *PER_FIT)}
    variance = np.concatenate([np.ravel(part.choice_variance) for part in parts])
    scores = replace(parts[0], **joined, choice_variance=variance)  # type: ignore[arg-type]
    return _alone(side, scores, layers)


def at_places(side: Side, positions: Sequence[int] | np.ndarray) -> Side:
    """The probe at these positions of the layers axis."""
    e, probe = side
    whole = e.probes[probe]
    per_fit: dict[str, Any] = {name: e.per_fit(probe, name).take(positions, axis=1) for name in PER_FIT}
    variance = np.broadcast_to(whole.choice_variance, len(e.layers)).take(positions)
    scores = replace(whole, logits=whole.logits.take(positions, axis=1), choice_variance=variance, **per_fit)
    return _alone(side, scores, *(column.tolist() for column in e.place_columns(positions).values()))


def at_choice(side: Side, choice: Choice, variance: float = 0) -> Side:
    """The probe at one pseudo-layer, by a choice that may have been made for another probe on the same examples."""
    e, probe = side
    per_fit = {x: np.take_along_axis(e.per_fit(probe, x), choice.by_fold[:, None, :, None], axis=1) for x in PER_FIT}
    logits = np.take_along_axis(e.probes[probe].logits, choice.by_example[:, None, :, None], axis=1)
    return _alone(side, replace(e.probes[probe], logits=logits, choice_variance=variance, **per_fit), [0])  # type: ignore[arg-type]


def _alone(side: Side, scores: ProbeScores, layers: Sequence[int], heads: Sequence[int] | None = None) -> Side:
    probes = {side.probe: replace(scores, directions=None, support=None)}
    depth = max(side.e.depth, max(side.e.layers) + 1)  # Which stays when layers are left out.
    return Side(replace(side.e, layers=layers, heads=heads, depth=depth, source=None, probes=probes), side.probe)
