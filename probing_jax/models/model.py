"""What the experiments ask of a model, whether it is named and runs in a child process, or is loaded and runs here."""

import os
import platform
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from importlib import import_module, metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from probing_jax.activations.cache import API_PREFIX, Request, remembered
from probing_jax.activations.dump import Dump
from probing_jax.activations.extraction import (
    MACHINE_SETTINGS,
    ONE_LAYER_SITES,
    Extraction,
    Output,
    resolve_layers,
    template_warnings,
)
from probing_jax.activations.inputs import as_dataset, check_readable, distinct_inputs
from probing_jax.activations.metadata import UNCACHED
from probing_jax.activations.span_pairs import PairDump, distinct_spans
from probing_jax.errors import InputError
from probing_jax.models.api_info import api_base_url, api_config, check_api_can_read, measure_api
from probing_jax.models.autoencoders import with_autoencoders
from probing_jax.models.child import run_in_child
from probing_jax.models.defaults import follow_model
from probing_jax.models.dtypes import likely_dtypes
from probing_jax.models.info import ModelInfo, ModelSize
from probing_jax.models.interventions import PatchResult, Steering, SteerResult, check_answers
from probing_jax.models.locate import Location, check_loadable, find_here, locate
from probing_jax.models.old_dumps import valid_key_versions
from probing_jax.models.replies import Sampling, as_prompts, as_replies, stored_replies
from probing_jax.models.sentence_modules import with_modules
from probing_jax.models.sources import ModelSource, TokenizerSource
from probing_jax.models.towers import check_suits
from probing_jax.support.files import StrPath, cache_root
from probing_jax.support.manifests import digest

if TYPE_CHECKING:
    from probing_jax.data.dataset import Dataset

Readable: TypeAlias = "Dataset | Iterable[str] | Iterable[Sequence[Mapping[str, Any]]]"
Dumps = dict[str, dict[Output, Dump]]

_CHANGE_LOGITS = ("dtype", "quantize", "untrained", "blocks", "trust_remote_code")


