"""One image or clip as an example: its file, and what a first reading of that showed."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from probing_jax.data.media import decoding, sketches
from probing_jax.data.media.decoding import Sound
from probing_jax.data.user_files import read_bytes
from probing_jax.errors import InputError
from probing_jax.support.phrases import listing
from probing_jax.support.progress import progress_bar

if TYPE_CHECKING:
    from PIL.Image import Image

THREADS = min(os.cpu_count() or 1, 8)  # The decoders release the interpreter's lock.
_CHUNK = 32  # Files that a thread takes at once.
_SKETCHED_FROM = 8 * sketches.SIDE  # The pixels a side at which a JPEG is first read.


@dataclass(frozen=True, eq=False, slots=True)
class Media:
    """An image or a clip that is known to decode. It holds neither pixels nor samples.

    Attributes:
        kind: "image" or "clip".
        name: what tables and messages call it.
        path: its file. What was given in memory has a temporary one, until Python ends.
        digest: a hash of the file's content.
        size: an image's width and height, or a clip's samples and their rate.
        sketch: 16 x 16 pixels, or a coarse mel spectrogram.
    """

    kind: str
    name: str
    path: str
    digest: str
    size: tuple[int, int]
    sketch: np.ndarray = field(repr=False)

    def open(self) -> "Image | Sound":
        """The upright RGB image, or the mono samples."""
        content = _read(self.path)
        if digest_of(content) != self.digest:
            raise InputError(f"{self.path} has changed since its dataset was loaded. Load the dataset again.")
        return decoding.decode(content, self.name)[0]


def survey(paths: Sequence[str], names: Sequence[str]) -> list[Media]:
    """Decodes every file once, so that all that is wrong is named before a model runs."""

    def read(start: int) -> list[Media | InputError]:
        return list(map(_examined, paths[start : start + _CHUNK], names[start : start + _CHUNK]))

    found: list[Any] = []
    with ThreadPoolExecutor(THREADS) as pool, progress_bar("Checking", len(paths), "file", delay=3) as bar:
        for chunk in pool.map(read, range(0, len(paths), _CHUNK)):
            found += chunk
            bar.update(len(chunk))
    if faults := [row for row, each in enumerate(found) if isinstance(each, InputError)]:
        others = f" Also refused: {listing(names[row] for row in faults[1:])}." if faults[1:] else ""
        raise InputError(f"{found[faults[0]]}{others}")
    first = {each.kind: each.name for each in reversed(found)}
    if len(first) > 1:
        raise InputError(f"{first['image']} is an image, but {first['clip']} is a clip. A dataset holds one kind.")
    return found


def _examined(path: str, name: str) -> Media | InputError:
    try:
        content = _read(path)
        decoded, size = decoding.decode(content, name, _SKETCHED_FROM)
    except InputError as error:
        return InputError(str(error))  # Without the traceback, which holds the file's bytes.
    if isinstance(decoded, Sound):
        return Media("clip", name, path, digest_of(content), size, sketches.mel_spectrogram(decoded))
    return Media("image", name, path, digest_of(content), size, sketches.pixels(decoded))


def _read(path: str) -> bytes:
    if not os.path.isfile(path):  # Looking for a similar name takes long among many files.
        raise InputError(f"There is no file {path}. Paths in a table count from the table's own folder.")
    return read_bytes(Path(path), decoding.MAX_BYTES)


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
