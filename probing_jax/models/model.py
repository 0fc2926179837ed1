"""What the experiments ask of a model, whether it is named and runs in a child process, or is loaded and runs here."""

import json
import os
import platform
import shutil
import tempfile
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from importlib import import_module, metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from probing_jax.activations.cache import API_PREFIX, PATCHING_FOLDER, SIZES_FOLDER, Request
from probing_jax.activations.dump import Dump
from probing_jax.activations.extraction import MACHINE_SETTINGS, Extraction, Output, check_texts, template_warnings
from probing_jax.activations.passages import Passages, TextLike, as_passages, check_readable
from probing_jax.activations.revisions import UNCACHED
from probing_jax.errors import InputError
from probing_jax.models import gpu
from probing_jax.models.api_info import api_base_url, check_api_can_read, describe_api
from probing_jax.models.child import run_in_child
from probing_jax.models.defaults import follow_model
from probing_jax.models.info import ModelInfo, ModelSize, check_weights, hub_bytes
from probing_jax.models.interventions import PatchResult, Steering, SteerResult, check_answers
from probing_jax.models.locate import Location, check_quantizing, find_here, locate, require_peft
from probing_jax.models.mixed import mixes_on_cpu
from probing_jax.models.old_dumps import valid_key_versions
from probing_jax.models.sources import ModelSource, TokenizerSource
from probing_jax.support.files import StrPath, cache_root, write_atomically
from probing_jax.support.manifests import digest, read_versioned

if TYPE_CHECKING:
    from probing_jax.data.dataset import Dataset

Readable: TypeAlias = "Dataset | Passages | Iterable[TextLike]"
Datasets: TypeAlias = "Mapping[str, Readable]"
Dumps = dict[str, dict[Output, Dump]]

_PATCHING_VERSION = 1
_SIZE_VERSION = 1
_MEASURERS = ("torch", "transformers")
_CHANGE_LOGITS = ("dtype", "quantize", "untrained", "blocks", "trust_remote_code")


