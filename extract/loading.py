"""Loading a model and its tokenizer, or borrowing the caller's and handing it back unchanged."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from probing_jax.activations.cache import API_PREFIX
from probing_jax.activations.extraction import Extraction
from probing_jax.errors import InputError
from probing_jax.models.locate import explain_load_failure, locate
from probing_jax.models.ranks import rank_and_count
from probing_jax.support.manifests import digest

_UNUSED_WEIGHTS = ("pooler.", "vision_tower.", "multi_modal_projector.")


@contextmanager
def opened(model: Any, tokenizer: Any, settings: Extraction, head: bool = False) -> Iterator[tuple[Any, Any]]:
    """A model ready for inference, with its language-model head if `head`, and its tokenizer."""
    model = os.fspath(model) if isinstance(model, os.PathLike) else model
    if isinstance(model, str) and model.startswith(API_PREFIX):
        raise InputError(f"{model} is an embedding API, with no layers to patch or steer. Use a local causal model.")
    if not isinstance(model, str | torch.nn.Module):
        raise InputError(f"model must be a hub name, a folder or a transformers model, not {type(model).__name__}.")
    tokenizer = load_tokenizer(model, tokenizer, settings)
    if isinstance(model, str):
        model = _load_model(model, settings, head)
    with _borrowed(model, settings), torch.inference_mode():
        yield model, tokenizer


def load_config(name: str, settings: Extraction) -> Any:
    return _from_pretrained(transformers.AutoConfig, name, settings)


def load_tokenizer(model: Any, tokenizer: Any, settings: Extraction) -> Any:
    """The tokenizer given, the one that it names, or the model's own."""
    if tokenizer is not None and not isinstance(tokenizer, str | os.PathLike):
        return tokenizer
    if tokenizer is not None:
        with _loading(os.fspath(tokenizer)):
            return transformers.AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=settings.trust_remote_code)
    name = model if isinstance(model, str) else getattr(model, "name_or_path", "")
    if not name:
        raise InputError("This model was not loaded from a name or a folder, so pass its tokenizer too.")
    tokenizer = _from_pretrained(transformers.AutoTokenizer, name, settings)
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # what transformers makes up when the files are missing
        raise InputError(f"The model {name!r} has no tokenizer files. Save its tokenizer beside it, or pass one.")
    return tokenizer


def weights_hash(model: Any) -> str:
    """Identifies a loaded model by content."""
    content = hashlib.sha256(model.config.to_json_string(use_diff=False).encode())
    for name, tensor in model.state_dict().items():
        content.update(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode())
        content.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
    return content.hexdigest()


def tokenizer_hash(tokenizer: Any) -> str:
    """Identifies a tokenizer by content, apart from the padding and truncation that its last call left behind."""
    if hasattr(tokenizer, "backend_tokenizer"):
        rules = {**json.loads(tokenizer.backend_tokenizer.to_str()), "padding": None, "truncation": None}
    else:
        rules = {"vocabulary": tokenizer.get_vocab(), "options": repr(tokenizer.init_kwargs)}
    return digest([rules, tokenizer.chat_template, tokenizer.all_special_ids, tokenizer.model_input_names])


def choose_placement(settings: Extraction) -> tuple[torch.dtype, Any]:
    """The dtype and the device map to load a model with."""
    device_map: Any = dict(settings.device_map) if isinstance(settings.device_map, Mapping) else settings.device_map
    if device_map == "auto" and not torch.cuda.is_available():
        device_map = "cpu"
    elif device_map == "auto" and rank_and_count()[1] > 1:
        device_map = f"cuda:{int(os.environ.get('LOCAL_RANK', '0')) % torch.cuda.device_count()}"
    if settings.dtype != "auto":
        return getattr(torch, settings.dtype), device_map
    on_gpu = device_map not in ("cpu", {"": "cpu"}) and torch.cuda.is_available()
    return torch.bfloat16 if on_gpu and torch.cuda.is_bf16_supported() else torch.float32, device_map


def _load_model(name: str, settings: Extraction, head: bool) -> Any:
    config = load_config(name, settings)
    own_classes = getattr(config, "auto_map", None) or {}
    causal = head or ("AutoModelForCausalLM" in own_classes and "AutoModel" not in own_classes)
    dtype, device_map = choose_placement(settings)
    model, report = _from_pretrained(
        transformers.AutoModelForCausalLM if causal else transformers.AutoModel,
        name,
        settings,
        dtype=dtype,
        device_map=device_map,
        output_loading_info=True,
    )
    if absent := sorted(key for key in report["missing_keys"] if not any(part in key for part in _UNUSED_WEIGHTS)):
        raise InputError(
            f"The model {name!r} lacks {len(absent)} weights that {type(model).__name__} needs, such as {absent[0]}, "
            f"and they would be random. Use a whole checkpoint{' of a causal language model' if head else ''}."
        )
    return model


def _from_pretrained(loader: Any, name: str, settings: Extraction, **options: Any) -> Any:
    location = locate(name, settings.revision)
    if location.commit:  # the very commit that is in the cache key
        is_here = bool(location.weights()) and (location.folder / "tokenizer.json").exists()
        options.update(revision=location.commit, local_files_only=is_here and not settings.trust_remote_code)
    with _loading(name, downloads=not location.weights()):
        source = name if location.commit else location.folder
        return loader.from_pretrained(source, trust_remote_code=settings.trust_remote_code, **options)


@contextmanager
def _loading(name: str, downloads: bool = True) -> Iterator[None]:
    """Explains failures, and hides transformers' report on the head that we leave out on purpose."""
    logging = transformers.utils.logging
    verbosity, hide_bars = logging.get_verbosity(), logging.is_progress_bar_enabled() and not downloads
    logging.set_verbosity_error()
    if hide_bars:
        logging.disable_progress_bar()
    try:
        yield
    except Exception as error:
        raise explain_load_failure(name, error) from error
    finally:
        logging.set_verbosity(verbosity)
        if hide_bars:
            logging.enable_progress_bar()


@contextmanager
def _borrowed(model: Any, settings: Extraction) -> Iterator[None]:
    """Turns dropout off and float16 into float32 for a while. Otherwise a loaded model keeps its own dtype."""
    modes = [(module, module.training) for module in model.modules()]
    originals = []
    dtype = torch.float32 if settings.dtype == "auto" else getattr(torch, settings.dtype)
    try:
        model.eval()
        if model.dtype == torch.float16 or (settings.dtype != "auto" and model.dtype != dtype):
            # Rotary frequencies are float32 buffers, and must stay so.
            narrow = [buffer for buffer in model.buffers() if buffer.element_size() < 4]
            for tensor in (*model.parameters(), *narrow):
                if tensor.is_floating_point():
                    originals.append((tensor, tensor.data))
                    tensor.data = tensor.data.to(dtype)
        yield
    finally:
        for tensor, data in originals:
            tensor.data = data
        for module, training in modes:
            module.training = training
