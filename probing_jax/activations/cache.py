"""The cache of dumps: their keys, finding them, and listing and removing them."""

import itertools
import json
import re
import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from probing_jax.activations.dump import ARRAY_FILE, Dump
from probing_jax.activations.extraction import DEFAULT_MAX_LENGTH, STREAM_SITES, Extraction, Output
from probing_jax.activations.inputs import Input, content_hash
from probing_jax.activations.metadata import DamagedDumpError, Metadata
from probing_jax.activations.writer import PARTIAL_FILE
from probing_jax.errors import InputError
from probing_jax.support.files import StrPath, cache_root, write_atomically, writing_to
from probing_jax.support.manifests import digest, read_versioned

API_PREFIX = "openai:"
_OTHER_FOLDERS = ("patching", "sizes", "replies")

# These choose among dumps, reach the key through the model's revision, or change only speed and what "auto" means.
_NOT_IN_KEY = {
    *("layers", "sites", "poolings", "revision", "api_base_url", "device_map", "batch_tokens", "pack", "may_mix"),
    *("modules", "sae", "sae_check", "latents"),  # see `recorded_for`
}
# Any later setting is in a key only where it is not at its default, so that adding one orphans no dump.
_ALWAYS_IN_KEY = {
    *("template", "chat", "chat_options", "max_length", "trim", "skip_first", "skip_special"),
    *("dtype", "trust_remote_code", "blocks"),
}
_KEY_VERSION = 4
_ENTRY_NAME = re.compile(r"[0-9a-f]{24}-[0-9a-f]{8}")


@dataclass(frozen=True)
class Request:
    """One model's activations on one dataset: where they belong in the cache, and which are there.

    `settings` are resolved. Dumps under the `old_versions` of the key are served too.
    """

    model: str
    revision: str
    inputs: Sequence[Input]
    settings: Extraction
    cache: Path
    old_versions: Sequence[int] = (3, 2, 1)

    @property
    def examples(self) -> int:
        return sum(len(rows) for each in self.inputs for rows in each.rows)

    @cached_property
    def recorded(self) -> dict[str, Any]:
        """The settings that change a number."""
        defaults = vars(type(self.settings)())
        found = {
            name: value
            for name, value in vars(self.settings).items()
            if name in _ALWAYS_IN_KEY or (name not in _NOT_IN_KEY and value != defaults[name])
        }
        found["chat"] |= not isinstance(self.inputs[0].text, str)
        found["max_length"] = self.settings.token_limit
        return found | ({"spans": True} if self.inputs[0].spans else {})

    def recorded_for(self, site: str) -> dict[str, Any]:
        """With what decides the numbers of this site alone."""
        settings, sae = self.settings, {str(each.layer): f"{each.site} {each.hash}" for each in self.settings.sae}
        own: dict[str, dict] = {
            "output": {"modules": settings.modules},
            "sae": {"sae": sae, "latents": settings.latents, "unchecked": not settings.sae_check},
        }
        return self.recorded | {name: value for name, value in own.get(site, {}).items() if value}

    @cached_property
    def _content(self) -> str:
        return content_hash(self.inputs)

    def stored_as(self, output: Output) -> Output:
        """An embedding API has one vector a text, whatever site and pooling are asked for."""
        return ("final", "api") if self.model.startswith(API_PREFIX) else output

    def key(self, output: Output, version: int = _KEY_VERSION, **changes: object) -> str:
        recorded = self.recorded_for(output[0]) | changes
        return digest([[version, self.revision, self._content, recorded], self.stored_as(output)])[:24]

    def entry(self, output: Output, layers: Sequence[int]) -> Path:
        """The folder to write in."""
        return self.cache / "dumps" / f"{self.key(output)}-{digest(sorted(layers))[:8]}"

    def _finished(self, output: Output) -> Iterator[Path]:
        """The entries that hold this request's numbers, the newest kind of key first."""

        def entries(key: str) -> list[Path]:
            return sorted(path.parent for path in self.cache.glob(f"dumps/{key}-*/{ARRAY_FILE}"))

        yield from entries(self.key(output))
        # The key has the texts as they are after any trimming, and earlier releases had other defaults.
        limits = {self.settings.token_limit}
        if self._fits_in(min(*limits, DEFAULT_MAX_LENGTH)):
            limits.add(DEFAULT_MAX_LENGTH)
        for version, trim, limit in itertools.product(self.old_versions, (False, True), sorted(limits)):
            yield from entries(self.key(output, version, trim=trim, max_length=limit))
            # The first release's keys could say "auto" for any dtype.
            for folder in entries(self.key(output, version, trim=trim, max_length=limit, dtype="auto")):
                with suppress(DamagedDumpError):
                    if Metadata.read(folder).dtype == self.settings.dtype:
                        yield folder

    def _fits_in(self, tokens: int) -> bool:
        """Whether no prompt can be longer. A token has a character at least, and the template's {text} makes up for
        the special tokens."""
        prompts = (f"{self.settings.template}{each.text}" for each in self.inputs)
        return not self.recorded["chat"] and all(prompt.isascii() and len(prompt) <= tokens for prompt in prompts)

    def find(self, output: Output) -> Dump | None:
        """A finished dump that holds at least the layers asked for."""
        for folder in self._finished(output):
            try:
                dump = Dump(folder)
            except DamagedDumpError as error:
                warnings.warn(f"{error} It will be extracted again.", stacklevel=2)
                continue
            layers = self.settings.layers_at(dump.metadata.site, dump.metadata.depth)
            if self.settings.layers == "all":
                layers = tuple(layer for layer in layers if layer not in dump.metadata.lacking)
            if set(layers) <= set(dump.layers):
                return Dump(folder, layers)
        return None

    def is_served_by_auto(self) -> bool:
        """Whether every dump is there, from a run that left the dtype to its machine."""
        dumps = [self.find(output) for output in self.settings.outputs]
        return all(dump is not None and dump.metadata.dtype_was_auto for dump in dumps)

    def missing(self) -> list[Output]:
        absent = (self.stored_as(output) for output in self.settings.outputs if self.find(output) is None)
        return list(dict.fromkeys(absent))

    def bytes_to_claim(self, depth: int, width: int) -> int:
        """The disk space of the missing dumps that have not been begun, as far as these two numbers tell it."""
        wanted = [(o, self.settings.layers_at(o[0], depth)) for o in self.missing() if o[0] in STREAM_SITES]
        layers = sum(len(each) for output, each in wanted if not (self.entry(output, each) / PARTIAL_FILE).exists())
        return layers * self.examples * width * (4 if self.settings.storage == "float32" else 2)

    def dumps(self, owner: object = None) -> dict[Output, Dump]:
        """Every dump asked for, once they are all there. They keep the `owner` of a temporary cache alive."""
        found = {output: dump for output in self.settings.outputs if (dump := self.find(output)) is not None}
        if len(found) < len(self.settings.outputs):
            raise InputError(f"A dump was removed from {self.cache} during the run. Run the same command again.")
        for dump in found.values():
            dump.owner = owner
        return found


