"""Reading a user's file into text. Standard library only, since the command line starts with it."""

import codecs
import gzip
import re
import zlib
from pathlib import Path

from probing_jax.data.limits import MAX_FILE_BYTES
from probing_jax.errors import InputError
from probing_jax.support.phrases import suggest

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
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
    """The text and its encoding: UTF-8, UTF-16 or UTF-32, with or without a mark, and failing those Windows-1252."""
    encoding = next((encoding for mark, encoding in _MARKS.items() if data.startswith(mark)), None)
    start = data[:2000]
    if encoding is None and start.count(0) > len(start) / 8:
        encoding = "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
    try:
        return data.decode(encoding or "utf-8").lstrip("\ufeff"), encoding or "utf-8"
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
    # Windows-1252 would garble a damaged UTF-8 file, which shows by its many valid multi-byte characters.
    lenient = data.decode("utf-8", "replace")
    invalid = lenient.count("\ufffd")
    valid = len(lenient) - len(lenient.encode("ascii", "ignore")) - invalid
    if encoding is None and valid < invalid / 4 and _is_western(data):
        try:
            return data.decode("cp1252"), "cp1252"
        except UnicodeDecodeError:
            pass
    raise InputError(
        f"{name}, line {line}: this is not text in one of UTF-8, UTF-16 or Windows-1252. Save it as UTF-8."
    )


def _is_western(data: bytes) -> bool:
    """Accented letters stand among plain ones. In Cyrillic, Greek or Chinese code pages, whole words are high bytes."""
    runs = re.findall(rb"[\x80-\xff]+", data[: 16 * _BLOCK])
    return 2 * sum(len(run) for run in runs if len(set(run)) > 3) <= max(sum(map(len, runs)), 16)
