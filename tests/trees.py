"""Random treebanks, and their measures by SciPy, one sentence at a time."""

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import minimum_spanning_tree, shortest_path
from scipy.stats import spearmanr

WORDS = ["the", "dog", "saw", "a", "cat", "in", "red", "house"]


def random_heads(rng, length):
    order, heads = rng.permutation(length), np.zeros(length, int)
    for i, word in enumerate(order[1:], 1):
        heads[word] = order[rng.integers(i)] + 1
    return heads


def treebank(count, longest=9, seed=0):
    """Records with tokens, head and upos. Some leaves are punctuation."""
    rng, records = np.random.default_rng(seed), []
    for i in range(count):
        heads = random_heads(rng, rng.integers(1, longest + 1))
        marks = (heads > 0) & ~np.isin(np.arange(1, len(heads) + 1), heads) & (rng.random(len(heads)) < 0.25)
        tokens = np.where(marks, ",", [f"{word}{i}" for word in rng.choice(WORDS, len(heads))])
        records.append(
            {"tokens": tokens.tolist(), "head": heads.tolist(), "upos": np.where(marks, "PUNCT", "X").tolist()}
        )
    return records


def conllu(records):
    lines = []
    for record in records:
        for i, (word, head, tag) in enumerate(zip(record["tokens"], record["head"], record["upos"], strict=True), 1):
            lines.append(f"{i}\t{word}\t_\t{tag}\t_\t_\t{head}\t{'left' if head < i else 'right'}\t_\t_")
        lines.append("")
    return "\n".join(lines) + "\n"


def tree_distances(heads):
    edges = np.arange(1, len(heads) + 1) == np.array(heads)[:, None]
    return shortest_path(edges.astype(float), directed=False)


def embedded(records, width=16, seed=0):
    """[words, width], in which a linear map gives every tree's distances and depths exactly."""
    rows = []
    for record in records:
        distances = tree_distances(record["head"])
        depths = distances[np.argmin(record["head"])]
        on_path = (depths[None] + distances == depths[:, None]) & (depths > 0)[None]
        rows.append(np.pad(on_path, ((0, 0), (0, width - len(depths)))))
    return np.concatenate(rows) @ np.random.default_rng(seed).normal(size=(width, width))


def _edges(distances):
    """SciPy reads a zero as no edge, and adding a constant changes no tree."""
    return {frozenset(edge) for edge in zip(*minimum_spanning_tree(distances + 1).nonzero(), strict=True)}


def measures(records, predictions):
    """From each sentence's distances [words, words] or depths [words], as Hewitt and Manning measure them."""
    hits, correlations = [], []
    for record, predicted in zip(records, predictions, strict=True):
        true, root = tree_distances(record["head"]), np.argmin(record["head"])
        words = np.flatnonzero(np.array(record["upos"]) != "PUNCT")
        if predicted.ndim == 2:
            found = _edges(predicted[np.ix_(words, words)])
            hits += [edge in found for edge in _edges(true[np.ix_(words, words)])]
        else:
            hits.append(words[predicted[words].argmin()] == root)
        if 5 <= len(true) <= 50:
            rows = zip(predicted, true, strict=True) if predicted.ndim == 2 else [(predicted, true[root])]
            correlations += [(len(true), spearmanr(*pair).statistic) for pair in rows]
    return np.mean(hits), pd.DataFrame(correlations).groupby(0)[1].mean().mean()


def by_sentence(records, rows):
    return np.split(rows, np.cumsum([len(record["head"]) for record in records])[:-1])
