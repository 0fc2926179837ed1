"""A model's own image processor or feature extractor, and which part of an input each of its tokens stands for.

A token is named by a W3C media fragment: "xywh=percent:25,0,12.5,12.5" for a patch, "t=0.02,0.04" for a frame.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from extract.towers import Tower
from probing_jax.activations.extraction import Extraction
from probing_jax.data.media.decoding import Sound, resampled_length
from probing_jax.data.media.examples import Media
from probing_jax.errors import InputError

_RAMP = 256  # Pixels on the longer side of the image that shows what a processor crops.
_LOAD_OF_A_STAGED_MODEL = 256  # Tokens that an image counts for in a batch.


class Prepared(NamedTuple):
    """One input of the model, without a batch axis.

    Attributes:
        values: pixels, samples or a spectrogram.
        frames: how many of a clip's tokens are not padding; None for an image.
        load: the tokens that it adds to a batch.
    """

    values: Tensor
    frames: int | None
    load: int
    truncated: bool = False


class ImageProcessor:
    def __init__(self, processor: Any, tower: Tower) -> None:
        from PIL import Image

        self._processor, self._tower = processor, tower
        self.limit = 0
        self.sample = self._pixels(Image.new("RGB", (224, 224)))
        self._names = lru_cache(maxsize=None)(self._token_names)

    def __call__(self, image: Media) -> Prepared:
        load = _LOAD_OF_A_STAGED_MODEL if self._tower.staged else self._tower.sample_tokens
        return Prepared(self._pixels(image.open()), None, load)

    def count(self, image: Media) -> int:
        return self._tower.sample_tokens

    def tokens(self, image: Media) -> tuple[str, ...]:
        """Images of one shape share the tuple."""
        return self._names(tuple(max(round(_RAMP * side / max(image.size)), 1) for side in image.size))

    def _pixels(self, image: Any) -> Tensor:
        return torch.from_numpy(np.asarray(self._processor(images=[image])["pixel_values"][0], np.float32))

    def _token_names(self, size: tuple[int, int]) -> tuple[str, ...]:
        """What was cropped is read off an image whose red rises to the right, and whose green rises downwards."""
        from PIL import Image

        down, across = np.meshgrid(*(np.linspace(0, 255, side) for side in reversed(size)), indexing="ij")
        ramp = Image.fromarray(np.dstack([across, down, down]).round().astype(np.uint8))
        black, white = (self._pixels(Image.new("RGB", size, colour)) for colour in ("black", "white"))
        seen = (100 * (self._pixels(ramp) - black) / (white - black)).numpy()
        if seen.shape != self.sample.shape:
            raise InputError(
                "This model's processor gives images of several sizes, so their patches cannot all be kept. Choose "
                "another pooling (--pooling), or a processor that crops."
            )
        rows, columns = self._tower.grid
        lefts, width = np.linspace(seen[0].min(), seen[0].max(), columns, endpoint=False, retstep=True)
        tops, height = np.linspace(seen[1].min(), seen[1].max(), rows, endpoint=False, retstep=True)
        patches = (f"xywh=percent:{x:.1f},{y:.1f},{width:.1f},{height:.1f}" for y in tops for x in lefts)
        return (*self._tower.special_tokens, *patches)


class ClipProcessor:
    """Each clip is prepared alone, since a feature extractor normalises over whatever padding it adds."""

    def __init__(self, processor: Any, tower: Tower, settings: Extraction) -> None:
        self._processor, self._tower, self._rate = processor, tower, processor.sampling_rate
        self._keeps_end = settings.truncate == "start"
        self._window: int | None = getattr(processor, "n_samples", None)  # Whisper pads every clip to this.
        if self._window:
            self._stride = self._span = self._window // tower.config.max_source_positions
        else:
            strides = np.cumprod([1, *tower.config.conv_stride])
            self._stride = int(strides[-1])
            self._span = 1 + int(np.dot(np.subtract(tower.config.conv_kernel, 1), strides[:-1]))
        self.limit = min(settings.token_limit, getattr(tower.config, "max_source_positions", settings.token_limit))
        self.sample = self._values(np.zeros(self._span + 4 * self._stride, np.float32))
        self._name = lru_cache(maxsize=None)(self._frame_name)

    def __call__(self, clip: Media) -> Prepared:
        sound = clip.open()
        assert isinstance(sound, Sound)
        samples, frames, kept = sound.at(self._rate), self.count(clip), self._kept(clip)
        load = self._window // self._stride if self._window else frames
        return Prepared(self._values(samples[kept.start : kept.stop]), frames, load, len(kept) < len(samples))

    def count(self, clip: Media) -> int:
        """Its frames. Those of Whisper's padding do not count."""
        return min(self._frames(clip), self.limit)

    def tokens(self, clip: Media) -> tuple[str, ...]:
        first = self._kept(clip).start
        return tuple(self._name(first + frame * self._stride) for frame in range(self.count(clip)))

    def _frames(self, clip: Media) -> int:
        samples = resampled_length(*clip.size, self._rate)
        return -(-samples // self._stride) if self._window else max((samples - self._span) // self._stride + 1, 0)

    def _kept(self, clip: Media) -> range:
        samples = range(resampled_length(*clip.size, self._rate))
        if self._frames(clip) <= self.limit:
            return samples
        most = self._span + (self.limit - 1) * self._stride
        return samples[-most:] if self._keeps_end else samples[:most]

    def _values(self, samples: np.ndarray) -> Tensor:
        found = self._processor(samples, sampling_rate=self._rate)
        return torch.from_numpy(np.asarray(found[self._processor.model_input_names[0]][0], np.float32))

    def _frame_name(self, start: int) -> str:
        return f"t={start / self._rate:.2f},{(start + self._stride) / self._rate:.2f}"
