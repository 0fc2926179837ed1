"""The modules that a sentence-transformers model puts after its transformer, which make site output."""

import json
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from probing_jax.activations.extraction import PLACEHOLDER, Extraction
from probing_jax.errors import InputError
from probing_jax.models.defaults import fetch
from probing_jax.models.locate import Location, file_hash, read_json
from probing_jax.support.files import StrPath
from probing_jax.support.manifests import digest
from probing_jax.support.phrases import listing

_KINDS = ("Dense", "LayerNorm", "Normalize", "Dropout")  # that may follow the pooling
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


class Module(NamedTuple):
    kind: str
    config: dict[str, Any]
    weights: Path | None = None


def sentence_modules(location: Location | None) -> list[Module]:
    """The model's general settings under the kind "Transformer", its pooling, and then the rest in order."""
    listed = _file(location.of_modules, "modules.json") if location else None
    if not location or not listed:
        raise InputError(
            "Site output is the embedding of a sentence-transformers model, and this one has no modules.json. Give "
            "the hub name or the folder of such a model, or read site final."
        )
    location = location.of_modules
    try:
        entries = [(entry["type"], PurePosixPath(entry["path"])) for entry in json.loads(listed.read_bytes())]
        kinds = [kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind for kind, _ in entries]
        if any(path.is_absolute() or ".." in path.parts for _, path in entries):
            raise ValueError("a module lies outside the model's folder")
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{listed} is not a list of modules ({error}). Save or download the model again.") from None
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= set(_KINDS):
        raise InputError(
            f"{location.name} has the modules {listing(kinds)}, but site output runs only a Transformer, a Pooling and "
            f"then any of {listing(_KINDS)}. Read site final, or save its embeddings and give those as --activations."
        )
    general = _config(location, "sentence_bert_config.json") | _config(location, "config_sentence_transformers.json")
    ways = general.get("modality_config") or {}
    is_plain = ways.get("text", {}).get("method_output_name", "last_hidden_state") == "last_hidden_state"
    if "message" in ways or general.get("processing_kwargs") or not is_plain:
        raise InputError(
            f"{location.name} prepares or reads texts in a way of its own (modality_config or processing_kwargs in its "
            "sentence_bert_config.json), which site output does not follow. Read site final, perhaps with --chat."
        )
    modules = [Module("Transformer", general)]
    for kind, (_, path) in zip(kinds[1:], entries[1:], strict=True):
        has_weights = kind in ("Dense", "LayerNorm")
        config = _config(location, f"{path}/config.json") if has_weights or kind == "Pooling" else {}
        files = (_file(location, f"{path}/{name}") for name in _WEIGHTS if has_weights)
        modules.append(Module(kind, config, next(filter(None, files), None)))
        if (has_weights and not modules[-1].weights) or ((has_weights or kind == "Pooling") and not config):
            raise InputError(f"{location.name} lacks files of its module {path}. Save or download the model again.")
    return modules


def with_modules(settings: Extraction, location: Location | None, cache_dir: StrPath | None) -> Extraction:
    """The settings with the hash of the modules, and with the prompt that the model puts before texts by default."""
    modules = sentence_modules(location)
    found = digest([[kind, config, weights and file_hash(weights, cache_dir)] for kind, config, weights in modules])[
        :16
    ]
    if settings.modules not in (None, found):
        raise InputError(
            "The model's pooling or dense modules have changed since the probes were fitted. Restore them."
        )
    general, template = modules[0].config, settings.template
    if template == PLACEHOLDER:
        template = ((general.get("prompts") or {}).get(general.get("default_prompt_name")) or "") + PLACEHOLDER
    if not template.startswith(PLACEHOLDER) and modules[1].config.get("include_prompt") is False:
        raise InputError(
            "This model leaves its prompt out of its pooling, which site output does not do. Read site final, with "
            "each whole text as its span."
        )
    return replace(settings, modules=found, template=template)


def _file(location: Location, name: str) -> Path | None:
    fetch(location, name)
    return file if (file := location.folder / name).is_file() else None


def _config(location: Location, name: str) -> dict[str, Any]:
    return read_json(file) if (file := _file(location, name)) else {}
