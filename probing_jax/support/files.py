"""Where the cache lies, and writing so that a failure loses nothing and says what to do."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from probing_jax.errors import InputError

StrPath = str | os.PathLike[str]


def cache_root(cache_dir: StrPath | None) -> Path:
    """The folder given, or $PROBING_JAX_CACHE, or the user's cache folder."""
    if not (folder := cache_dir or os.environ.get("PROBING_JAX_CACHE")):
        import platformdirs

        folder = platformdirs.user_cache_dir("probing_jax")
    return Path(folder).expanduser().absolute()


@contextmanager
def writing_to(folder: Path, flag: str = "output_dir", also: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Turns a failure to write into advice. `also` names the errors in which a library wraps the system's."""
    failures: tuple[type[Exception], ...] = (OSError, *also)
    try:
        yield
    except failures as error:
        cause = getattr(error, "strerror", None) or str(error)[:200]
        full = getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or "No space left" in str(error)
        advice = "The disk is full. Free some space" if full else "Make it a folder that you can write to"
        raise InputError(
            f"Cannot write to {folder}: {cause}. {advice}, or choose another {flag} (--{flag}). Finished work is kept, "
            "and the same command resumes from it."
        ) from None


@contextmanager
def replacing(path: Path, flag: str = "output_dir") -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete."""
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with writing_to(path.parent, flag):
            path.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


def write_atomically(path: Path, content: bytes, flag: str = "output_dir") -> None:
    with replacing(path, flag) as file:
        file.write(content)
