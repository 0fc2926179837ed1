"""Copies among images or clips: the same one at another size or rate, or in another format."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.fft import dctn

from probing_jax.copies.families import Allowed, Ids
from probing_jax.copies.neighbours import nearest_neighbours
from probing_jax.data.media.examples import Media
from probing_jax.data.media.sketches import TELEPHONE, band_edges

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_BANDS = (band_edges()[:-2] > 0) & (band_edges()[2:] < TELEPHONE)  # Those that every rate and codec keeps.
_RANGE = 40  # Decibels below a clip's peak. Quieter parts are a codec's to change.
_SAME = 0.999  # A cosine at which neighbours are copies however many there are.


class _Rule(NamedTuple):
    """Two are copies if they pass `cosine`, and lie within `ratio` of the distance to their 16th neighbours.

    The ratio test keeps apart the members of a crowd, such as handwritten digits.
    """

    cosine: float
    ratio: float


_LIKELY = {"image": _Rule(0.75, 0.5), "clip": _Rule(0.94, 0.5)}
_CERTAIN = {"image": _Rule(0.93, 0.3), "clip": _Rule(0.96, 0.4)}


class MediaCopies:
    """Finds each example's nearest neighbours once, by a signature like a perceptual hash's."""

    def __init__(self, media: Sequence[Media]) -> None:
        digests = [each.digest for each in media]
        _, firsts, self._file_of = np.unique(digests, return_index=True, return_inverse=True)
        self._kind, self._files = media[0].kind, len(firsts)
        self._edges = nearest_neighbours(_signatures([media[row] for row in firsts]), -1)
        self._crowd = np.ones(self._files)  # The cosine with the furthest of each one's neighbours.
        np.minimum.at(self._crowd, self._edges.first, self._edges.cosine)

    def ids(self, allowed: Allowed, certain: bool) -> Ids:
        """For each example, an id that its copies share.

        Args:
            allowed: which sets of examples may be kept together. Another is parted, or tried by the next rule.
            certain: whether to miss a few copies, so as to take hardly anything else for one.
        """
        rule, edges = (_CERTAIN if certain else _LIKELY)[self._kind], self._edges
        crowd = np.maximum(self._crowd[edges.first], self._crowd[edges.second])
        stands_out = (edges.cosine > rule.cosine) & (1 - edges.cosine < rule.ratio**2 * (1 - crowd))
        ids = self._file_of
        for linked in (stands_out, stands_out | (edges.cosine > _SAME)):
            clusters = edges.where(linked).clusters(self._files)[self._file_of]
            ids = np.where(allowed(clusters)[clusters], ids.max() + 1 + clusters, ids)
        return ids


def _signatures(media: Sequence[Media]) -> Float[np.ndarray, "examples width"]:
    """Unit vectors of cosine coefficients. Fine ones count more, since the coarse are what unrelated examples share."""
    sketches = np.array([each.sketch for each in media])
    if media[0].kind == "image":
        planes, emphasis = sketches @ _LUMA, 0.5
    else:
        planes, emphasis = sketches[..., _BANDS].astype(np.float32), 1.0
        planes = np.maximum(planes, planes.max(axis=(1, 2), keepdims=True) - _RANGE)
    frequencies = np.hypot(*np.indices(planes.shape[1:], np.float32))
    vectors = (dctn(planes, axes=(1, 2), norm="ortho") * frequencies**emphasis).reshape(len(media), -1)
    # A blank would be near every other, so it gets a direction of its own.
    blank = np.linalg.norm(vectors, axis=1) < 0.01
    vectors[blank] = np.random.default_rng(0).normal(size=vectors[blank].shape)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
