"""Reading trees off a structural probe's projections, and scoring them, in NumPy.

The measures are those of Hewitt and Manning, "A Structural Probe for Finding Syntax in Word Representations".
"""

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from probing_jax.data.trees import Trees, ancestors, by_length

WORD_SCORES = ("prediction", "uuas", "root_accuracy", "spearman", "length", "chance")
"""What stands in the place of a word's logits. Every metric is a weighted mean of one of these.

The prediction is a head or a depth. `uuas` is 1 if the edge above the word was found, and `root_accuracy` if the word
is the root and was taken for it. Both are 0 for a miss and `UNCOUNTED` elsewhere. `chance` is what a guess would get.
"""
UNCOUNTED = -1
_SPEARMAN_LENGTHS = range(5, 51)


def squared_distances(
    points: Float[np.ndarray, "*sentences words rank"],
) -> Float[np.ndarray, "*sentences words words"]:
    products = points @ points.swapaxes(-1, -2)
    norms = products.diagonal(axis1=-2, axis2=-1)
    return np.maximum(norms[..., None] + norms[..., None, :] - 2 * products, 0)


def spanning_heads(
    distances: Float[np.ndarray, "sentences words words"],
    punctuation: Bool[np.ndarray, "sentences words"],
    root: Int[np.ndarray, " sentences"] | None = None,
) -> Int[np.ndarray, "sentences words"]:
    """The minimum spanning trees by Prim's algorithm, as heads that count from 1.

    Punctuation takes no part, and hangs from its nearest word. Distances say nothing of an edge's direction, so
    without a `root` it is the word that is nearest to all others.
    """
    every = np.arange(len(distances))
    if root is None:
        root = np.where(punctuation, np.inf, (distances * ~punctuation[:, None]).sum(2)).argmin(1)
    waiting = np.arange(punctuation.shape[1]) != root[:, None]
    nearest = distances[every, root]
    heads = waiting * (root[:, None] + 1)
    for _ in range(punctuation.shape[1] - 1):
        joinable = waiting & ~punctuation
        word = np.where(joinable, nearest, np.inf).argmin(1)
        joins = joinable[every, word]
        waiting[every, word] &= ~joins
        nearer = waiting & joins[:, None] & (distances[every, word] < nearest)
        nearest = np.where(nearer, distances[every, word], nearest)
        heads = np.where(nearer, word[:, None] + 1, heads)
    return heads


def word_scores(metric: str, points: Float[np.ndarray, "words rank"], trees: Trees) -> Float[np.ndarray, "words 6"]:
    """The `WORD_SCORES` of whole sentences: from their distances if `metric` is "uuas", and else from their norms."""
    scores = np.full((len(points), len(WORD_SCORES)), UNCOUNTED, np.float32)
    for rows in by_length(trees.ids):
        score = _by_distances if metric == "uuas" else _by_depths
        paths = ancestors(trees.heads[rows]).astype(np.float64)
        found = score(points[rows].astype(np.float64), paths, trees.punctuation[rows])
        for name, values in {**found, "length": rows.shape[1]}.items():
            scores[rows, WORD_SCORES.index(name)] = values
    return scores


def word_weights(metric: str, scores: Float[np.ndarray, "*probes words 6"]) -> Float[np.ndarray, "*probes words"]:
    """Each word's share in a metric, or zeros where none counts. In Spearman's, every sentence length counts alike."""
    if metric == "spearman":
        lengths = scores[..., WORD_SCORES.index("length")].reshape(-1, scores.shape[-2]).max(0).astype(int)
        weights = np.broadcast_to(
            np.isin(lengths, _SPEARMAN_LENGTHS) / np.bincount(lengths)[lengths], scores.shape[:-1]
        )
    else:
        weights = scores[..., WORD_SCORES.index(metric)] != UNCOUNTED
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1)


def _by_distances(points: np.ndarray, paths: np.ndarray, punctuation: np.ndarray) -> dict[str, np.ndarray]:
    predicted, true = squared_distances(points), squared_distances(paths)
    heads = spanning_heads(predicted, punctuation)
    true_heads = spanning_heads(true, punctuation, _shallowest(paths.sum(2), punctuation))
    reversed_edge = np.take_along_axis(heads, true_heads - 1, axis=1) == np.arange(1, heads.shape[1] + 1)
    return {
        "prediction": heads,
        "uuas": np.where(punctuation | (true_heads == 0), UNCOUNTED, (heads == true_heads) | reversed_edge),
        "spearman": _rank_correlation(predicted, true),
        "chance": 2 / np.maximum((~punctuation).sum(1, keepdims=True), 2),  # The share of all pairs that are edges.
    }


def _by_depths(points: np.ndarray, paths: np.ndarray, punctuation: np.ndarray) -> dict[str, np.ndarray]:
    predicted, true = np.square(points).sum(2), paths.sum(2)
    taken = np.arange(true.shape[1]) == _shallowest(predicted, punctuation)[:, None]
    words = (~punctuation).sum(1, keepdims=True)
    return {
        "prediction": predicted,
        "root_accuracy": np.where((true == 0) & (words > 0), taken, UNCOUNTED),
        "spearman": _rank_correlation(predicted, true)[:, None],
        "chance": 1 / np.maximum(words, 1),
    }


def _shallowest(depths: np.ndarray, punctuation: np.ndarray) -> Int[np.ndarray, " sentences"]:
    return np.where(punctuation, np.inf, depths).argmin(1)


def _rank_correlation(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Spearman's, along the last axis. It is zero for a constant."""
    a, b = (scipy.stats.rankdata(each, axis=-1) - (each.shape[-1] + 1) / 2 for each in (a, b))
    return (a * b).sum(-1) / np.maximum(np.sqrt(np.square(a).sum(-1) * np.square(b).sum(-1)), 1e-9)
