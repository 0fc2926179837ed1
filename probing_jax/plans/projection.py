"""The PCA view of the best layer."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse.linalg import svds

from probing_jax.activations.layers import Activations
from probing_jax.scores.records import Projection
from probing_jax.stats.selection import BestLayer

_PCA_ROWS = 4000


def project_best_layer(x: Activations, best: Sequence[BestLayer], rows: np.ndarray) -> Projection | None:
    """The best layer on its first two principal components, standardised so that no massive dimension is both."""
    if min(len(rows), x.width) < 3:
        return None
    layer = max(best, key=lambda each: np.nan_to_num(each.score, nan=-np.inf)).layer
    values = x.read(layer)
    sample = values[rows[:: -(-len(rows) // _PCA_ROWS)]].astype(np.float64)
    mean, spread = sample.mean(0), sample.std(0)
    if not spread.any():
        return None
    spread[spread == 0] = np.inf
    start = np.random.default_rng(0).normal(size=min(sample.shape))
    axes = (svds((sample - mean) / spread, k=2, tol=1e-2, v0=start)[2][::-1] / spread).T
    return Projection(layer, ((values @ axes.astype(np.float32))[rows] - mean @ axes).astype(np.float32))
