"""Nearest neighbours among many unit vectors, and the clusters that they form."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse
from scipy.sparse.csgraph import connected_components

_NEIGHBOURS = 16
_EXACT_UP_TO = 10_000  # Points. More are divided into cells by k-means, and compared only within those.
_CELL_SIZE = 500
_AT_ONCE = 256  # Points whose cosines with all others are held.
_CELLS_PER_POINT = 3  # So that two neighbours on either side of a border still meet.


class Edges(NamedTuple):
    """Pairs of neighbouring points, and the cosine of each pair."""

    first: Int[np.ndarray, " edges"]
    second: Int[np.ndarray, " edges"]
    cosine: Float[np.ndarray, " edges"]

    def where(self, mask: np.ndarray) -> "Edges":
        return Edges(*(values[mask] for values in self))

    def clusters(self, points: int) -> Int[np.ndarray, " points"]:
        """An id for each point, shared by those that a path of edges joins."""
        graph = sparse.coo_array((np.ones(len(self.first), bool), (self.first, self.second)), shape=(points, points))
        return connected_components(graph, directed=False)[1].astype(np.int64)


def nearest_neighbours(points: Float[np.ndarray, "points width"], cosine: float) -> Edges:
    """Joins each point to its nearest few, as far as they are more alike than `cosine`."""
    found = [Edges(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    for members in _cells(points):
        cell = points[members]
        count = min(_NEIGHBOURS, len(cell))
        for start in range(0, len(cell), _AT_ONCE):
            cosines = cell[start : start + _AT_ONCE] @ cell.T
            np.fill_diagonal(cosines[:, start:], -1)
            rows = np.flatnonzero(cosines.max(1) > cosine)
            first = rows.repeat(count)
            second = np.argpartition(cosines[rows], -count)[:, -count:].ravel()
            edges = Edges(members[start + first], members[second], cosines[first, second])
            found.append(edges.where(edges.cosine > cosine))
    return Edges(*map(np.concatenate, zip(*found, strict=True)))


def _cells(points: np.ndarray) -> Iterator[Int[np.ndarray, " members"]]:
    """Overlapping sets of points that lie near each other."""
    if len(points) <= _EXACT_UP_TO:
        yield np.arange(len(points))
        return
    from sklearn.cluster import KMeans
    from sklearn.neighbors import NearestNeighbors

    count = len(points) // _CELL_SIZE
    sample = points[np.random.default_rng(0).choice(len(points), 20 * count, replace=False)]
    centres = KMeans(count, init="random", n_init=1, max_iter=5, random_state=0).fit(sample).cluster_centers_
    centres /= np.maximum(np.linalg.norm(centres, axis=1, keepdims=True), 1e-30)
    search = NearestNeighbors(n_neighbors=_CELLS_PER_POINT, algorithm="brute").fit(centres)
    cells = search.kneighbors(points, return_distance=False).ravel()
    order = np.argsort(cells, kind="stable")
    for members in np.split(order // _CELLS_PER_POINT, np.flatnonzero(np.diff(cells[order])) + 1):
        yield from np.array_split(members, -(-len(members) // _EXACT_UP_TO))
