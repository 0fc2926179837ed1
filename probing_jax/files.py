"""Writing so that a failure loses nothing and says what to do, and the JSON files that say what a folder holds."""

import errno
import hashlib
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from probing_jax.errors import InputError


def digest(value: Any) -> str:
    """A hash of plain JSON values."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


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


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_atomically(path, f"{json.dumps(content, indent=1)}\n".encode())


def read_versioned(path: Path, known_version: int) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        if (version := content["format_version"]) <= known_version:
            return content
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is missing, truncated or damaged ({error}). Restore it, or run again into another folder."
        ) from None
    raise InputError(
        f"{path} has format version {version}, newer than version {known_version}, which this release reads. "
        "Upgrade probing-jax."
    )


def differences(stored: Mapping[str, Any], asked: Mapping[str, Any]) -> list[str]:
    asked = json.loads(json.dumps(asked))

    def shown(values: Mapping[str, Any], name: str) -> str:
        return repr(values[name]) if name in values else "not set"

    names = [name for name in {**stored, **asked} if stored.get(name) != asked.get(name)]
    return [f"{name} was {shown(stored, name)} and is now {shown(asked, name)}" for name in names]


def require_same(stored: Mapping[str, Any], asked: Mapping[str, Any], folder: Path) -> None:
    """Refuses to mix two runs in one folder, naming what differs."""
    if found := differences(stored, asked):
        raise InputError(
            f"{folder} already holds a run with different settings: {'; '.join(found[:8])}. Nothing was overwritten. "
            "Use the same settings to resume it, or choose another folder (--output_dir)."
        )
