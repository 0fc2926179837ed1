"""Held-out metrics of many probes at once, each with the influence of every example on it.

`y` has no missing values. `scores` is [..., examples], or [..., examples, classes] for a multiclass task. The influence
is the derivative of a value by each example's weight, which is how a resample of the examples moves it, to first order.
Scores that are not `calibrated` are no logits: they rank each class as they stand, and have no log loss.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import log_softmax

from probing_jax.data.task_names import SEVERAL_OUTPUTS
from probing_jax.solvers.parsing import WORD_SCORES, word_weights

RECALLS = {"recall_at_fpr_0.01": 0.01, "recall_at_fpr_0.001": 0.001}  # By their false-positive rates.
RANKING = ("auroc", "average_precision", "pr_auc", *RECALLS)
CLASSIFICATION = ("accuracy", "auroc", "average_precision", "pr_auc", "log_loss")
REGRESSION = ("r2", "mse", "mae")
TREE = ("uuas", "spearman", "root_accuracy")
LOWER_IS_BETTER = ("log_loss", "mse", "mae")
_BLOCK = 2**16  # Scores measured at a time, so that the temporaries stay in the processor's cache.

# Values [probes], and their influences [probes, examples] where those were asked for.
Measured = tuple[np.ndarray, np.ndarray | float]


def metrics_of(task: str) -> tuple[str, ...]:
    return {"regression": REGRESSION, "tree": TREE}.get(task, (*CLASSIFICATION, *RECALLS))


def false_positives(rate: float, negatives: np.ndarray) -> np.ndarray:
    """How many a threshold may let through. Where that is none, there are too few negatives to show the rate."""
    return negatives // round(1 / rate)


def measure(
    task: str, y: Float[np.ndarray, " examples"], scores: np.ndarray, names: Sequence[str], calibrated: bool = True
) -> dict[str, Float[np.ndarray, "*probes"]]:
    """The named metrics; NaN where a probe has a non-finite score, or the labels leave a metric undefined."""
    values = {name: np.full(scores.shape[: -2 if task in SEVERAL_OUTPUTS else -1], np.nan) for name in names}
    for block, sample in _samples(task, y, scores, calibrated):
        for name in names:
            values[name].flat[block] = np.where(sample.finite, sample.measure(name, False)[0], np.nan)
    return values


def with_influence(
    task: str, y: Float[np.ndarray, " examples"], scores: np.ndarray, name: str, calibrated: bool = True
) -> tuple[Float[np.ndarray, "*probes"], Float[np.ndarray, "*probes examples"]]:
    """One metric and its influence, which is zero where the metric is NaN."""
    values = np.full(scores.shape[: -2 if task in SEVERAL_OUTPUTS else -1], np.nan)
    influences = np.zeros((values.size, len(y)))
    for block, sample in _samples(task, y, scores, calibrated):
        value, influences[block] = sample.measure(name, True)
        values.flat[block] = np.where(sample.finite, value, np.nan)
    influences[np.isnan(values).ravel()] = 0
    return values, influences.reshape(*values.shape, len(y))


def _samples(task: str, y: np.ndarray, scores: np.ndarray, calibrated: bool) -> Iterator[tuple[slice, "_Sample"]]:
    if len(y):
        flat = scores.reshape(-1, len(y), scores.shape[-1] if task in SEVERAL_OUTPUTS else 1)
        size = max(_BLOCK // flat[0].size, 1)
        for start in range(0, len(flat), size):
            block = slice(start, start + size)
            yield block, _Sample(task == "multiclass", y, flat[block], calibrated)


class _Sample:
    def __init__(
        self, multiclass: bool, y: np.ndarray, scores: Float[np.ndarray, "probes examples outputs"], calibrated: bool
    ):
        self.multiclass, self.y, self.calibrated = multiclass, y, calibrated
        finite = np.isfinite(scores)
        self.finite = finite.all(axis=(1, 2))
        self.scores = scores if self.finite.all() else np.where(finite, scores, 0)

    @cached_property
    def log_probabilities(self) -> np.ndarray:
        return log_softmax(self.scores.astype(np.float64), axis=-1)

    @cached_property
    def ranking(self) -> "_Ranking":
        """Of the positives, or of each class that is present against the rest."""
        if not self.multiclass:
            return _Ranking(self.y[None] == 1, self.scores.swapaxes(1, 2))
        present = np.unique(self.y).astype(int)
        scores = self.log_probabilities if self.calibrated else self.scores
        return _Ranking(self.y == present[:, None], scores.swapaxes(1, 2).take(present, axis=1))

    def measure(self, name: str, influence: bool) -> Measured:
        if name in TREE:
            terms, weights = self.scores[..., WORD_SCORES.index(name)], word_weights(name, self.scores)
            mean = (weights * terms).sum(axis=-1)
            return np.where(weights.any(axis=-1), mean, np.nan), weights * (terms - mean[:, None])
        if (name in (*RANKING, "r2") and np.ptp(self.y) == 0) or (name == "log_loss" and not self.calibrated):
            return np.full(len(self.scores), np.nan), 0
        if name in RANKING:
            method = partial(self.ranking.recall, RECALLS[name]) if name in RECALLS else getattr(self.ranking, name)
            value, ranked = method(influence)
            return value.mean(axis=-1), self.ranking.unsorted_mean(np.asarray(ranked)) if influence else 0
        terms = self._terms(name)
        mean = terms.mean(axis=-1)
        if name != "r2":
            return mean, (terms - mean[:, None]) / len(self.y)
        spread = (self.y - self.y.mean(dtype=np.float64)) ** 2
        unexplained = mean / spread.mean()
        return 1 - unexplained, (unexplained[:, None] * spread - terms) / spread.sum()

    def _terms(self, name: str) -> np.ndarray:
        """What a metric that is a mean over examples averages."""
        if self.multiclass:
            if name == "accuracy":
                return self.scores.argmax(axis=-1) == self.y
            return -self.log_probabilities[:, np.arange(len(self.y)), self.y.astype(int)]
        scores = self.scores[..., 0].astype(np.float64)
        if name == "accuracy":
            return (scores > 0) == self.y
        if name == "log_loss":
            wrong = scores * (1 - 2 * self.y)
            return np.maximum(wrong, 0) + np.log1p(np.exp(-np.abs(wrong)))
        return np.abs(scores - self.y) if name == "mae" else (scores - self.y) ** 2


class _Ranking:
    """Examples sorted from the highest score down, once for all ranking metrics.

    For each positive, `above` counts the examples with a higher score and `through` adds those tied with it;
    `hits_above` and `hits_through` count the positives among them. Each is [probes, positives of all classes], so that
    many classes cost little more than their sorts. A metric gives [probes, classes], and influences in ranked order.
    """

    def __init__(
        self, positive: Bool[np.ndarray, "classes examples"], scores: Float[np.ndarray, "probes classes examples"]
    ):
        probes, classes, n = self.shape = scores.shape
        self.positives = positive.sum(axis=-1)
        self.owner = np.repeat(np.arange(classes), self.positives)
        self.order = np.argsort(-scores, axis=-1)
        starts = n * np.arange(probes * classes).reshape(probes, classes, 1)
        ranked = scores.take(self.order + starts)
        self.constant = ranked[..., 0] == ranked[..., -1]
        # From here on, positions count through the rankings laid end to end.
        self.places = np.flatnonzero(positive.take(self.order + starts[:1])).reshape(probes, -1)
        first = np.ones(self.shape, bool)
        first[..., 1:] = ranked[..., 1:] != ranked[..., :-1]
        ties = np.append(np.flatnonzero(first), first.size)
        tie = np.searchsorted(ties, self.places, "right")
        start = starts[:, self.owner, 0]
        self.begin, self.end = ties[tie - 1], ties[tie]
        self.above, self.through = self.begin - start, self.end - start
        earlier, above, through = np.searchsorted(self.places.ravel(), [start, self.begin, self.end])
        self.hits_above, self.hits_through = above - earlier, through - earlier

    def auroc(self, influence: bool) -> Measured:
        negatives = self.shape[-1] - self.positives
        beaten = 1 - (self.above + self.through - self.hits_above - self.hits_through) / 2 / negatives[self.owner]
        value = self._mean(beaten)
        if not influence:
            return value, 0
        # DeLong's placements: the share of the other class that each example is ranked rightly against.
        half = 0.5 / self.positives[self.owner]
        ranked = (1 - value[..., None] - self._sum_below((self.begin, half), (self.end, half))) / negatives[:, None]
        ranked.flat[self.places] = (beaten - value[:, self.owner]) / self.positives[self.owner]
        return value, ranked

    def average_precision(self, influence: bool) -> Measured:
        return self._mean_precision(self.hits_through, self.through, self.end, influence)

    def pr_auc(self, influence: bool) -> Measured:
        """The trapezoid area: the mean of the precisions just after and just before each positive."""
        after = self.average_precision(influence)
        before = self._mean_precision(self.hits_above, self.above, self.begin, influence)
        # Constant scores would be given half the unit square whatever the prevalence.
        return np.where(self.constant, np.nan, (after[0] + before[0]) / 2), (after[1] + before[1]) / 2

    def recall(self, rate: float, influence: bool) -> Measured:
        """At the lowest threshold that lets at most this share of the negatives through."""
        negatives = self.shape[-1] - self.positives
        allowed, passed = false_positives(rate, negatives), self.through - self.hits_through
        caught = passed <= allowed[self.owner]
        value = self._mean(caught)
        if not influence:
            return np.where(allowed, value, np.nan), 0
        # Recall is a step function, so what one more false positive buys is taken from the neighbouring steps.
        reach = np.ceil(np.sqrt(allowed + 1))
        fewer, more = np.maximum(allowed - reach, 0), allowed + reach
        slope = self._mean((passed > fewer[self.owner]) & (passed <= more[self.owner])) / (more - fewer)
        negative = np.ones(self.shape, bool)
        negative.flat[self.places] = False
        above = negative.cumsum(axis=-1) <= allowed[:, None] + 1
        # On new negatives the threshold lets this share through: up to twice the rate, and as much less certain.
        share = ((allowed + 1) / negatives)[:, None]
        ranked = slope[..., None] * (share - above) * share / rate
        ranked.flat[self.places] = (caught - value[:, self.owner]) / self.positives[self.owner]
        return np.where(allowed, value, np.nan), ranked

    def unsorted_mean(self, ranked: np.ndarray) -> Float[np.ndarray, "probes examples"]:
        probes, classes, n = self.shape
        examples = self.order + n * np.arange(probes)[:, None, None]
        return np.bincount(examples.ravel(), ranked.ravel()).reshape(probes, n) / classes

    def _mean_precision(self, hits: np.ndarray, count: np.ndarray, reach: np.ndarray, influence: bool) -> Measured:
        """Mean of hits / count over positives. Each one's count is of the examples before its position `reach`."""
        precision = np.divide(hits, count, out=np.ones(hits.shape), where=count > 0)
        value = self._mean(precision)
        if not influence:
            return value, 0
        share = (count > 0) / np.maximum(count, 1)
        ranked = -self._sum_below((reach, share * precision))
        ranked.flat[self.places] += precision - value[:, self.owner] + self._sum_below((reach, share)).flat[self.places]
        return value, ranked / self.positives[:, None]

    def _mean(self, terms: np.ndarray) -> Float[np.ndarray, "probes classes"]:
        return np.add.reduceat(terms, np.cumsum(self.positives) - self.positives, axis=1) / self.positives

    def _sum_below(self, *parts: tuple[np.ndarray, np.ndarray]) -> Float[np.ndarray, "probes classes examples"]:
        """For each example, the sum of the positives' terms whose reach lies beyond it. A part is (reach, terms)."""
        steps = np.zeros(self.shape)
        for reach, terms in parts:
            inside = reach > self.begin - self.above
            np.add.at(steps.reshape(-1), reach[inside] - 1, np.broadcast_to(terms, reach.shape)[inside])
        return np.cumsum(steps[..., ::-1], axis=-1)[..., ::-1]
