"""Thumbnails and players. They are data URIs, kept with the scores, so a report needs none of the files."""

import base64
import io
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from probing_jax.data.media.decoding import Sound
from probing_jax.data.media.examples import Media
from probing_jax.errors import InputError

_SIDE = 224
_RATE, _SECONDS = 22_050, 30
_PATCH = re.compile(r"xywh=percent:([\d.]+),([\d.]+),([\d.]+),([\d.]+)")
_FRAME = re.compile(r"t=([\d.]+),([\d.]+)")


@dataclass(frozen=True)
class Preview:
    """A table's cell that shows an image or plays a clip, beside its name."""

    uri: str
    name: str


def preview(media: Media) -> str:
    """A small JPEG, or an MP3 of the first 30 s. Empty if the file is gone, which must not cost a run its results."""
    import soundfile

    try:
        decoded = media.open()
    except InputError:
        return ""
    stream = io.BytesIO()
    if isinstance(decoded, Sound):
        soundfile.write(stream, np.clip(decoded.at(_RATE)[: _RATE * _SECONDS], -1, 1), _RATE, format="MP3")
    else:
        decoded.thumbnail((_SIDE, _SIDE))
        decoded.save(stream, "JPEG", quality=85)
    kind = "audio/mpeg" if isinstance(decoded, Sound) else "image/jpeg"
    return f"data:{kind};base64,{base64.b64encode(stream.getvalue()).decode()}"


def boxes(tokens: list[tuple[str, str, str]]) -> list[dict[str, Any]]:
    """Where to draw each (token, score, colour), in percent of the image or of the frames shown.

    A class token or a register has no place, and is left out.
    """
    frames = sum(bool(_FRAME.fullmatch(token)) for token, _, _ in tokens)
    found: list[dict[str, Any]] = []
    for token, score, colour in tokens:
        if patch := _PATCH.fullmatch(token):
            found.append({"box": patch.groups(), "title": score, "colour": colour})
        elif frame := _FRAME.fullmatch(token):
            box = f"{100 * len(found) / frames:.2f}", "0", f"{100 / frames:.2f}", "100"
            found.append({"box": box, "title": f"{frame[1]} s: {score}", "colour": colour})
    return found
