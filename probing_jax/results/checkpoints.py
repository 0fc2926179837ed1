"""A plan's folder: `plan.json`, and one checkpoint per finished layer.

The same files let a killed run resume and give `load_probe` its weights. A layer is there whole or not at all, and
nothing in it depends on how the work was cut, so a run may resume on other devices.
"""

import gzip
import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from operator import itemgetter
from pathlib import Path
from typing import Any

import jax
from flax import serialization

from probing_jax.backend.devices import is_primary, wait_for_hosts
from probing_jax.errors import InputError
from probing_jax.results.migrations import migrated_outcome, migrated_plan, read_orbax_checkpoint
from probing_jax.scores.records import Run
from probing_jax.scores.storage import load_run
from probing_jax.support.files import write_atomically, writing_to
from probing_jax.support.manifests import read_versioned, require_same, write_json
from probing_jax.train.outcomes import LayerOutcome

FORMAT_VERSION = 3
PLAN_FILE = "plan.json"
_ARRAYS_FILE = "arrays.msgpack.gz"  # Gzip is there for its checksum, and does not compress.
_MOST_IN_MEMORY = 2**26

Key = int | str
"""A block number; or "stack" or "mix", whose probes read all layers."""


class Checkpoints:
    resumes = True

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()

    def begin(self, settings: Mapping[str, Any], about: Mapping[str, Any]) -> None:
        """Starts the folder, or checks that what it holds was fitted with the same `settings`."""
        if (self.folder / PLAN_FILE).exists():
            require_same(self.read()["settings"], settings, self.folder)
        else:
            self._write({"format_version": FORMAT_VERSION, "settings": settings, **about})

    def read(self) -> dict[str, Any]:
        return migrated_plan(read_versioned(self.folder / PLAN_FILE, FORMAT_VERSION))

    def annotate(self, **fields: Any) -> None:
        if is_primary() and (known := self.read()) | fields != known:
            self._write(known | fields)

    def scores(self) -> Run:
        """The run that holds these probes' held-out scores."""
        return load_run(self.folder.parents[1])

    def has(self, layer: Key) -> bool:
        return self._path(layer).is_dir()

    def save(self, layer: Key, outcome: LayerOutcome) -> None:
        """Every host calls this, and the first one writes."""
        wait_for_hosts("fitted a layer")  # So that none still looks for the layers that are done.
        if is_primary():
            draft = self.folder / "unfinished"
            shutil.rmtree(draft, ignore_errors=True)
            write_atomically(draft / _ARRAYS_FILE, gzip.compress(_encoded(outcome), compresslevel=0, mtime=0))
            with writing_to(self.folder):
                draft.rename(self._path(layer))

    def load(self, layer: Key, names: list[str], head: int | None = None) -> LayerOutcome:
        """Where a layer has heads, every array has a leading axis of them unless one is chosen."""
        try:
            tree = self._tree(layer)
            outcome = {name: migrated_outcome(tree[str(i)]) for i, name in enumerate(names)}
        except Exception as error:  # Each library reports damage in its own ways.
            raise InputError(
                f"The checkpoint {self._path(layer)} is truncated or damaged ({json.dumps(str(error)[:120])}). Delete "
                "that one folder and repeat the command, which fits its layer again. The other layers are unharmed."
            ) from None
        return outcome if head is None else jax.tree.map(itemgetter(head), outcome)

    def load_places(self, layer: int, names: list[str], heads: int | None) -> list[LayerOutcome]:
        """An outcome for each of a layer's heads, or for the layer."""
        whole = self.load(layer, names)
        return [jax.tree.map(itemgetter(head), whole) for head in range(heads)] if heads else [whole]

    def _tree(self, layer: Key) -> Any:
        path = self._path(layer)
        if (path / "state").exists():
            return read_orbax_checkpoint(path / "state")
        return serialization.msgpack_restore(gzip.decompress((path / _ARRAYS_FILE).read_bytes()))

    def _path(self, layer: Key) -> Path:
        return self.folder / f"layer_{layer:0>3}"

    def _write(self, content: Mapping[str, Any]) -> None:
        if is_primary():
            write_json(self.folder / PLAN_FILE, content)


class TemporaryCheckpoints(Checkpoints):
    """Those of a run without a folder: in memory, or beyond 64 MB in a temporary file that ends with this object."""

    resumes = False

    def __init__(self) -> None:
        self.folder = Path("this result")  # As messages call it.
        self.run = Run()
        self._about: dict[str, Any] = {}
        self._extents: dict[Key, tuple[int, int]] = {}
        self._open(b"")

    def begin(self, settings: Mapping[str, Any], about: Mapping[str, Any]) -> None:
        self.annotate(settings=settings, **about)

    def read(self) -> dict[str, Any]:
        return self._about

    def annotate(self, **fields: Any) -> None:
        self._about |= json.loads(json.dumps(fields))

    def scores(self) -> Run:
        return self.run

    def has(self, layer: Key) -> bool:
        return layer in self._extents

    def save(self, layer: Key, outcome: LayerOutcome) -> None:
        with writing_to(Path(tempfile.gettempdir())):
            self._extents[layer] = self._file.seek(0, os.SEEK_END), self._file.write(_encoded(outcome))

    def _tree(self, layer: Key) -> Any:
        start, size = self._extents[layer]
        self._file.seek(start)
        return serialization.msgpack_restore(self._file.read(size))

    def _open(self, content: bytes) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY)  # noqa: SIM115
        self._file.write(content)
        weakref.finalize(self, self._file.close)

    def __getstate__(self) -> dict[str, Any]:
        """A result may be pickled, as when a worker process returns it."""
        self._file.seek(0)
        return vars(self) | {"_file": self._file.read()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open(state["_file"])


def _encoded(outcome: LayerOutcome) -> bytes:
    # Positions serve as keys, since the names of probes are the user's and may hold any character.
    return serialization.to_bytes(list(outcome.values()))
