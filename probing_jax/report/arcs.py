"""A few held-out sentences as drawings: the true arcs above the words, and the predicted ones below."""

import itertools
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from probing_jax.report.words import plain, titles
from probing_jax.scores.records import Evaluation, Run
from probing_jax.solvers.parsing import UNCOUNTED, WORD_SCORES
from probing_jax.stats.estimates import Side
from probing_jax.stats.selection import best, best_layer

_SENTENCES, _EVALUATIONS = 5, 4
_LENGTHS = range(6, 19)  # Long enough to show something, and short enough for a page.
_LETTER, _GAP, _LINE, _STOREY = 8, 12, 20, 11  # Pixels.

Edges = set[tuple[int, int]]


class Drawing(NamedTuple):
    """`words` have the x of their middles. `arcs` are SVG paths, and whether both trees have them."""

    about: str
    width: int
    height: int
    baseline: int
    words: list[tuple[int, str]]
    arcs: list[tuple[str, bool]]


def parsed_sentences(run: Run) -> Iterator[tuple[str, list[Drawing]]]:
    """A title and drawings for each evaluation's best distance probe, at the layers that were chosen without them."""
    parsers = {e: [probe for probe, scores in e.probes.items() if scores.metric == "uuas"] for e in run.real}
    for e, title in titles([e for e in run.real if parsers[e] and e.texts][:_EVALUATIONS]).items():
        probe = max(parsers[e], key=lambda probe: np.nan_to_num(best_layer(e, probe).score))
        scores = dict(zip(WORD_SCORES, best(Side(e, probe)).e.probes[probe].logits[0, 0].T, strict=True))
        yield f"{title}, {probe} probe", [_drawing(e, rows, scores) for rows in _chosen(scores)]


def _chosen(scores: dict[str, np.ndarray]) -> list[np.ndarray]:
    """The rows of sentences at even steps of the ranking by their share of edges found."""
    lengths, found = np.nan_to_num(scores["length"], nan=1).astype(int), scores["uuas"]
    bounds = [0]
    while bounds[-1] < len(lengths):
        bounds.append(bounds[-1] + lengths[bounds[-1]])
    sentences = [np.arange(*pair) for pair in itertools.pairwise(bounds) if (found[slice(*pair)] > UNCOUNTED).any()]
    sentences = [rows for rows in sentences if len(rows) in _LENGTHS] or sentences
    sentences.sort(key=lambda rows: -found[rows][found[rows] > UNCOUNTED].mean())
    return [sentences[i] for i in np.unique(np.linspace(0, len(sentences) - 1, _SENTENCES, dtype=int)) if sentences]


def _drawing(e: Evaluation, rows: np.ndarray, scores: dict[str, np.ndarray]) -> Drawing:
    counted = np.flatnonzero(scores["uuas"][rows] > UNCOUNTED).tolist()
    true = _edges(counted, np.arange(len(rows)) + e.labels[rows, 0])
    linked = {word for edge in true for word in edge}
    predicted = _edges([word for word in linked if scores["prediction"][rows[word]]], scores["prediction"][rows] - 1)

    words = [plain((e.texts or ())[row].partition("⟦")[2].rpartition("⟧")[0], 24) for row in rows]
    sizes = np.array([_GAP + _LETTER * sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in w) for w in words])
    middles = (np.cumsum(sizes) - sizes // 2).tolist()
    above, below = _storeys(true), _storeys(predicted)
    top = _STOREY * max(above.values()) + 2
    arcs = [(_arc(middles, edge, top, -storey), edge in predicted) for edge, storey in above.items()]
    arcs += [(_arc(middles, edge, top + _LINE, storey), edge in true) for edge, storey in below.items()]
    about = f"From row {e.rows[rows[0]]}: {len(true & predicted)} of {len(true)} edges found."
    height = top + _LINE + _STOREY * max(below.values(), default=0) + 2
    return Drawing(about, int(sizes.sum()), height, top + _LINE - 6, list(zip(middles, words, strict=True)), arcs)


def _edges(words: Sequence[int], heads: np.ndarray) -> Edges:
    return {(min(word, int(heads[word])), max(word, int(heads[word]))) for word in words}


def _storeys(edges: Edges) -> dict[tuple[int, int], int]:
    """Each arc stands one higher than those within it."""
    storeys: dict[tuple[int, int], int] = {}
    for start, end in sorted(edges, key=lambda edge: (edge[1] - edge[0], edge)):
        storeys[start, end] = 1 + max((own for (a, b), own in storeys.items() if start <= a and b <= end), default=0)
    return storeys


def _arc(middles: Sequence[int], edge: tuple[int, int], y: int, storey: int) -> str:
    left, right = middles[edge[0]] + 2, middles[edge[1]] - 2
    pull = y + storey * _STOREY * 4 // 3  # A cubic curve rises three quarters of the way to its control points.
    return f"M{left} {y} C{left} {pull} {right} {pull} {right} {y}"
