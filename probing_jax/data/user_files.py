"""Reading a user's file into text. Its imports are light, since the command line starts with it."""

import codecs
import gzip
import math
import re
import zlib
from pathlib import Path

from probing_jax.data.limits import MAX_FILE_BYTES
from probing_jax.errors import InputError
from probing_jax.support.phrases import suggest

_BLOCK = 2**20


def read_bytes(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    """A file's content, unpacked if its name ends in .gz."""
    try:
        check_size(str(path), path.stat().st_size, limit)
        blocks: list[bytes] = []
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            while block := file.read(_BLOCK):
                check_size(str(path), len(blocks) * _BLOCK + len(block), limit)
                blocks.append(block)
        return b"".join(blocks)
    except FileNotFoundError:
        raise missing_file(path) from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def check_size(name: str, size: int, limit: int = MAX_FILE_BYTES) -> None:
    if size > limit:
        raise InputError(
            f"{name} holds more than the limit of {limit // 2**20:,} MiB. Check that it is the right file, or save "
            "only the part that you need."
        )


def missing_file(path: Path) -> InputError:
    neighbours = [other.name for other in path.parent.glob("*")]
    return InputError(f"There is no file {path}.{suggest(path.name, neighbours)}")


def decode(data: bytes, name: str) -> tuple[str, str]:
    """The text and its encoding: UTF-8, UTF-16 or UTF-32, and failing those Windows-1252."""
    from charset_normalizer import from_bytes

    # Almost any bytes are valid UTF-16, so without a mark it is a candidate only among many zeros.
    unmarked = ["utf_16_le", "utf_16_be"] if data[:2000].count(0) > len(data[:2000]) / 8 else ["utf_8", "cp1252"]
    # The library's measure of mess misjudges short files and informal texts. The right reading is the shortest.
    matches = from_bytes(
        data, cp_isolation=["utf_16", "utf_32", *unmarked], threshold=math.inf, preemptive_behaviour=False
    )
    match = min(matches, key=lambda match: (len(str(match)), len(match.output())), default=None)
    if match is None or (match.encoding == "cp1252" and not _is_western(data)):
        line = data.decode(errors="replace").partition("\ufffd")[0].count("\n") + 1
        raise InputError(
            f"{name}, line {line}: this is not text in one of UTF-8, UTF-16 or Windows-1252. Save it as UTF-8."
        )
    return str(match).lstrip("\ufeff"), match.encoding


def _is_western(data: bytes) -> bool:
    """Windows-1252 takes nearly any bytes, and would garble damaged Unicode and other code pages.

    The first has many valid characters. In the second, whole words are high bytes, and not accents among plain letters.
    """
    runs = re.findall(rb"[\x80-\xff]+", data[: 16 * _BLOCK])
    letters = b" ".join(runs).decode(errors="replace").replace(" ", "")
    marked = data.startswith((codecs.BOM_UTF8, codecs.BOM_LE, codecs.BOM_BE))
    if marked or letters.count("\ufffd") < 0.8 * len(letters):
        return False
    return 2 * sum(len(run) for run in runs if len(set(run)) > 3) <= max(sum(map(len, runs)), 16)
