"""Loading a model and its tokenizer, or borrowing the caller's and handing it back unchanged."""

import logging.handlers
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import cache
from typing import Any

import torch
import transformers
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from extract.adapters import adapter_weights, apply_adapter, base_alone, base_class, replicate, unwrapped
from extract.hooked_model import UNUSED_WEIGHTS, max_positions, named_blocks, text_stack
from extract.placement import check_device_map, choose_placement
from extract.prompts import PromptTokenizer
from extract.quantized import quantizer, weight_bytes, weights_only
from extract.sites import check_sites
from extract.towers import tower_size
from probing_jax.activations.extraction import Extraction
from probing_jax.errors import InputError
from probing_jax.models.dtypes import mixes_on_cpu
from probing_jax.models.info import CAUSAL_CLASSES, ModelSize
from probing_jax.models.locate import Location, explain_load_failure, locate
from probing_jax.models.sources import ModelSource, TokenizerSource
from probing_jax.models.towers import Family, family_of

_PHRASE = "the cat sat on the mat"


@contextmanager
def opened(
    model: ModelSource, tokenizer: TokenizerSource, settings: Extraction, head: bool = False
) -> Iterator[tuple[PreTrainedModel, PreTrainedTokenizerBase]]:
    """A model ready for inference, with its language-model head if `head`, and its tokenizer."""
    tokenizer = load_tokenizer(model, tokenizer, settings)
    if isinstance(model, torch.nn.Module):
        loaded = _callers_model(unwrapped(model), settings, head)
    else:
        loaded = _load_model(os.fspath(model), settings, head)
    # The caller's autocast would change the numbers behind the back of the recorded dtype.
    no_autocast = torch.autocast("cuda" if loaded.device.type == "cuda" else "cpu", enabled=False)
    with _borrowed(loaded, settings), weights_only(loaded), torch.inference_mode(), no_autocast:
        yield loaded, tokenizer


def load_config(name: str, settings: Extraction) -> PretrainedConfig:
    location = locate(name, settings.revision)
    config = _from_pretrained(transformers.AutoConfig, location.base, settings)
    replicate(config, location)
    return config


def _skeleton(name: str, settings: Extraction) -> PreTrainedModel:
    """The model as it was saved, but without weights, which takes no memory and no download."""
    config = load_config(name, settings)
    is_causal = any(kind.endswith(CAUSAL_CLASSES) for kind in config.architectures or ())
    head = is_causal and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    with _loading(name), torch.device("meta"):
        return _auto_class(config, head).from_config(config, trust_remote_code=settings.trust_remote_code)


def placed(name: str, settings: Extraction) -> Extraction:
    """The settings with the dtype and the device that the model will get."""
    location = locate(name, settings.revision)
    skeleton = cache(lambda: _skeleton(name, settings))
    in_bfloat16 = location.stored_dtype() == "bfloat16"
    found = choose_placement(
        settings, in_bfloat16, lambda dtype: weight_bytes(skeleton(), dtype, location, settings.quantize)
    )
    is_mixed = settings.dtype == "auto" and found.names_cpu and mixes_on_cpu(location, settings)
    return replace(found, dtype="mixed") if is_mixed else found


def measure(model: ModelSource, tokenizer: TokenizerSource, settings: Extraction) -> ModelSize:
    """The model's size, once it has passed those of a run's checks that need no weights."""
    if isinstance(model, torch.nn.Module):
        built = _callers_model(unwrapped(model), replace(settings, untrained=None), head=False)
        has_head, stored = built.get_output_embeddings() is not None, 0
    else:
        check_device_map(settings.device_map)
        built, location = _skeleton(os.fspath(model), settings), locate(os.fspath(model), settings.revision)
        stored = weight_bytes(built, location.stored_dtype(), location)
        has_head = type(built.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        has_head = has_head or _is_multimodal_decoder(built.config)
    if family_of(built.config.to_dict()):
        return tower_size(built, settings.sites, stored)
    stack = text_stack(built)
    if settings.blocks:
        named_blocks(built, settings.blocks)
    check_sites(stack, settings.sites)
    # A tokenizer is downloaded only where its chat template is in question.
    if settings.chat or not isinstance(model, str) or locate(model, settings.revision).base.weights():
        PromptTokenizer(load_tokenizer(model, tokenizer, settings), settings, max_positions(stack))
    config = stack.config.get_text_config()
    causal = has_head and not looks_ahead(stack)
    return ModelSize(config.num_hidden_layers, config.hidden_size, built.num_parameters(), stored, causal)


def looks_ahead(stack: torch.nn.Module) -> bool:
    return not all(getattr(module, "is_causal", True) for module in stack.modules())


def load_tokenizer(model: ModelSource, tokenizer: TokenizerSource, settings: Extraction) -> PreTrainedTokenizerBase:
    """The tokenizer given, the one that it names, or the model's own. For images or clips it is a processor."""
    is_named = isinstance(model, str | os.PathLike)
    config = locate(str(model), settings.revision).config() if is_named else model.config.to_dict()  # type: ignore[union-attr,operator]
    if family := family_of(config):
        return _load_processor(model, tokenizer, settings, family)
    found: PreTrainedTokenizerBase
    if isinstance(tokenizer, str | os.PathLike):
        with _loading(name := os.fspath(tokenizer)):
            found = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=settings.trust_remote_code)
    else:
        found = _own_tokenizer(model, settings) if tokenizer is None else tokenizer
    decoded = str(found.decode(found.encode(_PHRASE, add_special_tokens=False)))
    if decoded.strip() == _PHRASE.replace(" ", ""):
        raise InputError(
            f"The tokenizer of {found.name_or_path or 'this model'} drops spaces: {_PHRASE!r} comes back as "
            f"{decoded!r}, so the model would read other texts than yours. Some versions of transformers (this is "
            f"{transformers.__version__}) build such tokenizers wrongly. Upgrade it, set tokenizer_class to "
            "PreTrainedTokenizerFast in the model's tokenizer_config.json, or pass a tokenizer of that class."
        )
    return found