class Model:
    """A hub name or a folder, of a model or of an adapter. Nothing is loaded until a method has to run it."""

    def __init__(self, name: str, source: ModelSource, tokenizer: TokenizerSource, in_child: bool) -> None:
        self.name, self._source, self._tokenizer, self._in_child = name, source, tokenizer, in_child

    def describe(self, settings: Extraction, cache_dir: StrPath | None = None) -> ModelInfo:
        """Its size and family. Refuses settings that the model cannot be run with."""
        self._check(settings)
        info = ModelInfo(self.name, self._config(settings), lambda: self._measure(settings, cache_dir))
        # The config does not count the caller's `blocks`.
        if settings.layers != "all" and not settings.blocks and set(settings.sites) - set(ONE_LAYER_SITES):
            resolve_layers(settings.layers, info.depth, self.name)
        return info

    def revision(self, settings: Extraction, cache_dir: StrPath | None) -> str:
        """A string that changes whenever the model does."""
        files = locate(self.name, settings.revision).revision(cache_dir)
        return files if self._tokenizer is None else digest([files, *self._run("hash", settings)])

    def location(self, settings: Extraction) -> Location | None:
        """Its files, if it has any."""
        return locate(self.name, settings.revision)

    def resolve(self, settings: Extraction, cache_dir: StrPath | None = None) -> Extraction:
        """The settings with all that they leave to the model's files, such as the pooling and the length limit."""
        location = self.location(settings)
        if self.name.startswith(API_PREFIX):
            return follow_model(settings, {}, None)
        if settings.sae:
            info = ModelInfo(
                self.name,
                self._config(settings),
                partial(self._measure, replace(settings, sae=(), sites="residual"), cache_dir),
            )
            settings = with_autoencoders(settings, info, cache_dir)
        if "output" in settings.sites:
            settings = with_modules(settings, location, cache_dir)
        return follow_model(settings, self._config(settings), location)

    def saved_extraction(self, dump: Dump, settings: Extraction) -> dict[str, Any] | None:
        """What scoring needs to read new texts as `dump` was read; None if the model cannot be found by name."""
        if not isinstance(self._source, str) or self._tokenizer is not None:
            return None
        name, location = self.name, self.location(settings)
        settings = follow_model(settings, self._config(settings), location)
        if location:  # found again from another folder, and after the hub moves on
            name, settings = location.source, replace(settings, revision=location.commit, dtype=dump.metadata.dtype)
        saved = {key: value for key, value in vars(settings).items() if key not in ("layers", *MACHINE_SETTINGS)}
        return {"model": name, "revision": dump.metadata.revision, "settings": saved}

    def inputs(self, given: Readable, settings: Extraction) -> "Dataset":
        """What the model is to read. Refuses texts, spans and settings that do not go together."""
        data = as_dataset(given)
        if self.name.startswith(API_PREFIX):
            check_api_can_read(self.name, settings, data.unit)
        check_suits(self.name, self._config(settings), data, settings)
        check_readable(data, settings)
        return data

    def dumps(self, datasets: Mapping[str, Readable], settings: Extraction, cache_dir: StrPath | None) -> Dumps:
        """Activations on several named datasets or lists of texts, as `dumps[name][site, pooling]`.

        The model is loaded once, and only for what the cache lacks. Under torchrun every rank makes this call, the
        ranks split the texts, and each returns when the dumps are whole.
        """
        settings, scratch = self.resolve(settings, cache_dir), None if self._caches(cache_dir) else _Scratch()
        revision = UNCACHED if scratch else self.revision(settings, cache_dir)
        cache = scratch.folder if scratch else cache_root(cache_dir)
        inputs, pairs = {}, {}
        for name, each in datasets.items():
            inputs[name], pairs[name] = distinct_spans(self.inputs(each, settings))
        asked = {name: self._request(revision, each, settings, cache) for name, each in inputs.items()}
        found = {name: request.dumps(scratch) for name, request in self._served(asked, settings, cache).items()}
        for name, own in pairs.items():
            if own is not None:
                found[name] = {output: PairDump(dump, own) for output, dump in found[name].items()}
        return found

    def patch(
        self,
        pairs: Sequence[Sequence[str]],
        answers: Sequence[str],
        settings: Extraction,
        cache_dir: StrPath | None = None,
    ) -> PatchResult:
        """The patching grid of (clean, corrupted) pairs, from the cache if it is there. `settings` load the model."""
        answers = check_answers(answers)

        def run() -> dict[str, Any]:
            self._check(settings)
            return asdict(self._run("patch", settings, pairs=pairs, answers=answers))

        key = [pairs, answers, {name: getattr(settings, name) for name in _CHANGE_LOGITS}]
        return PatchResult.from_fields(self._remembered("patching", key, run, settings, cache_dir))

    def steer(self, steering: Steering, settings: Extraction) -> SteerResult:
        """The model's answers under each shift. `settings` say how to load the model, and give the length limit."""
        self._check(settings)
        for message in template_warnings(steering.template):
            warnings.warn(message, stacklevel=2)
        return self._run("steer", self.resolve(settings), **vars(steering))

    def generate(
        self, given: Readable, sampling: Sampling, settings: Extraction, cache_dir: StrPath | None
    ) -> "Dataset":
        """Replies to each prompt. The model is loaded only for the batches that the cache lacks."""
        data = self.inputs(given, replace(settings, chat=True))
        prompts, scratch = as_prompts(data, settings), None if self._caches(cache_dir) else _Scratch()
        loading = {name: getattr(settings, name) for name in (*_CHANGE_LOGITS, "chat_options")}
        key = digest([scratch is None and self.revision(settings, cache_dir), prompts, vars(sampling), loading])
        folder = (scratch.folder if scratch else cache_root(cache_dir)) / "replies" / key[:24]
        numbers = range(len(prompts) * sampling.samples)
        if len(replies := stored_replies(folder)) < len(numbers):
            self.describe(settings, cache_dir).require_language_model()
            replies = self._run("generate", settings, prompts=prompts, sampling=sampling, folder=folder)
        return as_replies(data, prompts, [replies[number] for number in numbers])

    def _check(self, settings: Extraction) -> None:
        """Refuses a model that cannot be run with these settings, and warns of those that it has no use for."""
        check_loadable(location := locate(self.name, settings.revision), settings)
        if settings.revision and not location.commit:
            warnings.warn(f"{self.name} is a folder, so revision (--revision) changes nothing.", stacklevel=2)

    def _config(self, settings: Extraction) -> dict[str, Any]:
        return locate(self.name, settings.revision).config()

    def _measure(self, settings: Extraction, cache_dir: StrPath | None) -> ModelSize:
        """Measuring takes transformers, so the result is kept, with the warnings that came with it."""

        def run() -> tuple[dict[str, Any], list[str]]:
            with warnings.catch_warnings(record=True, action="always", category=UserWarning) as warned:
                return vars(self._run("measure", settings)), [str(each.message) for each in warned]

        versions = [metadata.version(name) for name in ("torch", "transformers")]
        machine = [platform.node(), os.environ.get("CUDA_VISIBLE_DEVICES"), *versions]
        key = [bool(locate(self.name, settings.revision).base.weights()), {**vars(settings), "layers": None}, machine]
        size, messages = self._remembered("sizes", key, run, settings, cache_dir)
        for message in messages:
            warnings.warn(message, stacklevel=2)
        return ModelSize(**size)

    def _caches(self, cache_dir: StrPath | None) -> bool:
        return isinstance(self._source, str) or cache_dir is not None

    def _remembered(
        self, folder: str, key: list[Any], run: Callable[[], Any], settings: Extraction, cache_dir: StrPath | None
    ) -> Any:
        if not self._caches(cache_dir):
            return run()
        return remembered(cache_dir, folder, [self.revision(settings, cache_dir), *key], run)

    def _request(self, revision: str, data: "Dataset", settings: Extraction, cache: Path) -> Request:
        inputs = distinct_inputs(data, settings.trim)
        folder = Path(self._tokenizer) if isinstance(self._tokenizer, str | os.PathLike) else None
        if self._tokenizer is None and (found := find_here(self.name, settings.revision)):
            folder = found.folder
        old_versions = valid_key_versions(inputs, settings, self._config(settings), folder, self._tokenizer)
        return Request(self.name, revision, inputs, settings, cache, old_versions)

    def _served(self, asked: Mapping[str, Request], settings: Extraction, cache: Path) -> dict[str, Request]:
        """The requests in the dtype that the cache has them in, once it has them."""

        def requests_in(dtype: str) -> dict[str, Request]:
            return {name: replace(each, settings=replace(settings, dtype=dtype)) for name, each in asked.items()}

        location = self.location(settings) if isinstance(self._source, str) and settings.dtype == "auto" else None
        own, *others = likely_dtypes(location, settings) if location else [settings.dtype]
        for requests in map(requests_in, [own, "float32"] if location and own == "mixed" else [own]):
            if not any(request.missing() for request in requests.values()):
                return requests
        for requests in map(requests_in, others):  # a cache that was filled on a GPU serves a TPU's host
            if all(request.is_served_by_auto() for request in requests.values()):
                return requests
        self.describe(settings, cache)
        return requests_in(self._run("extract", settings, requests=asked))

    def _run(self, task: str, settings: Extraction, **arguments: object) -> Any:
        """Runs one of `extract.tasks`, which is imported by name since it builds on this package."""
        if self.name.startswith(API_PREFIX) and task != "extract":
            raise InputError(f"{self.name} is an embedding API, which only gives vectors. Use a local model.")
        if self._in_child:
            return run_in_child(task, self.name, settings, arguments)
        return import_module("extract.tasks").run(task, self._source, self._tokenizer, settings, **arguments)


