"""The JSON files that say what a folder holds: their format versions, and whether two runs are the same."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from probing_jax.errors import InputError
from probing_jax.support.files import write_atomically


def digest(value: Any) -> str:
    """A hash of plain JSON values."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_atomically(path, f"{json.dumps(content, indent=1)}\n".encode())


def read_versioned(path: Path, known_version: int) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        version = int(content["format_version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is missing, truncated or damaged ({error}). Restore it, or run again into another folder."
        ) from None
    refuse_newer(path, version, known_version)
    return content


def refuse_newer(path: Path, version: int, known_version: int) -> None:
    if version > known_version:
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