def _load_processor(model: ModelSource, given: Any, settings: Extraction, family: Family) -> Any:
    """Pillow's backend is taken even where torchvision is installed, since the two resize differently."""
    is_image = family.kind == "image"
    if given is not None and not isinstance(given, str | os.PathLike):
        found = getattr(given, "image_processor" if is_image else "feature_extractor", given)
        if not isinstance(
            found, transformers.ImageProcessingMixin if is_image else transformers.SequenceFeatureExtractor
        ):
            raise InputError(f"A model of {family.kind}s takes its processor as tokenizer, not {type(given).__name__}.")
        return found
    loader = transformers.AutoImageProcessor if is_image else transformers.AutoFeatureExtractor
    options: dict[str, Any] = {"backend": "pil"} if is_image else {}
    if given is not None:
        with _loading(name := os.fspath(given)):
            return loader.from_pretrained(name, trust_remote_code=settings.trust_remote_code, **options)
    if not (name := model if isinstance(model, str) else getattr(model, "name_or_path", "")):
        raise InputError("This model was not loaded from a name or a folder, so pass its processor too, as tokenizer.")
    location = locate(name, settings.revision)
    has_own = any(location.folder.glob("*processor_config.json"))
    return _from_pretrained(loader, location if has_own else location.base, settings, **options)


def _own_tokenizer(model: ModelSource, settings: Extraction) -> PreTrainedTokenizerBase:
    if not (name := model if isinstance(model, str) else getattr(model, "name_or_path", "")):
        raise InputError("This model was not loaded from a name or a folder, so pass its tokenizer too.")
    tokenizer = _from_pretrained(transformers.AutoTokenizer, locate(name, settings.revision).of_tokenizer, settings)
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # what transformers makes up when the files are missing
        raise InputError(f"The model {name!r} has no tokenizer files. Save its tokenizer beside it, or pass one.")
    return tokenizer


def _auto_class(config: PretrainedConfig, head: bool) -> Any:
    if head and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and _is_multimodal_decoder(config):
        return transformers.AutoModelForImageTextToText
    own_classes = getattr(config, "auto_map", None) or {}
    causal = head or ("AutoModelForCausalLM" in own_classes and "AutoModel" not in own_classes)
    return transformers.AutoModelForCausalLM if causal else transformers.AutoModel


def _is_multimodal_decoder(config: PretrainedConfig) -> bool:
    """Whether this is a causal language model with a vision tower, as Mistral 3 is."""
    is_decoder = not getattr(config, "is_encoder_decoder", False)
    return is_decoder and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def _callers_model(model: PreTrainedModel, settings: Extraction, head: bool) -> PreTrainedModel:
    if settings.quantize:
        raise InputError(
            "quantize works while a model loads, and this one is loaded already. Pass its name, or load it quantised."
        )
    if settings.untrained is None:
        return model
    own_dtype = "bfloat16" if model.dtype == torch.bfloat16 else "float32"
    is_spread = len({parameter.device for parameter in model.parameters()}) > 1
    dtype, device_map = own_dtype if settings.dtype == "auto" else settings.dtype, "auto" if is_spread else model.device
    return _untrained(model, replace(settings, dtype=dtype, device_map=str(device_map)), head)


def _untrained(like: PreTrainedModel, settings: Extraction, head: bool) -> PreTrainedModel:
    """A new model of the class and config of `like`, with seeded random weights.

    They are drawn on the CPU and without a head that is not needed, so that a seed gives the same blocks on any device,
    whatever the model was saved with.
    """
    like = like if head else like.base_model  # type: ignore[assignment]
    config, dtype = deepcopy(like.config), getattr(torch, settings.weights_dtype)
    vars(config).pop("quantization_config", None)
    with _loading(str(like.name_or_path), downloads=False), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.untrained or 0)
        with torch.device("cpu"):
            weights = type(like)._from_config(config, dtype=dtype).state_dict()
        options = {"dtype": dtype, "device_map": settings.device_map, **quantizer(settings)}
        return type(like).from_pretrained(None, config=config, state_dict=weights, **options)


