"""Whether new activations lie outside those that a probe was trained on: a nearest-neighbour test of novelty.

A test of equal distributions would also fire where only the balance of the classes has changed, as it has in all real
traffic. This one asks only whether new examples have training examples near them.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import scipy
from jaxtyping import Float, Int

_ROWS, _DIMENSIONS = 256, 128
_NEIGHBOURS = 3
_FAR = 0.05  # The share of training examples that count as far from the others.
_TOLERATED = 0.15  # One class alone may have twice that share, or more.
_ALPHA = 0.01
_FEWEST_GROUPS = 5


class Shift(NamedTuple):
    """The share of new groups of examples that are far from the training set, and whether that is too many."""

    outside: float
    is_shifted: bool


class Sketch(NamedTuple):
    """A sample of training rows, standardised and randomly projected (a count sketch), with their groups."""

    centre: Float[np.ndarray, "layers width"]
    scale: Float[np.ndarray, "layers width"]
    points: Float[np.ndarray, "rows dimensions"]
    groups: Int[np.ndarray, " rows"]

    @classmethod
    def of(cls, values: Float[np.ndarray, "rows width"], layer: int, groups: Int[np.ndarray, " rows"]) -> Self:
        """Of one layer. The same rows at several layers are `joined`."""
        centre = values.mean(0, dtype=float)
        variance = values.var(0, dtype=float)
        # The floor keeps a feature that is nearly constant in the sample from deciding every distance.
        floor = np.median(variance[variance > 0]) if variance.any() else 1.0
        scale = np.sqrt(variance + floor)
        points = _projected((values - centre) / scale, layer)
        return cls(centre[None], scale[None], points.astype(np.float16), groups)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Each layer has its own projection, so their sum is a projection of the layers side by side."""
        centre = np.concatenate([part.centre for part in parts])
        scale = np.concatenate([part.scale for part in parts])
        return cls(centre, scale, np.sum([part.points for part in parts], axis=0), parts[0].groups)

    def judge(
        self, values: Float[np.ndarray, "examples layers width"], layers: Sequence[int], groups: np.ndarray
    ) -> Shift | None:
        """An example is far if its nearest training rows are further away than those of 95% of the training rows.

        Under no shift, the number of far groups is at most beta-binomial: the 95% point is itself an estimate. None if
        the training set has too few groups to say how far apart they lie.
        """
        if (known := len(np.unique(self.groups))) < _FEWEST_GROUPS:
            return None
        among = scipy.spatial.distance.cdist(self.points, self.points)
        among[self.groups[:, None] == self.groups] = np.inf
        limit = np.quantile(_to_neighbours(among), 1 - _FAR, method="weibull")
        standardised = (values - self.centre) / self.scale
        points = sum(_projected(standardised[:, i], layer) for i, layer in enumerate(layers))
        # The margin is for rounding, where rows repeat and the limit is zero.
        is_far = _to_neighbours(scipy.spatial.distance.cdist(points, self.points)) > limit + 0.1
        shares = pd.Series(is_far).groupby(groups).mean()
        beyond = max(_FAR * (known + 1), 1)
        null = scipy.stats.betabinom(len(shares), beyond, known + 1 - beyond)
        is_significant = null.sf(np.floor(shares.sum()) - 1) < _ALPHA
        return Shift(float(shares.mean()), bool(is_significant and shares.mean() > _TOLERATED))


def sampled_rows(groups: Int[np.ndarray, " examples"]) -> Int[np.ndarray, " rows"]:
    """The positions to sketch: at random, from as many groups as there are."""
    order = np.random.default_rng(0).permutation(len(groups))
    turn = pd.Series(order).groupby(groups[order]).cumcount().to_numpy()
    return np.sort(order[np.argsort(turn, kind="stable")[:_ROWS]])


def _projected(values: Float[np.ndarray, "rows width"], layer: int) -> Float[np.ndarray, "rows dimensions"]:
    rows, width = values.shape
    dimensions = min(width, _DIMENSIONS)
    # Stored sketches depend on these signs, and NumPy promises only this generator's stream.
    signs = np.random.RandomState(layer).choice([-1, 1], width)
    padded = np.pad(values * signs, ((0, 0), (0, -width % dimensions)))
    return padded.reshape(rows, -1, dimensions).sum(1)


def _to_neighbours(distances: Float[np.ndarray, "examples rows"]) -> Float[np.ndarray, " examples"]:
    return np.partition(distances, _NEIGHBOURS - 1)[:, :_NEIGHBOURS].mean(1)
