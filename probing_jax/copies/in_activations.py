"""Identical rows and near-copies among activations."""

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import special
from scipy.spatial import KDTree

from probing_jax.activations.layers import Activations
from probing_jax.copies.families import Allowed, Ids, families
from probing_jax.copies.neighbours import Edges, nearest_neighbours

_PLACES = 4  # Layers or heads that are read, from the first to the last.
_WIDTH, _TREE_WIDTH = 96, 8
_CLIP = 4  # Standard deviations. A single huge cell must not make two rows alike.
_ROUNDING = 1e-3  # Of a row's distance from the centre: what another batch size can change in float32.
_BY_CHANCE = 0.02  # How many pairs of independent rows are expected to pass for copies.
_LEAST_COSINE = 0.8


class Sketch:
    """A short random projection of each example's standardised activations, over a few layers."""

    def __init__(self, x: Activations) -> None:
        rng = np.random.default_rng(0)
        chosen = np.unique(np.linspace(0, len(x.places) - 1, _PLACES).round().astype(int))
        total_width = len(chosen) * x.width
        axes = rng.normal(size=(total_width, _WIDTH)) if total_width > _WIDTH else _rotation(total_width, rng)
        self._points = np.zeros((x.examples, axes.shape[1]), np.float32)
        self._unclipped = np.zeros((x.examples, min(axes.shape[1], _TREE_WIDTH)))
        self._sparse = True
        with np.errstate(invalid="ignore", over="ignore"):
            for index, own_axes in zip(chosen, np.split(axes, len(chosen)), strict=True):
                self._add(x, index, own_axes)

    def identical(self) -> Ids:
        """Rows that are equal up to rounding."""
        distinct, ids = np.unique(self._unclipped, axis=0, return_inverse=True)
        # In few dimensions, independent rows come very close by chance.
        dimensions = min(_dimensions(_spectrum(self._points)[0]), _TREE_WIDTH)
        tolerance = min(_ROUNDING, (_BY_CHANCE / len(distinct) ** 2) ** (1 / dimensions))
        radius = tolerance * np.median(np.linalg.norm(distinct, axis=1))
        distance, index = KDTree(distinct).query(distinct, k=4, distance_upper_bound=radius)
        near = np.isfinite(distance)
        return Edges(np.nonzero(near)[0], index[near], np.ones(near.sum())).clusters(len(distinct))[ids.ravel()]

    def similar(self, rows: np.ndarray, classes: Ids, allowed: Allowed) -> Ids:
        """Families among these rows, whose directions agree more than those of any two independent rows would.

        Directions are taken from the mean of each row's class, since a tight class is a concept and no family.
        """
        points = self._points[rows]
        points -= pd.DataFrame(points).groupby(classes).transform("mean").to_numpy()
        variances, components = _spectrum(points)
        # Partial whitening, or a few large directions would make many examples alike.
        ceiling = variances[min(len(variances) // 4, 16)]
        dimensions = _dimensions(np.minimum(variances, ceiling))
        # Sparse rows are alike whenever one feature is active in both, and that may be the concept.
        if self._sparse or dimensions < 4 or len(rows) < 2:
            return np.arange(len(rows))
        shrink = np.sqrt(ceiling / np.maximum(variances, ceiling))
        vectors = _unit(points @ (components * shrink).astype(np.float32))
        share = min(2 * _BY_CHANCE / len(rows) ** 2, 0.5)
        by_chance = 1 - 2 * special.betaincinv((dimensions - 1) / 2, (dimensions - 1) / 2, share)
        cosine = max(by_chance, _LEAST_COSINE)
        return families(vectors, nearest_neighbours(vectors, cosine), cosine, allowed)

    def _add(self, x: Activations, index: int, axes: Float[np.ndarray, "width axes"]) -> None:
        slab = x.slab(*x.places[index])
        sample = slab.read(_some(x.examples, 255), less_origin=True)
        centre = np.median(sample, axis=0)
        deviations = np.abs(sample - centre)
        self._sparse &= (deviations == 0).mean() > 0.6
        spread = np.median(deviations, axis=0) * 1.5
        spread = np.where(spread > 0, spread, deviations.max(0))
        inverse = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 1e-5 * np.abs(centre) + 1e-30)
        start = 0
        for block in slab.blocks(less_origin=True):
            rows = slice(start, start := start + len(block))
            block -= centre
            block *= inverse
            # A layer that is not probed may hold NaN.
            self._unclipped[rows] += np.nan_to_num(block @ axes[:, :_TREE_WIDTH], posinf=0, neginf=0)
            self._points[rows] += np.nan_to_num(np.clip(block, -_CLIP, _CLIP, out=block) @ axes.astype(np.float32))


def _some(count: int, most: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(count)[:most])


def _spectrum(points: np.ndarray) -> tuple[Float[np.ndarray, " axes"], Float[np.ndarray, "axes axes"]]:
    """The principal components of the points' directions, the largest first."""
    directions = _unit(points[_some(len(points), 2000)]).astype(float)
    variances, components = np.linalg.eigh(directions.T @ directions)
    return np.maximum(variances[::-1], 1e-12), components[:, ::-1]


def _rotation(width: int, rng: np.random.Generator) -> Float[np.ndarray, "width width"]:
    return np.linalg.qr(rng.normal(size=(width, width)))[0]


def _dimensions(variances: np.ndarray) -> float:
    """The participation ratio: how many directions of equal variance would behave as these do."""
    return float(variances.sum() ** 2 / np.square(variances).sum())


def _unit(points: np.ndarray) -> np.ndarray:
    return points / np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-30)
