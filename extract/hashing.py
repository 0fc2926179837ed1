"""Knowing a loaded model or tokenizer by its content."""

import hashlib
import json
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from extract.adapters import adapter_state
from extract.hooked_model import UNUSED_WEIGHTS, text_stack
from extract.loading import load_tokenizer
from probing_jax.activations.extraction import Extraction
from probing_jax.errors import InputError
from probing_jax.models.sources import TokenizerSource
from probing_jax.support.manifests import digest

_SAMPLED = 1024  # numbers of each weight


def content_hashes(model: Any, tokenizer: TokenizerSource, settings: Extraction) -> list[str]:
    """Of a loaded model's weights, and of the tokenizer."""
    weights = [] if isinstance(model, str) else [weights_hash(model)]
    return [*weights, _tokenizer_hash(load_tokenizer(model, tokenizer, settings))]


def weights_hash(model: PreTrainedModel) -> str:
    """Covers the config, every weight, the state of adapters and the attention implementation."""
    content, weights = hashlib.sha256(model.config.to_json_string(use_diff=False).encode()), model.state_dict()
    for name, tensor in weights.items():
        if tensor.is_meta:
            raise InputError(f"{name} is offloaded, so the model cannot be known by its weights. Pass its name.")
        content.update(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode())
        content.update(_raw(tensor))
    unusual = adapter_state(model)
    # Casting a model also rounds its rotary frequencies, which loading it in that dtype does not.
    unusual += [name for name, x in model.named_buffers() if "freq" in name and x.element_size() < 4]
    # Eager attention and sdpa differ only in rounding, but for a soft cap, which sdpa leaves out.
    attention, config = model.config._attn_implementation, model.config.get_text_config()
    if attention != "sdpa" and (attention != "eager" or getattr(config, "attn_logit_softcapping", None)):
        unusual.append(str(attention))
    content.update("".join(unusual).encode())
    return content.hexdigest()


def weights_sample(model: PreTrainedModel) -> str | None:
    """A quick hash that one set of weights has whatever its name, head and dtype. None if some are offloaded."""
    stack = text_stack(model)
    content = hashlib.sha256("".join(adapter_state(stack)).encode())
    for name, tensor in stack.named_parameters():
        if tensor.is_meta:
            return None
        if not any(part in name for part in UNUSED_WEIGHTS):
            content.update(_raw(_plain(tensor).flatten()[:: tensor.numel() // _SAMPLED | 1].to(torch.bfloat16)))
    return content.hexdigest()[:16]


def _tokenizer_hash(tokenizer: PreTrainedTokenizerBase) -> str:
    """Leaves out the padding and truncation that its last call left behind. A processor is its settings."""
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        return digest([type(tokenizer).__name__, tokenizer.to_json_string()])
    if hasattr(tokenizer, "backend_tokenizer"):
        rules = {**json.loads(tokenizer.backend_tokenizer.to_str()), "padding": None, "truncation": None}
    else:
        rules = {"vocabulary": tokenizer.get_vocab(), "options": repr(tokenizer.init_kwargs)}
    unusual = ["split_special_tokens"] if tokenizer.split_special_tokens else []
    return digest([rules, tokenizer.chat_template, tokenizer.all_special_ids, tokenizer.model_input_names, *unusual])


def _plain(tensor: Tensor) -> Tensor:
    """Quantisers such as torchao hold a weight as a subclass that has no bytes of its own."""
    return tensor.dequantize() if hasattr(tensor, "__tensor_flatten__") else tensor


def _raw(tensor: Tensor) -> memoryview:
    return _plain(tensor).detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
