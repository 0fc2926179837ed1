"""Whether a probe finds the concept, from which layer on, and which layers or heads are as good as the best."""

from typing import NamedTuple

import numpy as np

from probing_jax.scores.records import Evaluation, remembered
from probing_jax.stats.choice import choose, not_clearly_below
from probing_jax.stats.comparison import beats_chance
from probing_jax.stats.comparison_table import reference_probe
from probing_jax.stats.estimates import chance, default_metric, estimate
from probing_jax.stats.selection import best_layer


class Where(NamedTuple):
    """`appears` is the first layer that beats chance, allowing for their number. The rest are positions in `places`.

    `best` is that of `best_layer`, and `tied` holds the truly best place with a probability of 95% or more.
    """

    appears: int | None
    best: int
    tied: tuple[int, ...]
    above_chance: tuple[int, ...]


@remembered
def where(e: Evaluation, probe: str) -> Where:
    above = np.flatnonzero(beats_chance(e, probe))
    appears = min((e.places[position][0] for position in above), default=None)
    best, score = choose(e, probe).best, estimate(e, probe, default_metric(e, probe))
    tied = np.flatnonzero(not_clearly_below(score.value, score, best))
    return Where(appears, best, tuple(tied.tolist()), tuple(above.tolist()))


@remembered
def decoding_probe(e: Evaluation) -> str:
    """The simplest probe that beats chance at its best layer, or nothing."""
    probes = sorted(e.probes, key=lambda probe: (probe != reference_probe(e), not e.probes[probe].linear))
    found = (best_layer(e, probe) for probe in probes)
    return next((best.probe for best in found if best.interval[0] > chance(e, best.metric)), "")


def is_reversed(e: Evaluation) -> bool:
    """Whether the linear probe is clearly below chance on another dataset than it was trained on."""
    transferred = e.train != e.eval and default_metric(e) == "auroc"
    return transferred and best_layer(e, reference_probe(e)).interval[1] < chance(e)


def relative_depth(e: Evaluation) -> np.ndarray:
    """Of each place, from 0 at the model's first block to 1 at its last."""
    return np.asarray(e.layers) / max(e.depth - 1, *e.layers, 1)