class Model(ABC):
    """A model and its tokenizer. Nothing is loaded until a method has to run it."""

    def __init__(self, name: str, source: ModelSource, tokenizer: TokenizerSource, in_child: bool) -> None:
        self.name, self._source, self._tokenizer, self._in_child = name, source, tokenizer, in_child

    @abstractmethod
    def describe(self, settings: Extraction, cache_dir: StrPath | None = None) -> ModelInfo:
        """Its size and family. Refuses settings that the model cannot be run with."""

    @abstractmethod
    def revision(self, settings: Extraction, cache_dir: StrPath | None) -> str:
        """A string that changes whenever the model does."""

    def resolve(self, settings: Extraction) -> Extraction:
        """The settings with the pooling and the length limit that suit this model, where they leave those open."""
        return follow_model(settings, self._config(settings), self._location(settings))

    def saved_extraction(self, dump: Dump, settings: Extraction) -> dict[str, Any] | None:
        """What scoring needs to read new texts as `dump` was read; None if the model cannot be found by name."""
        return None

    def passages(self, data: Readable, settings: Extraction) -> Passages:
        """What the model is to read. Refuses texts, spans and settings that do not go together."""
        check_readable(passages := as_passages(data), settings)
        return passages

    def dumps(self, datasets: Datasets, settings: Extraction, cache_dir: StrPath | None) -> Dumps:
        """Activations on several named datasets or lists of texts, as `dumps[name][site, pooling]`.

        The model is loaded once, and only for what the cache lacks. Under torchrun every rank makes this call, the
        ranks split the texts, and each returns when the dumps are whole.
        """
        return self._dumps(self.revision(settings, cache_dir), datasets, settings, cache_root(cache_dir))

    def patch(
        self,
        pairs: Sequence[Sequence[str]],
        answers: Sequence[str],
        settings: Extraction,
        cache_dir: StrPath | None = None,
    ) -> PatchResult:
        """The patching grid of (clean, corrupted) pairs, from the cache if it is there. `settings` load the model."""
        check_texts(prompt for pair in pairs for prompt in pair)
        answers = check_answers(answers)
        file = None
        if self._caches(cache_dir):
            loading = {name: getattr(settings, name) for name in _CHANGE_LOGITS}
            key = digest([self.revision(settings, cache_dir), pairs, answers, loading])
            file = cache_root(cache_dir) / PATCHING_FOLDER / f"{key[:24]}.json"
            if file.exists():
                return PatchResult.from_fields(read_versioned(file, _PATCHING_VERSION)["result"])
        self._check_runnable(settings)
        result = PatchResult.from_fields(self._run("patch", settings, pairs=pairs, answers=answers))
        if file:
            content = {"format_version": _PATCHING_VERSION, "result": asdict(result)}
            write_atomically(file, json.dumps(content, default=np.ndarray.tolist).encode(), "cache_dir")
        return result

    def steer(self, steering: Steering, settings: Extraction) -> SteerResult:
        """The model's answers under each shift. `settings` say how to load the model, and give the length limit."""
        self._check_runnable(settings)
        for message in template_warnings(steering.template):
            warnings.warn(message, stacklevel=2)
        return SteerResult(**self._run("steer", self.resolve(settings), **vars(steering)))

    @abstractmethod
    def _check_runnable(self, settings: Extraction) -> None:
        """Refuses a model whose layers cannot be run, and warns of settings that it has no use for."""

    @abstractmethod
    def _config(self, settings: Extraction) -> dict[str, Any]: ...

    @abstractmethod
    def _location(self, settings: Extraction) -> Location | None:
        """The files that may declare a pooling and a length limit."""

    def _caches(self, cache_dir: StrPath | None) -> bool:
        return True

    def _likely_dtypes(self, settings: Extraction) -> list[str]:
        """The dtype that this machine would run, told without asking PyTorch, and those that another might."""
        return [settings.dtype]

    def _old_versions(self, passages: Passages, settings: Extraction) -> list[int]:
        folder = Path(self._tokenizer) if isinstance(self._tokenizer, str | os.PathLike) else None
        if self._tokenizer is None and (found := find_here(self.name, settings.revision)):
            folder = found.folder
        return valid_key_versions(passages, settings, self._config(settings), folder, self._tokenizer)

    def _dumps(self, revision: str, datasets: Datasets, settings: Extraction, cache: Path) -> Dumps:
        settings = self.resolve(settings)
        texts = {name: self.passages(each, settings) for name, each in datasets.items()}
        old = {name: self._old_versions(each, settings) for name, each in texts.items()}

        def requests_in(dtype: str) -> dict[str, Request]:
            exact = replace(settings, dtype=dtype)
            return {name: Request(self.name, revision, texts[name], exact, cache, old[name]) for name in texts}

        def served() -> dict[str, Request]:
            own, *others = self._likely_dtypes(settings)
            as_good = ["float32"] if (settings.dtype, own) == ("auto", "mixed") else []
            for requests in map(requests_in, [own, *as_good]):
                if not any(request.missing() for request in requests.values()):
                    return requests
            for requests in map(requests_in, others):  # a cache that was filled on a GPU serves a TPU's host
                if all(request.is_served_by_auto() for request in requests.values()):
                    return requests
            self.describe(settings, cache)
            plain = {name: (each.texts, each.spans) for name, each in texts.items()}
            work = {"name": self.name, "revision": revision, "datasets": plain, "old_versions": old}
            return requests_in(self._run("extract", settings, cache_dir=str(cache), **work)["dtype"])

        return {name: request.dumps() for name, request in served().items()}

    def _run(self, task: str, settings: Extraction, **arguments: object) -> dict[str, Any]:
        """Runs one of `extract.tasks`, which is imported by name since it builds on this package."""
        if self._in_child:
            return run_in_child(task, self.name, settings, arguments)
        return import_module("extract.tasks").run(task, self._source, self._tokenizer, settings, **arguments)


