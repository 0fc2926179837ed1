"""Nearest neighbours among many points, and the clusters that they form."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse
from scipy.sparse.csgraph import connected_components

_NEIGHBOURS = 16
_EXACT_UP_TO = 10_000  # Points. More are divided into cells by k-means, and compared only within those.
_CELL_SIZE = 500
_CELLS_PER_POINT = 3  # So that two neighbours on either side of a border still meet.


class Edges(NamedTuple):
    """Pairs of neighbouring points, and how far apart each pair is."""

    first: Int[np.ndarray, " edges"]
    second: Int[np.ndarray, " edges"]
    distance: Float[np.ndarray, " edges"]

    def where(self, mask: np.ndarray) -> "Edges":
        return Edges(*(values[mask] for values in self))

    def clusters(self, points: int) -> Int[np.ndarray, " points"]:
        """An id for each point, shared by those that a path of edges joins."""
        graph = sparse.coo_array((np.ones(len(self.first), bool), (self.first, self.second)), shape=(points, points))
        return connected_components(graph, directed=False)[1].astype(np.int64)


def nearest_neighbours(points: Float[np.ndarray, "points width"], within: float) -> Edges:
    """Joins each point to its nearest few, as far as they lie `within` this Euclidean distance."""
    from sklearn.neighbors import NearestNeighbors

    found = [Edges(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    for members in _cells(points):
        if len(members) < 2:
            continue
        search = NearestNeighbors(n_neighbors=min(_NEIGHBOURS, len(members) - 1), algorithm="brute")
        distance, index = search.fit(points[members]).kneighbors()
        near = distance < within
        found.append(Edges(members[np.nonzero(near)[0]], members[index[near]], distance[near]))
    return Edges(*map(np.concatenate, zip(*found, strict=True)))


def _cells(points: np.ndarray) -> Iterator[Int[np.ndarray, " members"]]:
    """Overlapping sets of points that lie near each other."""
    from sklearn.cluster import KMeans
    from sklearn.neighbors import NearestNeighbors

    if len(points) <= _EXACT_UP_TO:
        yield np.arange(len(points))
        return
    count = len(points) // _CELL_SIZE
    # By direction, since among raw points the centres nearest to the origin would draw most of them.
    directions = points / np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-30)
    sample = directions[np.random.default_rng(0).choice(len(points), 20 * count, replace=False)]
    centres = KMeans(count, init="random", n_init=1, max_iter=5, random_state=0).fit(sample).cluster_centers_
    centres /= np.maximum(np.linalg.norm(centres, axis=1, keepdims=True), 1e-30)
    search = NearestNeighbors(n_neighbors=_CELLS_PER_POINT, algorithm="brute").fit(centres)
    cells = search.kneighbors(directions, return_distance=False).ravel()
    order = np.argsort(cells, kind="stable")
    for members in np.split(order // _CELLS_PER_POINT, np.flatnonzero(np.diff(cells[order])) + 1):
        yield from np.array_split(members, -(-len(members) // _EXACT_UP_TO))
