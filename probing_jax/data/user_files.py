"""Reading a user's file into text. Its imports are light, since the command line starts with it."""

import codecs
import gzip
import zlib
from collections.abc import Iterator
from contextlib import suppress
from io import BufferedIOBase
from pathlib import Path

from probing_jax.data.limits import MAX_FILE_BYTES
from probing_jax.errors import InputError
from probing_jax.support.phrases import suggest

_BLOCK = 2**20
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_OTHER_CODE_PAGES = ("cp1251", "cp1253", "cp1255", "cp1256", "cp932", "cp949", "gb18030")  # Named to be refused.


def read_bytes(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    """A file's content, unpacked if its name ends in .gz."""
    try:
        check_size(str(path), path.stat().st_size, limit)
        if path.suffix.lower() != ".gz":
            with path.open("rb") as file:  # A pipe has no size until it is read.
                return b"".join(_blocks(file, path, limit))
        with gzip.open(path) as packed:
            size = sum(map(len, _blocks(packed, path, limit)))  # Measured first, so that a refusal takes no memory.
            packed.seek(0)
            return packed.read(size)
    except FileNotFoundError:
        raise missing_file(path) from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def _blocks(file: BufferedIOBase, path: Path, limit: int) -> Iterator[bytes]:
    size = 0
    while block := file.read(_BLOCK):
        size += len(block)
        check_size(str(path), size, limit)
        yield block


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
    """The text and its encoding: Unicode, or Windows-1252 as Excel writes it."""
    import chardet

    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS + _OTHER_CODE_PAGES)
    if found["encoding"] and (encoding := codecs.lookup(found["encoding"]).name) in _ENCODINGS:
        with suppress(UnicodeError):
            return data.decode(encoding).lstrip("\ufeff"), encoding
    raise InputError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
