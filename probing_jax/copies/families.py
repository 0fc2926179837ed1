"""Near-copies: families of examples whose vectors point nearly the same way."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from probing_jax.copies.neighbours import Edges

Ids: TypeAlias = Int[np.ndarray, " examples"]
"""Examples with the same id are in one set."""
UnitVectors: TypeAlias = Float[np.ndarray, "examples width"] | sparse.csr_array
"""Of unit length, or zero."""
Allowed: TypeAlias = Callable[[Ids], Bool[np.ndarray, " ids"]]
"""Which of these sets may be kept together."""

_THRESHOLDS = 8
_SLACK = 1.4  # How much further apart, in 1 - cosine, a family's members may lie on average than its neighbours.


def families(vectors: UnitVectors, edges: Edges, cosine: float, allowed: Allowed) -> Ids:
    """Single-linkage clusters that are no chains.

    Neighbours that are more alike than `cosine` are joined. A cluster is a family if its members are also alike on
    average, and it is `allowed`. Any other is tried again at a stricter threshold.
    """
    count = vectors.shape[0]
    ids = np.arange(count)
    settled = np.zeros(count, bool)
    for threshold in np.linspace(cosine, 1, _THRESHOLDS, endpoint=False):
        edges = edges.where((edges.cosine > threshold) & ~settled[edges.first])
        if not len(edges.first):
            break
        clusters = edges.clusters(count)
        is_family = (1 - _mean_cosine(vectors, clusters) < _SLACK * (1 - cosine)) & allowed(clusters)
        members = is_family[clusters]
        ids[members] = ids.max() + 1 + clusters[members]
        settled |= members
    return ids


def _mean_cosine(vectors: UnitVectors, clusters: Ids) -> Float[np.ndarray, " clusters"]:
    """Over all pairs of each cluster, from the length of its sum. Zero for a single example."""
    sizes = np.bincount(clusters)
    membership = sparse.csr_array((np.ones(len(clusters), np.float32), (clusters, np.arange(len(clusters)))))
    sums = membership @ vectors
    return ((sums * sums).sum(axis=1) - sizes) / np.maximum(sizes * (sizes - 1), 1) * (sizes > 1)
