"""A layer along a few directions, without reading all of it into memory."""

import numpy as np
from jaxtyping import Float

from probing_jax.activations.layers import Activations, Place
from probing_jax.data.dataset import Rows


class Sample:
    """Some rows of a place, standardised so that no massive dimension is all that they show."""

    def __init__(self, x: Activations, place: Place, rows: Rows, most: int = 4000) -> None:
        self._slab = x.slab(*place)
        values = self._slab.read(rows[:: -(-len(rows) // most)], less_origin=True)
        self._mean, self._spread = values.mean(0, dtype=float).astype(np.float32), values.std(0, dtype=float)
        self._spread[self._spread < 1e-6 * np.abs(self._mean) + 1e-30] = np.inf
        self.values = ((values - self._mean) / self._spread).astype(np.float32)

    def project(self, rows: Rows, axes: Float[np.ndarray, "width axes"]) -> Float[np.ndarray, "rows axes"]:
        """Any rows of the place, standardised alike."""
        scaled = (axes / self._spread[:, None]).astype(np.float32)
        return np.concatenate([(block - self._mean) @ scaled for block in self._slab.blocks(rows, less_origin=True)])
