"""Made-up activations whose concept has a known shape, with the dirt that real ones have.

`LINEAR[name](seed)` and `CURVED[name](seed)` give a `World`. All have 1,000 rows of 32 features, so that they share
compiled programs, except for the sparse one, which is wide. "tied layers" has two layers, and the others one.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

ROWS, WIDTH, SPARSE_WIDTH, CLASSES = 1000, 32, 2048, 20


class World(NamedTuple):
    x: np.ndarray  # [layers, rows, width]
    y: np.ndarray  # [rows]
    groups: np.ndarray | None = None


def _latents(rng: Generator) -> np.ndarray:
    return rng.normal(size=(ROWS, WIDTH))


def _rotated(rng: Generator, x: np.ndarray) -> np.ndarray:
    return x @ np.linalg.qr(rng.normal(size=(WIDTH, WIDTH)))[0]


def _line(rng: Generator, z: np.ndarray, noise: float = 1.0) -> np.ndarray:
    """A noisy linear score of the first three latents."""
    return z[:, :3].sum(1) + noise * rng.logistic(size=len(z))


def _some_rows(rng: Generator, share: float) -> np.ndarray:
    return rng.choice(ROWS, round(share * ROWS), replace=False)


def clean(rng: Generator) -> World:
    z = _latents(rng)
    return World(z[None], _line(rng, z) > 0)


def outlier_rows(rng: Generator, factor: float = 100.0) -> World:
    """One row in a hundred is multiplied by `factor`."""
    world = clean(rng)
    world.x[0, _some_rows(rng, 0.01)] *= factor
    return world


def sinks(rng: Generator, share: float = 0.01) -> World:
    """Attention sinks: a few rows have the same massive values in three features, whatever their label."""
    world = clean(rng)
    features = rng.choice(WIDTH, 3, replace=False)
    world.x[0][np.ix_(_some_rows(rng, share), features)] += [3000, -1000, 300]
    return world


def huge_cell(rng: Generator) -> World:
    """One value of 10,000, in a feature that carries the concept."""
    world = clean(rng)
    world.x[0, rng.integers(ROWS), 0] = 1e4
    return world


def heavy_tails(rng: Generator) -> World:
    """Every cell follows Student's t with two degrees of freedom."""
    z = rng.standard_t(2, size=(ROWS, WIDTH))
    return World(z[None], _line(rng, z) > 0)


def heavy_rows(rng: Generator) -> World:
    """The rows' lengths have heavy tails: a multivariate t with two degrees of freedom."""
    z = _latents(rng) / np.sqrt(rng.chisquare(2, size=(ROWS, 1)) / 2)
    return World(z[None], _line(rng, z) > 0)


def copies(rng: Generator) -> World:
    """Every row stands twice, and no groups say so."""
    x, y, _ = clean(rng)
    rows = rng.permutation(ROWS) // 2
    return World(x[:, rows], y[rows])


def grouped(rng: Generator) -> World:
    """Rows in a group of four share half of their variance, and of their label's noise."""
    groups = np.arange(ROWS) // 4
    z = (_latents(rng) + _latents(rng)[groups]) / np.sqrt(2)
    return World(z[None], _line(rng, z, noise=0.7) + rng.normal(size=ROWS)[groups] > 0, groups)


def sparse_features(rng: Generator) -> World:
    """Non-negative, as a sparse autoencoder's are. Most are rarely active, and ten commoner ones carry the concept."""
    rates = np.r_[np.full(10, 0.15), 10 ** rng.uniform(-3, -1.5, SPARSE_WIDTH - 10)]
    x = (rng.random((ROWS, SPARSE_WIDTH)) < rates) * rng.exponential(size=(ROWS, SPARSE_WIDTH))
    score = x[:, :5].sum(1) - x[:, 5:10].sum(1)
    return World(x[None], score + 0.15 * rng.logistic(size=ROWS) > 0)


def uneven_spectrum(rng: Generator) -> World:
    """The concept lies in the weakest of directions whose scales run from 0.003 to 1."""
    z = _latents(rng)
    x = _rotated(rng, z * np.geomspace(0.003, 1, WIDTH))
    return World(x[None], z[:, 0] + 0.3 * rng.logistic(size=ROWS) > 0)


def loud_direction(rng: Generator) -> World:
    """One direction, which does not carry the concept, is 3,000 times as large as the rest."""
    z = _latents(rng)
    return World(_rotated(rng, z * np.r_[np.ones(WIDTH - 1), 3000])[None], _line(rng, z) > 0)


def rare_class(rng: Generator) -> World:
    """One row in twenty is positive."""
    z = _latents(rng)
    score = _line(rng, z)
    return World(z[None], score > np.quantile(score, 0.95))


def many_classes(rng: Generator) -> World:
    y = rng.permutation(ROWS) % CLASSES
    return World((_latents(rng) + 0.5 * rng.normal(size=(CLASSES, WIDTH))[y])[None], y)


def tied_layers(rng: Generator) -> World:
    """Two layers that hold the concept equally well, each with noise of its own."""
    y = rng.permutation(ROWS) % 2
    x = rng.normal(size=(2, ROWS, WIDTH))
    x[:, :, 0] += 1.5 * y
    return World(x, y)


def xor(rng: Generator) -> World:
    z = _latents(rng)
    return World(_rotated(rng, z)[None], z[:, 0] * z[:, 1] > 0)


def ring(rng: Generator) -> World:
    z = _latents(rng)
    return World(_rotated(rng, z)[None], np.square(z[:, :2]).sum(1) > 2 * np.log(2))


def faint_product(rng: Generator) -> World:
    """A linear part, and the product of two directions that are a tenth as large as the others."""
    z = _latents(rng)
    x = _rotated(rng, z * np.r_[1, 0.1, 0.1, np.ones(WIDTH - 3)])
    return World(x[None], z[:, 0] + 2 * z[:, 1] * z[:, 2] > 0)


def xor_with_outliers(rng: Generator) -> World:
    world = xor(rng)
    world.x[0, _some_rows(rng, 0.01)] *= 1e4
    return world


def xor_with_massive_feature(rng: Generator) -> World:
    world = xor(rng)
    world.x[...] += 100
    world.x[..., 3] *= 5000
    return world


def _seeded(draw: Callable[[Generator], World]) -> Callable[[int], World]:
    def world(seed: int) -> World:
        x, y, groups = draw(np.random.default_rng(seed))
        return World(x.astype(np.float32), y.astype(int), groups)

    return world


LINEAR = {
    "clean": _seeded(clean),
    "outlier rows": _seeded(outlier_rows),
    "extreme outlier rows": _seeded(partial(outlier_rows, factor=1e4)),
    "sinks": _seeded(sinks),
    "many sinks": _seeded(partial(sinks, share=0.05)),
    "huge cell": _seeded(huge_cell),
    "heavy tails": _seeded(heavy_tails),
    "heavy rows": _seeded(heavy_rows),
    "copies": _seeded(copies),
    "groups": _seeded(grouped),
    "sparse features": _seeded(sparse_features),
    "uneven spectrum": _seeded(uneven_spectrum),
    "loud direction": _seeded(loud_direction),
    "rare class": _seeded(rare_class),
    "many classes": _seeded(many_classes),
    "tied layers": _seeded(tied_layers),
}
CURVED = {
    "xor": _seeded(xor),
    "ring": _seeded(ring),
    "faint product": _seeded(faint_product),
    "xor with outliers": _seeded(xor_with_outliers),
    "xor with a massive feature": _seeded(xor_with_massive_feature),
}
