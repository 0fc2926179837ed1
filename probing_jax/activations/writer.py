"""Writing a dump a shard at a time, from any number of processes.

The array is allocated whole as `activations.partial`, and rows go straight to their places. A byte for each example in
`progress` is set only once its rows are on disk. The rename to `activations.npy` is what makes the dump exist.
"""

import errno
import json
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from filelock import BaseFileLock, FileLock
from numpy.typing import ArrayLike

from probing_jax.activations.dump import ARRAY_FILE, OFFSETS_FILE, TOKENS_FILE, Dump, map_array, read_offsets
from probing_jax.activations.metadata import METADATA_FILE, DamagedDumpError, Metadata
from probing_jax.errors import InputError
from probing_jax.support.files import replacing, write_atomically, writing_to

PARTIAL_FILE = "activations.partial"
_TO_DO, _DONE, _TRUNCATED = 0, 1, 2


class DumpWriter:
    """Starts the dump in a folder, or joins the one that is under way there."""

    def __init__(self, folder: Path, metadata: Metadata, tokens: Sequence[Sequence[str]] = ()) -> None:
        """A ragged dump needs each example's `tokens`."""
        self.folder, self.metadata = folder, metadata
        self._partial, self._progress = folder / PARTIAL_FILE, folder / "progress"
        with writing_to(folder, "cache_dir"), self.lock("write"):
            if not self._can_join():
                self._start(tokens)
            offsets = read_offsets(folder, metadata)
        self._offsets = np.arange(metadata.examples + 1) if offsets is None else offsets

    def lock(self, name: str) -> BaseFileLock:
        """A lock shared by this dump's writers. The system releases it when its holder dies."""
        (self.folder / "locks").mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder / "locks" / name)

    def done(self) -> np.ndarray:
        """Which examples are on disk."""
        with writing_to(self.folder, "cache_dir"), self.lock("write"):
            return np.ones(self.metadata.examples, bool) if self._finished() else self._states() != _TO_DO

    def write(self, rows: Sequence[Sequence[int]], vectors: np.ndarray, truncated: Sequence[bool]) -> None:
        """Stores the i-th vector of each layer, or the i-th run of tokens, as each of the examples `rows[i]`."""
        layers, *_, length, width = self.metadata.shape
        slabs = vectors.reshape(layers, vectors.shape[1], -1, width)  # with an axis of heads
        places = sorted((row, i) for i, copies in enumerate(rows) for row in copies)
        starts = np.cumsum([0, *np.diff(self._offsets)[[copies[0] for copies in rows]]])
        examples, numbers = np.transpose(places)
        sources, targets = rows_of(starts, numbers), rows_of(self._offsets, examples)
        # Rows that are neighbours in the file are written at once.
        cuts = np.flatnonzero(np.diff(targets, prepend=-2, append=-2) != 1)
        row_bytes = width * self.metadata.stored_dtype.itemsize
        runs = (np.column_stack([cuts[:-1], cuts[1:], targets[cuts[:-1]]]) * row_bytes).tolist()
        # Opening and closing under the lock also keeps hosts coherent on a network file system.
        with writing_to(self.folder, "cache_dir"), self.lock("write"):
            if self._finished():
                return
            start = map_array(self._partial, self.metadata).offset
            with self._partial.open("r+b") as file:
                for slab, (layer, head) in enumerate(np.ndindex(layers, slabs.shape[2])):
                    content = memoryview(slabs[layer, sources, head].astype(self.metadata.stored_dtype).tobytes())
                    for first, end, target in runs:
                        file.seek(start + slab * length * row_bytes + target)
                        file.write(content[first:end])
                file.flush()
                os.fsync(file.fileno())
            states = self._states()
            for row, i in places:
                states[row] = _TRUNCATED if truncated[i] else _DONE
            write_atomically(self._progress, states.tobytes(), "cache_dir")

    def finish(self, method: str) -> None:
        """Publishes the dump, unless another process has."""
        with writing_to(self.folder, "cache_dir"), self.lock("write"):
            if self._finished():
                return
            states = self._states()
            if (states == _TO_DO).any():
                raise InputError(f"The dump in {self.folder} was restarted by another run. Run the command again.")
            metadata = replace(self.metadata, truncated=int((states == _TRUNCATED).sum()), method=method)
            write_atomically(self.folder / METADATA_FILE, metadata.to_bytes(), "cache_dir")
            self._partial.replace(self.folder / ARRAY_FILE)
            self._progress.unlink()

    def _finished(self) -> bool:
        return (self.folder / ARRAY_FILE).exists()

    def _states(self) -> np.ndarray:
        return np.fromfile(self._progress, np.uint8)

    def _can_join(self) -> bool:
        with suppress(DamagedDumpError, FileNotFoundError):
            if self._finished():
                Dump(self.folder)
                return True
            Metadata.read(self.folder)
            map_array(self._partial, self.metadata)
            read_offsets(self.folder, self.metadata)
            return len(self._states()) == self.metadata.examples
        return False

    def _start(self, tokens: Sequence[Sequence[str]]) -> None:
        for stale in (self._progress, self._partial, self.folder / ARRAY_FILE):
            stale.unlink(missing_ok=True)
        size = self.metadata.stored_bytes
        check_free_space(self.folder, size)
        write_atomically(self.folder / METADATA_FILE, self.metadata.to_bytes(), "cache_dir")
        if self.metadata.tokens:
            write_atomically(self.folder / TOKENS_FILE, json.dumps(tokens).encode(), "cache_dir")
            with replacing(self.folder / OFFSETS_FILE, "cache_dir") as stream:
                np.save(stream, np.cumsum([0, *map(len, tokens)]))
        try:
            with self._partial.open("wb") as file:
                header = {"descr": self.metadata.stored_dtype.str, "fortran_order": False, "shape": self.metadata.shape}
                np.lib.format.write_array_header_1_0(file, header)
                file.truncate(file.tell() + size)
                if hasattr(os, "posix_fallocate"):  # claims the space now rather than hours in
                    os.posix_fallocate(file.fileno(), file.tell(), size)
        except OSError:
            self._partial.unlink(missing_ok=True)
            raise
        write_atomically(self._progress, bytes(self.metadata.examples), "cache_dir")


def check_free_space(folder: Path, needed: int) -> None:
    """Refuses dumps that will not fit in a folder, which is created if need be."""
    with writing_to(folder, "cache_dir"):
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError(errno.EACCES, "it is read-only")
        free = shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(
            f"The activations need {needed / 1e9:.2f} GB, but {folder} has only {free / 1e9:.2f} GB of free space. "
            "Free some disk space, choose another cache_dir (--cache_dir), or ask for fewer layers or examples."
        )


def rows_of(bounds: np.ndarray, chosen: ArrayLike) -> np.ndarray:
    """The rows `bounds[i]:bounds[i + 1]` of each chosen i, one after another."""
    starts, counts = bounds[:-1].take(np.asarray(chosen)), np.diff(bounds).take(np.asarray(chosen))
    return np.repeat(starts - counts.cumsum() + counts, counts) + np.arange(counts.sum())
