"""What the baselines read of images or clips, in place of a text's words and length."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from probing_jax.data.dataset import Rows
from probing_jax.data.media.examples import Media


def media_features(media: Sequence[Media], train: Rows) -> dict[str, Float[np.ndarray, "examples features"]]:
    """By baseline, standardised on the `train` rows. A size that all examples share is no baseline."""
    sketches = np.array([each.sketch for each in media], np.float32)
    sizes = np.log([each.size for each in media])
    if media[0].kind == "image":
        size_name, content_name = "image_size", "pixels"
        summary = np.c_[sketches.mean(axis=(1, 2)), sketches.std(axis=(1, 2))]  # Of each colour.
    else:
        size_name, content_name = "duration", "mel_spectrogram"
        sizes = sizes[:, :1] - sizes[:, 1:]
        summary = np.c_[sketches.mean(axis=1), sketches.std(axis=1)]  # Of each band.
    # Each part has rows of about unit length, as TF-IDF does, so that the many cells do not drown their summary.
    parts = [_standardised(part, train) / part.shape[1] ** 0.5 for part in (sketches.reshape(len(media), -1), summary)]
    found = {size_name: _standardised(sizes, train)} if np.ptp(sizes, axis=0).max() > 1e-6 else {}
    return found | {content_name: np.hstack(parts)}


def _standardised(x: np.ndarray, train: Rows) -> np.ndarray:
    return (x - x[train].mean(axis=0)) / np.maximum(x[train].std(axis=0), 1e-3)
