"""Held-out metrics of many probes at once, each with the influence of every example on it.

`y` is [examples], without missing values. `scores` is [..., examples], or [..., examples, classes] for a multiclass
task. A value is [...]; its influence is [..., examples]: the derivative of the value by each example's weight, which
is how a resample of the examples moves it, to first order.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy.special import log_softmax

RANKING = ("auroc", "average_precision", "pr_auc")
CLASSIFICATION = ("accuracy", *RANKING, "log_loss")
REGRESSION = ("r2", "mse", "mae")
LOWER_IS_BETTER = ("log_loss", "mse", "mae")


def metrics_of(task: str) -> tuple[str, ...]:
    return REGRESSION if task == "regression" else CLASSIFICATION


def measure(task: str, y: np.ndarray, scores: np.ndarray, names: Sequence[str]) -> dict[str, np.ndarray]:
    """The named metrics; NaN where a probe has a non-finite score, or the labels leave a metric undefined."""
    sample = _Sample(task, y, scores)
    return {name: np.where(sample.finite, sample.measure(name, False)[0], np.nan) for name in names}


def with_influence(task: str, y: np.ndarray, scores: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    """One metric and its influence, which is zero where the metric is NaN."""
    sample = _Sample(task, y, scores)
    value, influence = sample.measure(name, True)
    value = np.where(sample.finite, value, np.nan)
    return value, np.where(np.isnan(value)[..., None], 0.0, influence)


class _Sample:
    def __init__(self, task: str, y: np.ndarray, scores: np.ndarray):
        self.multiclass = task == "multiclass"
        finite = np.isfinite(scores)
        self.finite = finite.all(axis=(-2, -1) if self.multiclass else -1)
        self.scores = scores if self.finite.all() else np.where(finite, scores, 0)
        self.y = y

    @cached_property
    def log_probabilities(self) -> np.ndarray:
        return log_softmax(self.scores.astype(np.float64), axis=-1)

    @cached_property
    def rankings(self) -> list["_Ranking"]:
        """One ranking, or one per class that is present (against the rest); none where all labels are alike."""
        present = np.unique(self.y).astype(int)
        if len(present) < 2:
            return []
        if self.multiclass:
            return [_Ranking(self.y == k, self.log_probabilities[..., k]) for k in present]
        return [_Ranking(self.y == 1, self.scores)]

    def measure(self, name: str, influence: bool) -> tuple[np.ndarray, np.ndarray]:
        undefined = np.full(self.finite.shape, np.nan), np.zeros(1)
        if not len(self.y):
            return undefined
        if name in RANKING:
            parts = [getattr(ranking, name)(influence) for ranking in self.rankings]
            if not parts:
                return undefined
            values, influences = zip(*parts, strict=True)
            return np.mean(values, axis=0), np.mean(influences, axis=0)
        terms = self._terms(name)
        mean = terms.mean(axis=-1)
        if name != "r2":
            return mean, (terms - mean[..., None]) / len(self.y)
        if np.ptp(self.y) == 0:
            return undefined
        spread = (self.y - self.y.mean(dtype=np.float64)) ** 2
        unexplained = mean / spread.mean()
        return 1 - unexplained, (unexplained[..., None] * spread - terms) / spread.sum()

    def _terms(self, name: str) -> np.ndarray:
        """What a metric that is a mean over examples averages."""
        if name == "accuracy":
            predicted = self.scores.argmax(axis=-1) if self.multiclass else self.scores > 0
            return predicted == self.y
        if name == "log_loss":
            if self.multiclass:
                return -self.log_probabilities[..., np.arange(len(self.y)), self.y.astype(int)]
            wrong = self.scores * (1 - 2 * self.y.astype(np.float64))
            return np.maximum(wrong, 0) + np.log1p(np.exp(-np.abs(wrong)))
        error = self.scores.astype(np.float64) - self.y
        return np.abs(error) if name == "mae" else error**2


class _Ranking:
    """Examples sorted from the highest score down, once for all three ranking metrics.

    For each example, `above` counts the examples with a higher score and `through` adds those tied with it;
    `hits_above` and `hits_through` count the positives among them.
    """

    def __init__(self, positive: np.ndarray, scores: np.ndarray):
        n = len(positive)
        self.positives = int(positive.sum())
        self.order = np.argsort(-scores, axis=-1)
        self.positive = positive[self.order]
        ranked = np.take_along_axis(scores, self.order, axis=-1)
        tied = ranked[..., 1:] == ranked[..., :-1]
        self.constant = tied.all(axis=-1)
        self.hits_through = np.cumsum(self.positive, axis=-1)
        self.hits_above = self.hits_through - self.positive
        self.above = np.broadcast_to(np.arange(n), scores.shape)
        self.through = self.above + 1
        if tied.any():
            self.above, self.hits_above = (_first_of_ties(a, tied) for a in (self.above, self.hits_above))
            self.through, self.hits_through = (_last_of_ties(a, tied) for a in (self.through, self.hits_through))

    def auroc(self, influence: bool) -> tuple[np.ndarray, np.ndarray]:
        negatives = self.order.shape[-1] - self.positives
        hits = (self.hits_above + self.hits_through) / 2
        beaten = 1 - ((self.above + self.through) / 2 - hits) / negatives
        value = (beaten * self.positive).sum(axis=-1) / self.positives
        if not influence:
            return value, np.zeros(1)
        # DeLong's placements: the share of the other class that each example is ranked rightly against.
        centre = value[..., None]
        of_positives, of_negatives = (beaten - centre) / self.positives, (hits / self.positives - centre) / negatives
        return value, self._unsort(np.where(self.positive, of_positives, of_negatives))

    def average_precision(self, influence: bool) -> tuple[np.ndarray, np.ndarray]:
        return self._mean_precision(self.hits_through, self.through, self.above, influence)

    def pr_auc(self, influence: bool) -> tuple[np.ndarray, np.ndarray]:
        """The trapezoid area: the mean of the precisions just after and just before each positive."""
        after = self.average_precision(influence)
        before = self._mean_precision(self.hits_above, self.above, self.through, influence)
        # Constant scores would be given half the unit square whatever the prevalence.
        return np.where(self.constant, np.nan, (after[0] + before[0]) / 2), (after[1] + before[1]) / 2

    def _mean_precision(
        self, hits: np.ndarray, count: np.ndarray, reach: np.ndarray, influence: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Mean of hits / count over positives. An example is in the counts of all from position `reach` on."""
        precision = np.divide(hits, count, out=np.ones(hits.shape), where=count > 0)
        value = (precision * self.positive).sum(axis=-1) / self.positives
        if not influence:
            return value, np.zeros(1)

        def from_reach_on(terms: np.ndarray) -> np.ndarray:
            sums = np.zeros((*terms.shape[:-1], terms.shape[-1] + 1))
            sums[..., :-1] = np.cumsum(terms[..., ::-1], axis=-1)[..., ::-1]
            return np.take_along_axis(sums, reach, axis=-1)

        share = self.positive / np.maximum(count, 1)
        own = self.positive * (precision - value[..., None] + from_reach_on(share))
        return value, self._unsort((own - from_reach_on(share * precision)) / self.positives)

    def _unsort(self, ranked: np.ndarray) -> np.ndarray:
        out = np.empty_like(ranked)
        np.put_along_axis(out, self.order, ranked, axis=-1)
        return out


def _first_of_ties(rising: np.ndarray, tied: np.ndarray) -> np.ndarray:
    out = rising.copy()
    out[..., 1:][tied] = 0
    return np.maximum.accumulate(out, axis=-1)


def _last_of_ties(rising: np.ndarray, tied: np.ndarray) -> np.ndarray:
    out = rising.copy()
    out[..., :-1][tied] = rising.shape[-1]
    return np.minimum.accumulate(out[..., ::-1], axis=-1)[..., ::-1]
