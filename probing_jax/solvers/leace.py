"""The eraser of Belrose et al., "LEACE: Perfect linear concept erasure in closed form"."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from probing_jax.backend.linalg import eigh
from probing_jax.solvers.features import Features
from probing_jax.solvers.moments import moments
from probing_jax.solvers.preprocessing import Preprocessing


class Eraser(NamedTuple):
    """Maps x to `x - (x - mean) @ read @ write`."""

    mean: Array  # [width]
    read: Array  # [width, concepts]
    write: Array  # [concepts, width]

    def __call__(self, x: Array) -> Array:
        return x - (x - self.mean[None]) @ self.read @ self.write


def fit_eraser(x: Features, rows: Array, concepts: Array, preprocessing: Preprocessing) -> Eraser:
    """The least change to some rows that leaves them uncorrelated with their concepts.

    With S the covariance of x and C its covariance with the centred concepts, LEACE subtracts
    C (C' S^-1 C)^-1 C' S^-1 (x - mean). S^-1 C is a least-squares fit, given a trace of ridge for singular S; the
    erasure is exact whatever that ridge is.

    Args:
        x: the layer, [examples, width].
        rows: a padded list of its rows.
        concepts: [rows, concepts], centred, and zero for the padding.
        preprocessing: of those rows. Outliers count as they are shrunk, since that is how a probe will see them.
    """
    train = moments(x, rows, (rows < x.shape[0]).astype(jnp.float32), preprocessing)
    scale = preprocessing.scale
    concepts = concepts / jnp.maximum(jnp.linalg.norm(concepts, axis=0, keepdims=True), 1e-30)
    read = train.ridge(concepts, 1e-9 * train.squares + 1e-30) * scale.inverse[:, None]
    covariance = train.features.accumulate(concepts.T) * jnp.where(scale.inverse == 0, 0, 1 / scale.inverse)[None]
    # One-hot classes are linearly dependent, hence the pseudo-inverse.
    overlap = covariance @ read
    values, vectors = eigh((overlap + overlap.T) / 2)
    inverse = jnp.where(values <= 1e-4 * values[-1], 0, 1 / values)
    return Eraser(scale.mean, read, (vectors * inverse[None]) @ vectors.T @ covariance)
