"""Telling models apart: the revision of a folder, and whether two dumps were read from one model."""

import hashlib
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from probing_jax.errors import InputError
from probing_jax.support.files import StrPath, cache_root, write_atomically
from probing_jax.support.manifests import differences, digest

UNCACHED = "uncached"  # the revision of a loaded model that was not hashed
IDENTITY = ("model", "revision", "weights", "origin")
_MODEL_FILES = (
    *("*.json", "*.safetensors", "pytorch_model*.bin", "adapter_model.bin", "*.py"),
    *("*.model", "*.spm", "*.codes", "*.txt", "*.tiktoken", "*.jinja", "additional_chat_templates/*"),
)
_REMEMBER_HASH_ABOVE = 16 << 20


def folder_revision(folder: Path, cache_dir: StrPath | None) -> str:
    """A hash of the files that make a model."""
    files = {file for pattern in _MODEL_FILES for file in folder.glob(pattern) if file.is_file()}
    return digest({str(file.relative_to(folder)): _file_hash(file, cache_root(cache_dir) / "hashes") for file in files})


def model_differences(one: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    """Compares the `IDENTITY` of two dumps. One model may go by two names, or be named once and loaded once."""
    if one["revision"] == other["revision"] != UNCACHED:
        return []
    are_named = all(each.get("origin") is None and each["revision"] != UNCACHED for each in (one, other))
    if are_named and len(one["revision"]) == len(other["revision"]):  # two commits, or two hashes of folders
        telling = "revision"
    else:
        telling = "weights" if one.get("weights") and other.get("weights") else "model"
    was, now = one[telling], other[telling]
    if was == now:
        return []
    return differences({"model": one["model"], telling: was}, {"model": other["model"], telling: now})


def _file_hash(file: Path, memory: Path) -> str:
    # Weights take minutes to hash, so the hash is remembered until the file is touched. No program can set ctime back.
    stat = file.stat()
    note = memory / digest([str(file.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])[:32]
    with suppress(OSError):  # not remembered
        return note.read_text()
    with file.open("rb") as stream:
        value = hashlib.file_digest(stream, "sha256").hexdigest()
    if stat.st_size > _REMEMBER_HASH_ABOVE:
        try:
            write_atomically(note, value.encode(), "cache_dir")
        except InputError:
            warnings.warn(f"{memory} cannot be written to, so every run reads all of {file} again.", stacklevel=2)
    return value