class NamedModel(Model):
    """A hub name or a folder, of a model or of an adapter."""

    def describe(self, settings: Extraction, cache_dir: StrPath | None = None) -> ModelInfo:
        self._check_runnable(settings)
        location = locate(self.name, settings.revision)
        base = location.base

        def measure() -> ModelSize:
            size = self._measured(settings, cache_dir)
            estimate = size.parameters * (2 if "16" in base.stored_dtype() else 4)
            downloads = not base.weights() and settings.untrained is None
            return replace(size, download_bytes=hub_bytes(base) or estimate) if downloads else size

        return ModelInfo(self.name, location.config(), measure).checked(settings)

    def revision(self, settings: Extraction, cache_dir: StrPath | None) -> str:
        files = locate(self.name, settings.revision).revision(cache_dir)
        return files if self._tokenizer is None else digest([files, self._run("hash", settings)["tokenizer"]])

    def saved_extraction(self, dump: Dump, settings: Extraction) -> dict[str, Any] | None:
        location = locate(self.name, settings.revision)  # found again from another folder, and after the hub moves on
        exact = replace(settings, revision=location.commit, dtype=dump.metadata.dtype)
        return _saved(location.source, dump, self.resolve(exact)) if self._tokenizer is None else None

    def _measured(self, settings: Extraction, cache_dir: StrPath | None) -> ModelSize:
        """Measuring takes transformers, so the result is kept, with the warnings that came with it."""
        location = locate(self.name, settings.revision)
        asked = {name: value for name, value in vars(settings).items() if name != "layers"}
        machine = [platform.node(), os.environ.get("CUDA_VISIBLE_DEVICES"), *map(metadata.version, _MEASURERS)]
        key = digest([self.revision(settings, cache_dir), bool(location.base.weights()), asked, machine])
        file = cache_root(cache_dir) / SIZES_FOLDER / f"{key[:24]}.json"
        try:
            known = read_versioned(file, _SIZE_VERSION)
        except InputError:  # absent or damaged
            with warnings.catch_warnings(record=True, action="always", category=UserWarning) as warned:
                size = self._run("measure", settings)
            known = {"format_version": _SIZE_VERSION, "size": size, "warnings": [str(w.message) for w in warned]}
            with suppress(InputError):  # the cache may be read-only
                write_atomically(file, json.dumps(known).encode(), "cache_dir")
        for message in known["warnings"]:
            warnings.warn(message, stacklevel=2)
        return ModelSize(**known["size"])

    def _check_runnable(self, settings: Extraction) -> None:
        location = locate(self.name, settings.revision)
        require_peft(location)
        check_quantizing(location, settings.quantize)
        if settings.untrained is None:
            check_weights(location.base)
        if settings.revision and not location.commit:
            warnings.warn(f"{self.name} is a folder, so revision (--revision) changes nothing.", stacklevel=2)

    def _config(self, settings: Extraction) -> dict[str, Any]:
        return locate(self.name, settings.revision).config()

    def _location(self, settings: Extraction) -> Location | None:
        location = locate(self.name, settings.revision)
        return location if (location.folder / "modules.json").exists() else location.base

    def _likely_dtypes(self, settings: Extraction) -> list[str]:
        if settings.dtype != "auto":
            return [settings.dtype]
        location, own = locate(self.name, settings.revision), "float32"
        if location.stored_dtype() == "bfloat16":
            capability = 0 if settings.names_cpu else gpu.nvidia_capability()
            if capability >= gpu.BFLOAT16_CAPABILITY:
                own = "bfloat16"
            elif not capability and mixes_on_cpu(location, settings):
                own = "mixed"
        possible = ["float32", "bfloat16", "mixed"] if settings.may_mix else ["float32", "bfloat16"]
        return [own, *(dtype for dtype in possible if dtype != own)]


