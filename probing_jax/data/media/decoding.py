"""From a file's bytes to an upright RGB image or to mono samples. Pillow, soundfile and soxr are imported on use."""

import io
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float32

from probing_jax.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_BYTES = 2**30
MAX_PIXELS = 80_000_000
MAX_ASPECT = 100  # Processors enlarge the shorter side, and with it the longer.
MAX_SECONDS = 600
MAX_SAMPLES = 2**28  # In all channels together.
_LOUDEST = 100  # Floats may pass 1. Beyond this they are whole numbers that were never scaled.

# Of Pillow's others, some run an outside program.
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")
FORMATS = "JPEG, PNG, WebP, BMP, TIFF, GIF or AVIF for an image, and WAV, FLAC, Ogg, MP3 or AIFF for a clip"

# The last line's cannot be decoded. They are listed so that such a file is refused, and not passed over.
_SUFFIXES = """
    .jpg .jpeg .jpe .jfif .png .webp .bmp .tif .tiff .gif .ppm .pgm .pbm .pnm .avif
    .wav .wave .flac .ogg .oga .opus .mp3 .aif .aiff .aifc .au .caf .sph
    .heic .heif .jxl .jp2 .dng .dcm .m4a .aac .wma .amr .webm .mp4
"""
SUFFIXES = frozenset(_SUFFIXES.split())


class Sound(NamedTuple):
    """One channel, from -1 to 1, at `rate` samples a second."""

    samples: Float32[np.ndarray, " samples"]
    rate: int

    def at(self, rate: int) -> Float32[np.ndarray, " resampled"]:
        """The samples at another rate. There are `resampled_length` of them."""
        import soxr

        if rate == self.rate:
            return self.samples
        length = resampled_length(len(self.samples), self.rate, rate)
        samples = soxr.resample(self.samples, self.rate, rate)[:length]
        return np.pad(samples, (0, length - len(samples)))


def resampled_length(samples: int, rate: int, new_rate: int) -> int:
    return (2 * samples * new_rate + rate) // (2 * rate)


def decode(content: bytes, name: str, side: int | None = None) -> "tuple[Image | Sound, tuple[int, int]]":
    """An image or a clip, as the content shows. One past a limit is refused by its header.

    Args:
        content: the file's bytes.
        name: what messages call it.
        side: lets a JPEG be decoded at a fraction of its size, with at least this many pixels a side.

    Returns:
        What was decoded, and its size: an image's upright width and height, or a clip's samples and their rate.
    """
    from PIL import Image, UnidentifiedImageError

    Image.init()
    formats = [each for each in _IMAGE_FORMATS if each in Image.OPEN]  # Pillow reads AVIF from 11.3 on.
    try:
        try:
            image = Image.open(io.BytesIO(content), formats=formats)
        except UnidentifiedImageError:
            sound = _decode_sound(content, name)
            return sound, (len(sound.samples), sound.rate)
        return _decode_image(image, name, side)
    except InputError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputError(f"{name} has more than the limit of {MAX_PIXELS:,} pixels. Scale it down.") from None
    except Exception as error:  # The decoders raise errors of many kinds.
        cause = str(getattr(error, "error_string", error)).rstrip(".") if content else "it is empty"
        raise InputError(f"{name} cannot be decoded ({cause}). Remove it, or save it again as {FORMATS}.") from None


def _decode_image(image: "Image", name: str, side: int | None) -> "tuple[Image, tuple[int, int]]":
    from PIL import ImageOps

    check_size(image, name)
    short, long = sorted(image.size)
    if side:
        image.draft(None, (side, side))
    ImageOps.exif_transpose(image, in_place=True)
    return as_rgb(image, name), (long, short) if image.width > image.height else (short, long)


def check_size(image: "Image", name: str) -> None:
    width, height = image.size
    if width * height > MAX_PIXELS or max(width, height) > MAX_ASPECT * min(width, height) or not width:
        raise InputError(
            f"{name} has {width:,} x {height:,} pixels. The limits are {MAX_PIXELS:,} in all, and a side "
            f"{MAX_ASPECT} times the other. Scale it down, or crop it."
        )


def as_rgb(image: "Image", name: str) -> "Image":
    """As a viewer shows it: 16 bits are scaled to 8, where Pillow would clip them, and what is transparent is white."""
    from PIL import Image

    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image, np.float32)
        white = 1 if image.mode == "F" else 65535
        # 32-bit integers state no range. Pillow also opens a 16-bit PGM as such, which does.
        may_be_8_bits = image.mode == "I" and image.format != "PPM" and 0 < values.max() <= 255
        if may_be_8_bits or not 0 <= values.min() <= values.max() <= white:
            raise InputError(
                f"{name} has values from {values.min():g} to {values.max():g}, and not from 0 to {white:,}, so it is "
                "not clear which is white. Save it with 8 or 16 bits."
            )
        image = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _decode_sound(content: bytes, name: str) -> Sound:
    import soundfile

    with soundfile.SoundFile(io.BytesIO(content)) as file:
        check_length(file.frames, file.channels, file.samplerate, name)
        samples = file.read(dtype="float32", always_2d=True).mean(axis=1)
    if not len(samples) or not np.isfinite(samples).all():
        raise InputError(f"{name} holds {'NaN or infinity' if len(samples) else 'no samples'}. Remove it.")
    if (peak := np.abs(samples).max()) > _LOUDEST:
        raise InputError(f"{name} has samples of up to {peak:,.0f}, where full scale is 1. Scale them to -1 to 1.")
    return Sound(samples, file.samplerate)


def check_length(frames: int, channels: int, rate: int, name: str) -> None:
    if frames > MAX_SECONDS * rate or frames * channels > MAX_SAMPLES:
        raise InputError(
            f"{name} lasts {frames / rate:,.0f} s, with {frames * channels:,} samples. The limits are {MAX_SECONDS} s "
            f"and {MAX_SAMPLES:,} samples. Cut it into clips."
        )
