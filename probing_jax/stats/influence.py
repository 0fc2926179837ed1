"""A score at each layer, with how each group of examples and each seed moves it; and sums of such scores."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit

from probing_jax.data.groups import link
from probing_jax.scores.records import Evaluation


@dataclass(frozen=True)
class Estimate:
    """The squares of `influence`, `repeats` and `choice` add up to the variance of `value`.

    `repeats` holds each seed's scaled distance from the mean, and has no columns for one seed. `choice` is the standard
    error that choosing a layer adds. `df` is the effective number of groups, less one.
    """

    value: Float[np.ndarray, " layers"]
    influence: Float[np.ndarray, "layers groups"]
    df: float
    repeats: Float[np.ndarray, "layers seeds"]
    choice: Float[np.ndarray, " layers"]

    @cached_property
    def error(self) -> np.ndarray:
        error = np.hypot(np.linalg.norm(self.influence, axis=-1), np.linalg.norm(self.repeats, axis=-1))
        return np.where(np.isnan(self.value) | (self.df <= 0), np.nan, np.hypot(error, self.choice))

    @cached_property
    def freedom(self) -> np.ndarray:
        """Satterthwaite's degrees of freedom: few seeds make a variance that they lead less certain."""
        share = np.divide((self.repeats**2).sum(-1), self.error**2, np.zeros(len(self.value)), where=self.error > 0)
        return 1 / ((1 - share) ** 2 / max(self.df, 1) + share**2 / max(self.repeats.shape[1] - 1, 1))

    def interval(self, alpha: float = 0.05) -> tuple[np.ndarray, np.ndarray]:
        half = stdtrit(self.freedom, 1 - alpha / 2) * self.error
        return self.value - half, self.value + half

    def at(self, position: int) -> "Estimate":
        one = [position]
        return Estimate(self.value[one], self.influence[one], self.df, self.repeats[one], self.choice[one])

    def mean(self) -> "Estimate":
        """The mean over the layers that have a score, as an estimate of one layer."""
        scored = ~np.isnan(self.value)
        if not scored.any():
            return self.at(0)

        def mean(x: np.ndarray) -> np.ndarray:
            return x[scored].mean(axis=0, keepdims=True)

        return Estimate(mean(self.value), mean(self.influence), self.df, mean(self.repeats), mean(self.choice))

    def __sub__(self, other: "Estimate") -> "Estimate":
        """Of two estimates on the same groups. One layer is taken from each of many."""
        value = self.value - other.value
        repeats = _added([self.repeats, -other.repeats], len(value))
        choice = np.hypot(self.choice, other.choice)
        return Estimate(value, self.influence - other.influence, min(self.df, other.df), repeats, choice)


def _added(repeats: Iterable[np.ndarray], layers: int) -> np.ndarray:
    """Runs with as many seeds are paired seed by seed, since they may share splits. Others are independent."""
    sums: dict[int, np.ndarray] = {}
    for each in repeats:
        sums[each.shape[1]] = sums.get(each.shape[1], np.zeros((layers, 1))) + each
    return np.hstack(list(sums.values()))


def on_shared_groups(evaluations: Sequence[Evaluation], estimates: Sequence[Estimate]) -> list[Estimate]:
    """The estimates over one set of groups, in which those that have a source row in common are one."""
    first = evaluations[0]
    if all(np.array_equal(e.rows, first.rows) and np.array_equal(e.groups, first.groups) for e in evaluations[1:]):
        return list(estimates)
    starts = np.cumsum([0, *(x.influence.shape[1] for x in estimates)])
    own = np.concatenate([starts[i] + np.unique(e.groups, return_inverse=True)[1] for i, e in enumerate(evaluations)])
    shared = np.empty(starts[-1], np.int64)
    shared[own] = link(own, np.concatenate([e.rows for e in evaluations]))
    return [
        replace(x, influence=summed(x.influence, ids, shared.max() + 1))
        for x, ids in zip(estimates, np.split(shared, starts[1:-1]), strict=True)
    ]


def summed(influence: Float[np.ndarray, "layers items"], ids: np.ndarray, count: int) -> np.ndarray:
    """[layers, count]: the sum of the items with each id."""
    return np.stack([np.bincount(ids, row, count) for row in influence])


def pool(evaluations: Sequence[Evaluation], estimates: Sequence[Estimate]) -> Estimate:
    """The mean over evaluations of each one's mean over layers. Only different datasets count as independent."""
    means = [(e, x.mean()) for e, x in zip(evaluations, estimates, strict=True)]
    scored = [(e, x) for e, x in means if not np.isnan(x.value[0])]
    if len(scored) < 2:
        return (scored or means)[0][1]
    blocks, dfs = [], []
    for dataset in dict.fromkeys(e.eval for e, _ in scored):
        members = on_shared_groups(*zip(*((e, x) for e, x in scored if e.eval == dataset), strict=True))
        blocks.append(np.sum([x.influence[0] for x in members], axis=0) / len(scored))
        dfs.append(min(x.df for x in members))
    variances = np.array([block @ block for block in blocks]) + np.finfo(float).tiny
    df = 1 / ((variances / variances.sum()) ** 2 / dfs).sum() if min(dfs) else 0.0
    repeats = _added((x.repeats / len(scored) for _, x in scored), 1)
    choice = np.linalg.norm([x.choice for _, x in scored], axis=0) / len(scored)
    value = np.mean([x.value for _, x in scored], axis=0)
    return Estimate(value, np.concatenate(blocks)[None], float(df), repeats, choice)
