"""Writing to the cache so that a failure loses nothing and says what to do."""

import errno
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from probing_jax.errors import InputError


def digest(value: Any) -> str:
    """A hash of plain JSON values."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def write_atomically(path: Path, content: bytes) -> None:
    """Leaves either the old file or the whole new one."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Turns the operating system's refusals into advice."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        advice = "Free some space" if full else "Make it a folder that you can write to"
        raise InputError(
            f"Cannot write to {folder}: {error.strerror or error}. {advice}, or choose another cache_dir "
            "(--cache_dir). Finished work is kept, and the same command resumes from it."
        ) from None


def check_free_space(folder: Path, needed: int) -> None:
    """Refuses dumps that will not fit in a folder, which is created if need be."""
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError(errno.EACCES, "it is read-only")
        free = shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(
            f"The activations need {needed / 1e9:.2f} GB, but {folder} has only {free / 1e9:.2f} GB of free space. "
            "Free some disk space, choose another cache_dir (--cache_dir), or ask for fewer layers or examples."
        )
