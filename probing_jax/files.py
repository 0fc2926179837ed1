"""The small JSON files that say what an output folder holds."""

import errno
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from probing_jax.errors import InputError
from probing_jax.store.files import write_atomically


@contextmanager
def writing_to(folder: Path, also: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Turns a failure to write into advice. `also` names the errors in which a library wraps the system's."""
    failures: tuple[type[Exception], ...] = (OSError, *also)
    try:
        yield
    except failures as error:
        full = getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error)
        cause = "the disk is full. Free some space" if full else f"{str(error)[:200]}. Check the folder"
        raise InputError(
            f"Cannot write to {folder}: {cause}, or choose another (--output_dir). Finished work is kept, and the "
            "same command resumes from it."
        ) from None


def write_text(path: Path, text: str) -> None:
    with writing_to(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text.encode())


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=1) + "\n")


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