class ApiModel(Model):
    """`openai:NAME`."""

    def describe(self, settings: Extraction, cache_dir: StrPath | None = None) -> ModelInfo:
        return describe_api(self.name, settings)

    def revision(self, settings: Extraction, cache_dir: StrPath | None) -> str:
        return digest([self.name, api_base_url(settings)])

    def saved_extraction(self, dump: Dump, settings: Extraction) -> dict[str, Any] | None:
        return _saved(self.name, dump, self.resolve(settings))

    def passages(self, data: Readable, settings: Extraction) -> Passages:
        check_api_can_read(self.name, settings, passages := as_passages(data))
        return super().passages(passages, settings)

    def _check_runnable(self, settings: Extraction) -> None:
        raise InputError(f"{self.name} is an embedding API, which cannot be patched or steered. Use a local model.")

    def _config(self, settings: Extraction) -> dict[str, Any]:
        return {}

    def _location(self, settings: Extraction) -> Location | None:
        return None


class LoadedModel(Model):
    """The caller's own model. Its dumps are temporary unless a `cache_dir` is given, since a key cannot see hooks."""

    def describe(self, settings: Extraction, cache_dir: StrPath | None = None) -> ModelInfo:
        self._check_runnable(settings)
        config = self._config(settings)
        return ModelInfo(self.name, config, lambda: ModelSize(**self._run("measure", settings))).checked(settings)

    def revision(self, settings: Extraction, cache_dir: StrPath | None) -> str:
        hashes = self._run("hash", settings)
        return digest([hashes["weights"], hashes["tokenizer"]])

    def _check_runnable(self, settings: Extraction) -> None:
        if settings.device_map != "auto" or settings.revision:
            warnings.warn(
                "device_map and revision neither move nor change a model that is already loaded.", stacklevel=2
            )

    def _config(self, settings: Extraction) -> dict[str, Any]:
        return self._source.config.to_dict()  # type: ignore[union-attr,operator]

    def _location(self, settings: Extraction) -> Location | None:
        return find_here(getattr(self._source, "name_or_path", ""))

    def _caches(self, cache_dir: StrPath | None) -> bool:
        return cache_dir is not None

    def dumps(self, datasets: Datasets, settings: Extraction, cache_dir: StrPath | None) -> Dumps:
        if self._caches(cache_dir):
            return super().dumps(datasets, settings, cache_dir)
        scratch = _Scratch()
        try:
            dumps = self._dumps(UNCACHED, datasets, settings, scratch.folder)
        except BaseException:
            scratch.remove()
            raise
        for outputs in dumps.values():
            for dump in outputs.values():
                dump.owner = scratch
        return dumps


def _saved(name: str, dump: Dump, settings: Extraction) -> dict[str, Any]:
    saved = {key: value for key, value in vars(settings).items() if key not in ("layers", *MACHINE_SETTINGS)}
    return {"model": name, "revision": dump.metadata.revision, "settings": saved}


class _Scratch:
    """A temporary cache, which goes with the last dump that refers to it."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="probing_jax-"))
        self.remove = weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)


def open_model(model: ModelSource, tokenizer: TokenizerSource = None, *, in_child: bool = True) -> Model:
    """A named model runs in a child process, which returns all of its memory, unless it comes with a tokenizer."""
    if not (tokenizer is None or isinstance(tokenizer, str | os.PathLike) or hasattr(tokenizer, "all_special_ids")):
        raise InputError(f"tokenizer must be a name, a folder or a loaded one, not {type(tokenizer).__name__}.")
    if isinstance(model, str | os.PathLike):
        kind = ApiModel if (name := os.fspath(model)).startswith(API_PREFIX) else NamedModel
        return kind(name, name, tokenizer, in_child and tokenizer is None)
    if not hasattr(model, "named_modules") or not hasattr(model, "config"):
        raise InputError(f"model must be a hub name, a folder or a transformers model, not {type(model).__name__}.")
    return LoadedModel(getattr(model, "name_or_path", "") or type(model).__name__, model, tokenizer, in_child=False)
