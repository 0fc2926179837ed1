"""Images and clips that are given in memory. Each is written to a temporary file, without loss.

So there is one way to decode, a dataset holds only paths, and a model's process can read them.
"""

import io
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from probing_jax.data.media import decoding
from probing_jax.data.media.examples import digest_of
from probing_jax.errors import InputError

_PREFIX = "probing_jax-media-"


class MediaFile(str):
    """A table's cell that was an image or a clip, and is now the path of one."""


def is_media(cell: Any) -> bool:
    """Whether it is a PIL image, uint8 pixels, (samples, rate), or one of the dicts of Hugging Face datasets."""
    if isinstance(cell, Mapping):
        return {"array", "sampling_rate"} <= cell.keys() or cell.keys() == {"bytes", "path"}
    if isinstance(cell, tuple) and len(cell) == 2 and isinstance(cell[1], Real):
        return getattr(cell[0], "ndim", 0) > 0 and not is_media(cell[0])
    return hasattr(cell, "getexif") or (isinstance(cell, np.ndarray) and cell.dtype == np.uint8 and cell.ndim > 1)


def column_with_files(cells: Sequence[Any], name: str) -> Sequence[Any]:
    """A column of images or clips as one of files. Any other is left as it is."""
    return as_files(cells, name) if is_media(next((cell for cell in cells if cell is not None), None)) else cells


def record_with_files(record: Any, name: str) -> Any:
    """The same for an item of a list. A path that is an item by itself is an image or a clip too."""
    if is_media(record) or isinstance(record, os.PathLike):
        return {"file": as_file(record, name)}
    if isinstance(record, dict):
        return {key: as_file(cell, name) if is_media(cell) else cell for key, cell in record.items()}
    if isinstance(record, list | tuple):
        return [as_file(cell, name) if is_media(cell) else cell for cell in record]
    return record


def hugging_face_columns(dataset: Any) -> list[tuple[str, Sequence[Any]]]:
    """Images and clips are taken a row at a time and undecoded, which needs neither memory nor torchcodec."""
    media = {key: kind for key, kind in dataset.features.items() if type(kind).__name__ in ("Image", "Audio")}
    plain = dataset.with_format(None)
    columns = (plain.remove_columns(list(media)) if media else plain)[:]
    for key, kind in media.items():
        rows = plain.select_columns([key]).cast_column(key, replace(kind, decode=False))
        columns[key] = as_files((row[key] for row in rows), "the dataset")
    return list(columns.items())


def as_files(cells: Iterable[Any], name: str) -> list[MediaFile | None]:
    return [None if cell is None else as_file(cell, f"{name}, row {row},") for row, cell in enumerate(cells)]


def as_file(item: Any, name: str) -> MediaFile:
    """Its own path, or that of a temporary file, which is named by its content and lasts until Python ends."""
    if isinstance(item, Mapping) and "array" in item:
        item = item["array"], item.get("sampling_rate")
    elif isinstance(item, Mapping):
        item = item.get("bytes") or item.get("path")
    if isinstance(item, str | os.PathLike):
        return MediaFile(os.fspath(item))
    if not isinstance(item, bytes):
        item = _as_wav(item, name) if isinstance(item, tuple) else _as_png(item, name)
    path = Path(_scratch().name, digest_of(item))
    try:
        if not path.exists():
            path.with_suffix(".partial").write_bytes(item)
            path.with_suffix(".partial").replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {name} to {path.parent}: {error.strerror}. Make room, or set TMPDIR.") from None
    return MediaFile(path)


def is_temporary(path: str) -> bool:
    return os.path.basename(os.path.dirname(path)).startswith(_PREFIX)


def _as_png(item: Any, name: str) -> bytes:
    from PIL import Image, ImageOps

    if not isinstance(item, Image.Image):
        array = np.asarray(item)
        if array.dtype != np.uint8 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
            raise InputError(
                f"{name} is neither an image nor a clip. Give a path, a PIL image, uint8 pixels of shape [height, "
                "width, 3], or (samples, rate)."
            )
        item = Image.fromarray(array)
    decoding.check_size(item, name)
    try:
        upright = decoding.as_rgb(ImageOps.exif_transpose(item), name)
    except (OSError, ValueError, AssertionError) as error:  # It was opened lazily.
        raise InputError(f"{name} cannot be decoded ({error}). Check that its file is whole and open.") from None
    stream = io.BytesIO()
    upright.save(stream, "PNG", compress_level=0, icc_profile=None)
    return stream.getvalue()


def _as_wav(clip: tuple[Any, ...], name: str) -> bytes:
    from scipy.io import wavfile  # soundfile would write the time of day into a file of floats.

    samples, rate = np.asarray(clip[0] if clip else None), clip[-1] if clip else None
    is_signal = samples.ndim in (1, 2) and (samples.dtype.kind == "f" or samples.dtype in (np.int16, np.int32))
    if len(clip) != 2 or not is_signal or not isinstance(rate, Real) or not 1 <= float(rate) < 2**24:
        raise InputError(f"{name} must be (samples, rate): an array of floats, int16 or int32, and samples a second.")
    if samples.ndim == 2 and len(samples) < samples.shape[1]:  # The channels come first, as in torchaudio.
        samples = samples.T
    decoding.check_length(len(samples), samples[:1].size, round(float(rate)), name)
    stream = io.BytesIO()
    wavfile.write(stream, round(float(rate)), samples.astype(np.float32) if samples.dtype.kind == "f" else samples)
    return stream.getvalue()


@cache
def _scratch() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix=_PREFIX)
