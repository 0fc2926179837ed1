"""What the experiments ask of a model, whether it is named and runs in a child process, or is loaded and runs here."""

import os
import shutil
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from probing_jax.activations.cache import API_PREFIX, Request
from probing_jax.activations.dump import UNCACHED, Dump
from probing_jax.activations.extraction import MACHINE_SETTINGS, Extraction, Output
from probing_jax.activations.space import check_free_space
from probing_jax.errors import InputError
from probing_jax.models.child import run_in_child
from probing_jax.models.info import ModelInfo, describe_model
from probing_jax.models.interventions import PatchResult, Steering, SteerResult
from probing_jax.models.locate import locate, model_revision
from probing_jax.support.files import StrPath, cache_root
from probing_jax.support.manifests import digest

if TYPE_CHECKING:
    from torch.nn import Module
    from transformers import PreTrainedTokenizerBase

ModelSource: TypeAlias = "StrPath | Module"
"""A hub name, a folder, `openai:NAME` or a loaded model."""
TokenizerSource: TypeAlias = "StrPath | PreTrainedTokenizerBase | None"
"""None stands for the one saved with the model."""
Dumps = dict[str, dict[Output, Dump]]


class Model(ABC):
    """A model and its tokenizer. Nothing is loaded until a method has to run it."""

    def __init__(self, name: str, source: ModelSource, tokenizer: TokenizerSource, in_child: bool) -> None:
        self.name, self._source, self._tokenizer, self._in_child = name, source, tokenizer, in_child

    @abstractmethod
    def describe(self, settings: Extraction) -> ModelInfo:
        """Its size and family. Refuses settings that the model cannot be run with."""

    @abstractmethod
    def revision(self, settings: Extraction, cache_dir: StrPath | None) -> str:
        """A string that changes whenever the model does."""

    def saved_extraction(self, dump: Dump, settings: Extraction) -> dict[str, Any] | None:
        """What scoring needs to read new texts as `dump` was read; None if the model cannot be found by name."""
        return None

    def dumps(self, datasets: Mapping[str, Iterable[str]], settings: Extraction, cache_dir: StrPath | None) -> Dumps:
        """Activations on several named lists of texts, as `dumps[name][site, pooling]`.

        The model is loaded once, and only for what the cache lacks. Under torchrun every rank makes this call, the
        ranks split the texts, and each returns when the dumps are whole.
        """
        return self._dumps(self.revision(settings, cache_dir), datasets, settings, cache_root(cache_dir))

    def patch(self, pairs: Sequence[Sequence[str]], answers: Sequence[str], settings: Extraction) -> PatchResult:
        """The patching grid of (clean, corrupted) pairs. `settings` say how to load the model."""
        return PatchResult.from_fields(self._run("patch", settings, pairs=pairs, answers=answers))

    def steer(self, steering: Steering, settings: Extraction) -> SteerResult:
        """The model's answers under each shift. `settings` say how to load the model, and give the length limit."""
        return SteerResult(**self._run("steer", settings, steering=vars(steering)))

    def _dumps(self, revision: str, datasets: Mapping[str, Iterable[str]], settings: Extraction, cache: Path) -> Dumps:
        requests = {name: Request(self.name, revision, texts, settings, cache) for name, texts in datasets.items()}
        if missing := {name: request for name, request in requests.items() if request.missing()}:
            info = self.describe(settings)
            check_free_space(cache, sum(request.bytes_to_claim(info.depth, info.width) for request in missing.values()))
            texts = {name: request.texts for name, request in missing.items()}
            self._run("extract", settings, name=self.name, revision=revision, cache_dir=str(cache), datasets=texts)
        return {name: request.dumps() for name, request in requests.items()}

    def _run(self, task: str, settings: Extraction, **arguments: object) -> dict[str, Any]:
        """Runs one of `extract.tasks`, which is imported by name since it builds on this package."""
        if self._in_child:
            return run_in_child(task, self.name, settings, arguments)
        return import_module("extract.tasks").TASKS[task](self._source, self._tokenizer, settings, **arguments)


class NamedModel(Model):
    """A hub name, a folder or `openai:NAME`."""

    def describe(self, settings: Extraction) -> ModelInfo:
        return describe_model(self.name, settings)

    def revision(self, settings: Extraction, cache_dir: StrPath | None) -> str:
        files = model_revision(self.name, settings, cache_dir)
        return files if self._tokenizer is None else digest([files, self._run("hash", settings)["tokenizer"]])

    def saved_extraction(self, dump: Dump, settings: Extraction) -> dict[str, Any] | None:
        if self._tokenizer is not None:
            return None
        name = self.name
        saved = {key: value for key, value in vars(settings).items() if key not in ("layers", *MACHINE_SETTINGS)}
        if not name.startswith(API_PREFIX):  # found again from another folder, and after the hub moves on
            location = locate(name, settings.revision)
            name = name if location.commit else str(location.folder)
            saved |= {"revision": location.commit, "dtype": dump.metadata.dtype}
        return {"model": name, "revision": dump.metadata.revision, "settings": saved}


class LoadedModel(Model):
    """The caller's own model. Its dumps are temporary unless a `cache_dir` is given, since a key cannot see hooks."""

    def describe(self, settings: Extraction) -> ModelInfo:
        return ModelInfo(self.name, **self._run("describe", settings)).checked(settings)

    def revision(self, settings: Extraction, cache_dir: StrPath | None) -> str:
        hashes = self._run("hash", settings)
        return digest([hashes["weights"], hashes["tokenizer"]])

    def dumps(self, datasets: Mapping[str, Iterable[str]], settings: Extraction, cache_dir: StrPath | None) -> Dumps:
        if cache_dir is not None:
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


class _Scratch:
    """A temporary cache, which goes with the last dump that refers to it."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="probing_jax-"))
        self.remove = weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)


def open_model(model: ModelSource, tokenizer: TokenizerSource = None, *, in_child: bool = True) -> Model:
    """A named model runs in a child process, which returns all of its memory, unless it comes with a tokenizer."""
    if isinstance(model, str | os.PathLike):
        return NamedModel(os.fspath(model), os.fspath(model), tokenizer, in_child and tokenizer is None)
    if not hasattr(model, "named_modules") or not hasattr(model, "config"):
        raise InputError(f"model must be a hub name, a folder or a transformers model, not {type(model).__name__}.")
    return LoadedModel(getattr(model, "name_or_path", "") or type(model).__name__, model, tokenizer, in_child=False)
