"""A plan's folder: `plan.json`, and one Orbax checkpoint per finished layer.

The same files let a killed run resume and give `load_probe` its weights. A layer is there whole or not at all, and
nothing in it depends on how the work was cut, so a run may resume on other devices.
"""

import json
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from operator import itemgetter
from pathlib import Path
from typing import Any

import jax

from probing_jax.backend.devices import is_primary, wait_for_hosts
from probing_jax.errors import InputError
from probing_jax.results.migrations import migrated_outcome
from probing_jax.support.files import writing_to
from probing_jax.support.manifests import read_versioned, require_same, write_json
from probing_jax.train.outcomes import LayerOutcome

FORMAT_VERSION = 2
PLAN_FILE = "plan.json"


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()

    def begin(self, settings: Mapping[str, Any], about: Mapping[str, Any]) -> None:
        """Starts the folder, or checks that what it holds was fitted with the same `settings`."""
        if (self.folder / PLAN_FILE).exists():
            require_same(self.read()["settings"], settings, self.folder)
        else:
            self._write({"format_version": FORMAT_VERSION, "settings": settings, **about})

    def read(self) -> dict[str, Any]:
        return read_versioned(self.folder / PLAN_FILE, FORMAT_VERSION)

    def annotate(self, **fields: Any) -> None:
        if is_primary() and (known := self.read()) | fields != known:
            self._write(known | fields)

    def has(self, layer: int) -> bool:
        return self._path(layer).is_dir()

    def save(self, layer: int, outcome: LayerOutcome) -> None:
        """Every host calls this, as Orbax requires, and the first one writes."""
        _uninterrupted(self._save, layer, outcome)

    def _save(self, layer: int, outcome: LayerOutcome) -> None:
        # Positions serve as keys, since the names of probes are the user's and may hold any character.
        tree = {str(i): arrays for i, arrays in enumerate(outcome.values())}
        draft = self.folder / "unfinished"
        with writing_to(self.folder, also=(ValueError, RuntimeError)):
            if is_primary():
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir()
            wait_for_hosts("cleared the draft")
            _orbax().save(draft / self._path(layer).name, tree)
            if is_primary():
                (draft / self._path(layer).name).rename(self._path(layer))
                draft.rmdir()

    def load(self, layer: int, names: list[str], head: int | None = None) -> LayerOutcome:
        """Where a layer has heads, every array has a leading axis of them unless one is chosen."""
        if head is not None:
            return jax.tree.map(itemgetter(head), self.load(layer, names))
        path = self._path(layer)
        try:
            tree = _read_arrays(path / "state")
            return {name: migrated_outcome(tree[str(i)]) for i, name in enumerate(names)}
        except Exception as error:  # TensorStore reports damage in many ways.
            cause = json.dumps(str(error)[:120])
            raise InputError(
                f"The checkpoint {path} is truncated or damaged ({cause}). Delete that one folder and repeat the "
                "command, which fits its layer again. The other layers are unharmed."
            ) from None

    def _path(self, layer: int) -> Path:
        return self.folder / f"layer_{layer:03d}"

    def _write(self, content: Mapping[str, Any]) -> None:
        if is_primary():
            write_json(self.folder / PLAN_FILE, content)


def _read_arrays(path: Path) -> dict[str, Any]:
    """An Orbax checkpoint as NumPy arrays. Orbax's own reader starts JAX, on a GPU that a model may need."""
    import tensorstore

    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": {"driver": "file", "path": f"{path}/"}}).result()
    tree: dict[str, Any] = {}
    for leaf in json.loads((path / "_METADATA").read_text())["tree_metadata"].values():
        keys = [each["key"] for each in leaf["key_metadata"]]
        parent = reduce(lambda branch, key: branch.setdefault(key, {}), keys[:-1], tree)
        if leaf["value_metadata"]["skip_deserialize"]:  # An empty dict.
            parent[keys[-1]] = {}
            continue
        array = tensorstore.open({"driver": "zarr3"}, kvstore=store / f"{'.'.join(keys)}/", read=True).result()
        parent[keys[-1]] = array.read().result()
    return tree


def _uninterrupted(function: Callable[..., Any], *arguments: Any) -> Any:
    """Orbax cannot clean up after Ctrl-C. That reaches only the main thread, which then waits for this one."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


def _orbax() -> Any:
    """Imported on first use, because that takes seconds."""
    from orbax.checkpoint import v1

    return v1
