"""A model's size and family, known before anything long starts."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from probing_jax.activations.cache import API_PREFIX
from probing_jax.activations.extraction import BLOCK_SITES, Extraction, resolve_layers
from probing_jax.errors import InputError
from probing_jax.models.child import run_in_child
from probing_jax.models.locate import locate

_DEPTH = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers")
_WIDTH = ("hidden_size", "n_embd", "d_model", "dim")
_API_WIDTHS = {"text-embedding-3-large": 3072}


@dataclass(frozen=True)
class ModelInfo:
    """What a model's config says. An embedding API has one layer, no parameters here, and a likely width."""

    name: str
    model_type: str
    depth: int
    width: int
    parameters: int  # counted where the weights are here, otherwise estimated
    download_bytes: int = 0  # 0 where the weights are here

    @property
    def family(self) -> str:
        """The same for a family's text-only, multimodal and mixture-of-experts members."""
        return self.model_type.removesuffix("_text").removesuffix("_moe")

    def checked(self, settings: Extraction) -> "ModelInfo":
        """Itself, once it is known to have the layers that the settings ask for."""
        if set(settings.sites) & set(BLOCK_SITES):
            self.resolve_layers(settings.layers)
        return self

    def resolve_layers(self, layers: Any) -> tuple[int, ...]:
        """Block numbers counted from zero, refusing those that the model lacks."""
        return resolve_layers(layers, self.depth, self.name)


def describe_model(model: str, settings: Extraction | None = None) -> ModelInfo:
    """Describes a hub name, a folder or `openai:NAME` without loading it. Refuses unknown models and layers."""
    settings = settings or Extraction()
    if model.startswith(API_PREFIX):
        if not (name := model.removeprefix(API_PREFIX)):
            raise InputError("Name a model after 'openai:', such as openai:text-embedding-3-small.")
        return ModelInfo(model, "openai", 1, _API_WIDTHS.get(name, 1536), 0, 0)
    location = locate(model, settings.revision)
    try:
        config = dict(json.loads((location.folder / "config.json").read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{location.folder / 'config.json'} is not a model's config ({error}).") from None
    text = {**config, **(config.get("text_config") or {})}
    depth, width = _first(text, _DEPTH), _first(text, _WIDTH)
    if not depth or not width:  # left to the defaults of the config's class, or under another name
        depth, width = run_in_child("describe", model, settings, {}).values()
    weights = location.weights()
    if not weights and not location.commit:
        raise InputError(f"The folder {model} lacks its weights, or some of them. Save or download the model again.")
    parameters = _count_parameters(weights) or _estimate_parameters(text, depth, width)
    download = 0
    if not weights:
        half = "16" in str(text.get("dtype") or text.get("torch_dtype"))
        download = _download_bytes(model, location.commit) or parameters * (2 if half else 4)
    model_type = str(config.get("model_type", "unknown"))
    return ModelInfo(model, model_type, depth, width, parameters, download).checked(settings)


def _first(config: dict[str, Any], names: tuple[str, ...]) -> int:
    return next((config[name] for name in names if isinstance(config.get(name), int)), 0)


def _count_parameters(weights: list[Path]) -> int:
    from safetensors import SafetensorError, safe_open

    count = 0
    for file in weights:
        if file.suffix != ".safetensors":
            continue
        try:
            with safe_open(file, "np") as tensors:
                parts = map(tensors.get_slice, tensors.keys())
                count += sum(math.prod(part.get_shape()) for part in parts if "F" in part.get_dtype())
        except (SafetensorError, OSError) as error:
            raise InputError(
                f"The weights in {file} are unreadable or damaged ({error}). Save or download them again."
            ) from None
    return count


def _estimate_parameters(config: dict[str, Any], depth: int, width: int) -> int:
    heads = _first(config, ("num_attention_heads", "n_head", "n_heads")) or 1
    head_width = _first(config, ("head_dim",)) or width // heads
    attention = 2 * width * head_width * (heads + (_first(config, ("num_key_value_heads",)) or heads))
    inner = _first(config, ("moe_intermediate_size", "intermediate_size", "ffn_dim", "hidden_dim")) or 4 * width
    experts = _first(config, ("num_experts", "num_local_experts", "n_routed_experts")) or 1
    gated = "num_key_value_heads" in config  # grouped queries and gated MLPs came in together
    tables = 1 if config.get("tie_word_embeddings", True) else 2
    block = attention + experts * (3 if gated else 2) * width * inner
    return depth * block + tables * _first(config, ("vocab_size",)) * width


def _download_bytes(model: str, commit: str | None) -> int:
    import huggingface_hub

    with suppress(Exception):  # only a figure for the plan, and the caller has an estimate
        files = huggingface_hub.model_info(model, revision=commit, files_metadata=True, timeout=10).siblings or []
        for start, end in (("model", ".safetensors"), ("pytorch_model", ".bin")):
            if size := sum(f.size or 0 for f in files if f.rfilename.startswith(start) and f.rfilename.endswith(end)):
                return size
    return 0
