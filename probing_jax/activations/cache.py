"""The cache of dumps: their keys, finding them, and listing and removing them."""

import itertools
import re
import shutil
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from probing_jax.activations.dump import ARRAY_FILE, Dump
from probing_jax.activations.extraction import DEFAULT_MAX_LENGTH, STREAM_SITES, Extraction, Output
from probing_jax.activations.metadata import DamagedDumpError, Metadata, stored_dtype
from probing_jax.activations.passages import Passages, as_passages
from probing_jax.activations.writer import PARTIAL_FILE
from probing_jax.errors import InputError
from probing_jax.support.files import StrPath, cache_root, writing_to
from probing_jax.support.manifests import digest

API_PREFIX = "openai:"
PATCHING_FOLDER = "patching"
SIZES_FOLDER = "sizes"

# Layers, sites and poolings choose among dumps; the rest change only speed, placement or what "auto" means.
_NOT_IN_KEY = {"layers", "sites", "poolings", "device_map", "batch_tokens", "pack", "may_mix"}
# These two reach the key through the model's revision.
_IN_REVISION = {"revision", "api_base_url"}
# Any later setting is in a key only where it is not at its default, so that adding one orphans no dump.
_ALWAYS_IN_KEY = {
    *("template", "chat", "chat_options", "max_length", "trim", "skip_first", "skip_special"),
    *("dtype", "trust_remote_code", "blocks"),
}
_KEY_VERSION = 4
_ENTRY_NAME = re.compile(r"[0-9a-f]{24}-[0-9a-f]{8}")


class Request:
    """One model's activations on one list of texts: where they belong in the cache, and which are there."""

    def __init__(
        self,
        model: str,
        revision: str,
        texts: Passages | Iterable[str],
        settings: Extraction,
        cache_dir: StrPath | None,
        old_versions: Sequence[int] = (3, 2, 1),
    ) -> None:
        """`settings` are resolved. Dumps under the `old_versions` of the key are served too."""
        passages = texts if isinstance(texts, Passages) else as_passages(texts)
        self.passages = passages.trimmed() if settings.trim else passages
        settings = replace(settings, chat=settings.chat or passages.are_conversations, max_length=settings.token_limit)
        self.model, self.revision, self.settings = model, revision, settings
        self.folder = cache_root(cache_dir) / "dumps"
        defaults = vars(type(settings)())
        self.recorded: dict[str, Any] = {
            name: value
            for name, value in vars(settings).items()
            if name in _ALWAYS_IN_KEY or (name not in _NOT_IN_KEY | _IN_REVISION and value != defaults[name])
        }
        self.recorded |= {"spans": True} if passages.spans else {}
        self._content = self.passages.fingerprint()
        self._old_versions = old_versions

    def stored_as(self, output: Output) -> Output:
        """An embedding API has one vector a text, whatever site and pooling are asked for."""
        return ("final", "api") if self.model.startswith(API_PREFIX) else output

    def key(self, output: Output, version: int = _KEY_VERSION, **changes: object) -> str:
        return digest([[version, self.revision, self._content, self.recorded | changes], self.stored_as(output)])[:24]

    def entry(self, output: Output, layers: Sequence[int]) -> Path:
        """The folder to write in."""
        return self.folder / f"{self.key(output)}-{digest(sorted(layers))[:8]}"

    def _finished(self, output: Output) -> Iterator[Path]:
        """The entries that hold this request's numbers, the newest kind of key first."""

        def entries(key: str) -> list[Path]:
            return sorted(path.parent for path in self.folder.glob(f"{key}-*/{ARRAY_FILE}"))

        yield from entries(self.key(output))
        # The key has the texts as they are after any trimming, and earlier releases had other defaults.
        limits = {self.settings.token_limit}
        if self._fits_in(min(*limits, DEFAULT_MAX_LENGTH)):
            limits.add(DEFAULT_MAX_LENGTH)
        for version, trim, limit in itertools.product(self._old_versions, (False, True), sorted(limits)):
            yield from entries(self.key(output, version, trim=trim, max_length=limit))
            # The first release's keys could say "auto" for any dtype.
            for folder in entries(self.key(output, version, trim=trim, max_length=limit, dtype="auto")):
                with suppress(DamagedDumpError):
                    if Metadata.read(folder).dtype == self.settings.dtype:
                        yield folder

    def _fits_in(self, tokens: int) -> bool:
        """Whether no prompt can be longer. A token has a character at least, and the template's {text} makes up for
        the special tokens."""
        prompts = (self.settings.template + text for text in self.passages.keys)
        return not self.settings.chat and all(prompt.isascii() and len(prompt) <= tokens for prompt in prompts)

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
        return layers * len(self.passages.texts) * width * stored_dtype(self.settings.storage).itemsize

    def dumps(self) -> dict[Output, Dump]:
        """Every dump asked for, once they are all there."""
        found = {output: dump for output in self.settings.outputs if (dump := self.find(output)) is not None}
        if len(found) < len(self.settings.outputs):
            raise InputError(f"A dump was removed from {self.folder} during the run. Run the same command again.")
        return found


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
    for folder in (PATCHING_FOLDER, SIZES_FOLDER) if "all" in names else ():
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
