"""A few hundred numbers for each image or clip. The baselines and the search for copies read these, and no file."""

from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, Float16

from probing_jax.data.media.decoding import Sound

if TYPE_CHECKING:
    from PIL.Image import Image

SIDE = 16
STEPS, BANDS = 24, 32
TELEPHONE = 3700  # Hz: what is left of a clip at 8,000 samples a second.
_RATE, _WINDOW, _HOP = 16_000, 512, 128
_FRAMES_AT_ONCE = 2048
_SPREADS = 2.5  # Standard deviations on each side.


def pixels(image: "Image") -> Float16[np.ndarray, "SIDE SIDE 3"]:
    """The last step is in floats, since sea or sky may vary by less than one level of 255."""
    channels = image.resize((4 * SIDE, 4 * SIDE)).split()
    return np.dstack([np.asarray(channel.convert("F").resize((SIDE, SIDE)), np.float16) for channel in channels])


def mel_spectrogram(sound: Sound) -> Float16[np.ndarray, "STEPS BANDS"]:
    """The power in decibels, in mel bands up to 8 kHz, at even steps through the part of the clip that has sound.

    That part is found from the mean and the spread of the loudness in time, so silence that an encoder adds at the
    ends changes nothing.
    """
    samples = np.pad(sound.at(_RATE), _WINDOW).astype(np.float64)
    frames = np.lib.stride_tricks.sliding_window_view(samples, _WINDOW)[::_HOP]
    parts = np.array_split(frames, len(frames) // _FRAMES_AT_ONCE + 1)
    power = np.concatenate([np.abs(np.fft.rfft(part * np.hanning(_WINDOW))) ** 2 @ _mel_filters() for part in parts])
    times, loudness = np.arange(len(power)), power[:, band_edges()[2:] < TELEPHONE].sum(axis=1) ** 0.75 + 1e-30
    middle = np.average(times, weights=loudness)
    spread = np.sqrt(np.average((times - middle) ** 2, weights=loudness))
    steps = middle + spread * np.linspace(-_SPREADS, _SPREADS, STEPS)
    reach = max(steps[1] - steps[0], 1)
    weights = np.maximum(1 - np.abs(times - steps[:, None]) / reach, 0) / reach  # Overlapping triangles.
    return (10 * np.log10(weights @ power + 1e-10)).astype(np.float16)


def band_edges() -> Float[np.ndarray, " BANDS+2"]:
    """In Hz. Band i rises from edge i, peaks at the next, and ends at the one after."""
    mels = np.linspace(0, np.log1p(_RATE / 2 / 700), BANDS + 2)
    return 700 * np.expm1(mels)


@cache
def _mel_filters() -> Float[np.ndarray, "frequencies BANDS"]:
    frequencies, edges = np.fft.rfftfreq(_WINDOW, 1 / _RATE), band_edges()
    return np.transpose([np.interp(frequencies, edges[band : band + 3], [0, 1, 0]) for band in range(BANDS)])