class ApiModel(Model):
    """`openai:NAME`."""

    def revision(self, settings: Extraction, cache_dir: StrPath | None) -> str:
        return digest([self.name, api_base_url(settings)])

    def location(self, settings: Extraction) -> None:
        return None

    def _check(self, settings: Extraction) -> None:
        check_api_can_read(self.name, settings)

    def _config(self, settings: Extraction) -> dict[str, Any]:
        return api_config(self.name)

    def _measure(self, settings: Extraction, cache_dir: StrPath | None) -> ModelSize:
        return measure_api(self.name)


class LoadedModel(Model):
    """The caller's own model. Its dumps are temporary unless a `cache_dir` is given, since a key cannot see hooks."""

    def revision(self, settings: Extraction, cache_dir: StrPath | None) -> str:
        return digest(self._run("hash", settings))

    def location(self, settings: Extraction) -> Location | None:
        return find_here(getattr(self._source, "name_or_path", ""))

    def _check(self, settings: Extraction) -> None:
        if settings.device_map != "auto" or settings.revision:
            warnings.warn("device_map and revision do not change a model that is already loaded.", stacklevel=2)

    def _config(self, settings: Extraction) -> dict[str, Any]:
        return self._source.config.to_dict()  # type: ignore[union-attr,operator]

    def _measure(self, settings: Extraction, cache_dir: StrPath | None) -> ModelSize:
        return self._run("measure", settings)


class _Scratch:
    """A temporary cache, which goes with the last dump that refers to it."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="probing_jax-"))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)


def open_model(model: ModelSource, tokenizer: TokenizerSource = None, *, in_child: bool = True) -> Model:
    """A named model runs in a child process, which returns all of its memory, unless it comes with a tokenizer."""
    is_loaded = hasattr(tokenizer, "all_special_ids") or hasattr(tokenizer, "model_input_names")  # or a processor
    if not (tokenizer is None or isinstance(tokenizer, str | os.PathLike) or is_loaded):
        raise InputError(f"tokenizer must be a name, a folder or a loaded one, not {type(tokenizer).__name__}.")
    if isinstance(model, str | os.PathLike):
        kind = ApiModel if (name := os.fspath(model)).startswith(API_PREFIX) else Model
        return kind(name, name, tokenizer, in_child and tokenizer is None)
    if not hasattr(model, "named_modules") or not hasattr(model, "config"):
        raise InputError(f"model must be a hub name, a folder or a transformers model, not {type(model).__name__}.")
    return LoadedModel(getattr(model, "name_or_path", "") or type(model).__name__, model, tokenizer, in_child=False)