def _load_model(name: str, settings: Extraction, head: bool) -> PreTrainedModel:
    location, settings = locate(name, settings.revision), placed(name, settings)
    where = "several devices" if settings.device_map == "auto" else settings.device_map
    kinds = ", ".join(filter(None, [None if settings.untrained is None else "untrained", settings.quantize]))
    weights = f" with {kinds} weights" if kinds else ""
    products = " with bfloat16 products" if settings.dtype == "mixed" and not head else ""
    print(f"PyTorch runs {name}{weights} on {where}, in {settings.weights_dtype}{products}.", file=sys.stderr)
    if settings.untrained is not None:
        return _untrained(_skeleton(name, settings), settings, head)
    if location.adapts:
        with _loading(name):
            adapter = adapter_weights(location)
        loader = base_class(location, adapter)
    else:
        loader = _auto_class(load_config(name, settings), head)
    dtype = getattr(torch, settings.weights_dtype)
    with base_alone(location) as base:
        options = {"dtype": dtype, "device_map": settings.device_map, **quantizer(settings)}
        model, report = _from_pretrained(loader, base, settings, **options, output_loading_info=True)
    # An adapter for a classifier gives its base model a head that is never run.
    needed = f"{model.base_model_prefix}." if model.base_model is not model and not head else ""
    missing = (key for key in report["missing_keys"] if key.startswith(needed))
    if absent := sorted(key for key in missing if not any(part in key for part in UNUSED_WEIGHTS)):
        raise InputError(
            f"The model {name!r} lacks {len(absent)} weights that {type(model).__name__} needs, such as {absent[0]}, "
            f"and they would be random. Use a whole checkpoint{' of a causal language model' if head else ''}."
        )
    if location.adapts:
        with _loading(name):
            apply_adapter(model, location, adapter)
    return model


def _from_pretrained(loader: Any, location: Location, settings: Extraction, **options: object) -> Any:
    if location.commit:  # the very commit that is in the cache key
        is_here = bool(location.weights()) and (location.folder / "tokenizer.json").exists()
        options.update(revision=location.commit, local_files_only=is_here and not settings.trust_remote_code)
    with _loading(location.name, downloads=not location.weights()):
        return loader.from_pretrained(location.source, trust_remote_code=settings.trust_remote_code, **options)


@contextmanager
def _loading(name: str, downloads: bool = True) -> Iterator[None]:
    """Explains failures with what transformers logged on the way, which often holds the cause.

    After a success that log becomes warnings, but for its report on weights: the head is left out on purpose.
    """
    library, log = transformers.utils.logging, logging.handlers.BufferingHandler(capacity=1000)
    log.setLevel(logging.WARNING)
    log.addFilter(lambda record: "LOAD REPORT" not in record.getMessage())
    logger, hide_bars = library.get_logger(), library.is_progress_bar_enabled() and not downloads
    handlers, logger.handlers = logger.handlers, [log]
    if hide_bars:
        library.disable_progress_bar()
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise explain_load_failure(name, error, [record.getMessage() for record in log.buffer]) from error
    finally:
        logger.handlers = handlers
        if hide_bars:
            library.enable_progress_bar()
    for record in log.buffer:
        warnings.warn(f"transformers, on loading {name}: {record.getMessage()}", stacklevel=3)


@contextmanager
def _borrowed(model: PreTrainedModel, settings: Extraction) -> Iterator[None]:
    """Turns dropout off and float16 into float32 for a while. Otherwise a loaded model keeps its own dtype."""
    modes = [(module, module.training) for module in model.modules()]
    originals: list[tuple[torch.Tensor, torch.Tensor | torch.dtype]] = []
    dtype = torch.float32 if settings.dtype == "auto" else getattr(torch, settings.weights_dtype)
    try:
        model.eval()
        if model.dtype == torch.float16 or (settings.dtype != "auto" and model.dtype != dtype):
            # Rotary frequencies are float32 buffers, and must stay so.
            narrow = [buffer for buffer in model.buffers() if buffer.element_size() < 4]
            for tensor in (*model.parameters(), *narrow):
                if tensor.is_floating_point() and not hasattr(tensor, "quant_state"):  # packed bits may pose as floats
                    # Widening loses nothing, so it can be undone without keeping a second copy.
                    originals.append((tensor, tensor.dtype if tensor.element_size() < dtype.itemsize else tensor.data))
                    tensor.data = tensor.data.to(dtype)
        yield
    finally:
        for tensor, original in originals:
            tensor.data = tensor.data.to(original) if isinstance(original, torch.dtype) else original
        for module, training in modes:
            module.training = training