def remembered(cache_dir: StrPath | None, folder: str, key: object, compute: Callable[[], Any]) -> Any:
    """The plain values that `compute` gave under this key, or gives now."""
    file = cache_root(cache_dir) / folder / f"{digest(key)[:24]}.json"
    with suppress(InputError, KeyError):  # absent or damaged
        return read_versioned(file, 1)["result"]
    content = {"format_version": 1, "result": compute()}
    with suppress(InputError):  # the cache may be read-only
        write_atomically(file, json.dumps(content, default=np.ndarray.tolist).encode())
    return content["result"]


@dataclass(frozen=True)
class CacheEntry:
    """One dump in the cache. `state` is complete, partial (it will be resumed), damaged or newer format."""

    name: str
    path: Path
    state: str
    bytes: int
    modified: datetime
    metadata: Metadata | None

    def __str__(self) -> str:
        line = f"{self.name}  {self.bytes / 1e6:9.1f} MB  {self.modified:%Y-%m-%d %H:%M}  {self.state:<8}"
        if about := self.metadata:
            line += f"  {about.model}  {about.site}/{about.pooling}  {' x '.join(map(str, about.shape))}"
        return line


def list_cache(cache_dir: StrPath | None = None) -> list[CacheEntry]:
    """The dumps in a cache, oldest first. Each prints as one line."""
    folders = (cache_root(cache_dir) / "dumps").glob("*")
    entries = [_entry(folder) for folder in folders if _ENTRY_NAME.fullmatch(folder.name) and folder.is_dir()]
    return sorted(entries, key=lambda entry: entry.modified)


def remove_from_cache(names: str | Iterable[str], cache_dir: StrPath | None = None) -> list[CacheEntry]:
    """Removes and returns the entries named by their name, its first six characters or more, their model, or "all"."""
    entries, chosen = list_cache(cache_dir), {}
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        matches = {
            entry.name: entry
            for entry in entries
            if name == "all"
            or (len(name) >= 6 and entry.name.startswith(name))
            or (entry.metadata and entry.metadata.model == name)
        }
        if not matches and name != "all":
            raise InputError(
                f"No entry or model in the cache {cache_root(cache_dir)} is called {name!r}, so nothing was removed. "
                "List the cache to see the names."
            )
        chosen.update(matches)
    for entry in chosen.values():
        with writing_to(entry.path, "cache_dir"):
            shutil.rmtree(entry.path)
    for folder in _OTHER_FOLDERS if "all" in names else ():
        shutil.rmtree(cache_root(cache_dir) / folder, ignore_errors=True)
    return list(chosen.values())


def _entry(folder: Path) -> CacheEntry:
    metadata, state = None, "partial"
    try:
        metadata = Metadata.read(folder)
        if (folder / ARRAY_FILE).exists():
            Dump(folder)
            state = "complete"
    except DamagedDumpError:
        state = "damaged"
    except InputError:
        state = "newer format"
    size = sum(file.stat().st_size for file in folder.glob("activations.*"))
    return CacheEntry(folder.name, folder, state, size, datetime.fromtimestamp(folder.stat().st_mtime), metadata)
