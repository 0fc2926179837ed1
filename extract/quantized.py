"""Quantised models: bitsandbytes through transformers, since it runs on a CPU and on a GPU and needs no compiler."""

import copy
import sys
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from extract.kernels import replaced_forward
from probing_jax.activations.extraction import Extraction
from probing_jax.models.locate import Location

_BITS = {"int8": 8, "int4": 4}
_SCALE_BITS = 0.5  # for each quantised weight: a float32 for every 64


def quantizer(settings: Extraction) -> dict[str, BitsAndBytesConfig]:
    """What `from_pretrained` takes to quantise the linear layers as it loads them."""
    if not settings.quantize:
        return {}
    config = BitsAndBytesConfig(**{f"load_in_{_BITS[settings.quantize]}bit": True}, bnb_4bit_quant_type="nf4")
    return {"quantization_config": config}


def weight_bytes(model: Any, dtype: str, location: Location, quantize: str | None = None) -> int:
    """The size of a model's weights. bitsandbytes packs only linear layers, and so no fused experts."""
    bits, unpacked = _BITS[quantize] if quantize else location.stored_bits(), model.get_output_embeddings()
    modules = [m for m in model.modules() if bits and m is not unpacked and not isinstance(m, nn.Embedding)]
    if quantize or location.quantizer() == "bitsandbytes":
        modules = [module for module in modules if isinstance(module, nn.Linear | Conv1D)]
    packed = sum(each.numel() for module in modules for each in module.parameters(recurse=False) if each.ndim > 1)
    return (model.num_parameters() - packed) * getattr(torch, dtype).itemsize + int(
        packed * ((bits or 0) + _SCALE_BITS) / 8
    )


def weights_only(model: nn.Module) -> AbstractContextManager[None]:
    """Makes bitsandbytes' layers multiply in the model's dtype, each widening its weights for the one product.

    Its own int8 kernel also rounds the inputs, in a way that the whole batch decides: on SmolLM2 a text's vector
    then moves by up to 6% with its neighbours. Its 4-bit kernel falls to bfloat16 on some CPUs.
    """
    return replaced_forward({module: partial(_linear, module) for module in model.modules() if _is_packed(module)})


def rounds_inputs(model: nn.Module) -> bool:
    """Whether the self-check must allow for another quantiser's kernels, which work in 16 bits or fewer."""
    return getattr(model, "quantization_method", None) not in (None, "bitsandbytes")


def _is_packed(module: Any) -> bool:
    if not (bnb := sys.modules.get("bitsandbytes")):
        return False
    if isinstance(module, bnb.nn.Linear4bit):  # once laid out for its CPU kernel, only that can read it
        return not getattr(module.weight.quant_state, "packing_format_for_cpu", False)
    return isinstance(module, bnb.nn.Linear8bitLt) and module.weight.dtype == torch.int8


def _linear(layer: Any, x: Tensor) -> Tensor:
    from bitsandbytes import functional

    packed = layer.weight
    if hasattr(packed, "quant_state"):
        # As one row. The AVX-512 kernel takes each row to start a block of scales, and else applies the wrong ones.
        flat = copy.copy(packed.quant_state)
        flat.shape = torch.Size([1, flat.shape.numel()])
        weight = functional.dequantize_4bit(packed.data, flat).view(packed.quant_state.shape)
    else:  # the scales move at the layer's first own call
        weight = functional.int8_vectorwise_dequant(packed.data, layer.state.SCB if packed.SCB is None else packed.SCB)
    bias = None if layer.bias is None else layer.bias.to(x.dtype)
    return nn.functional.linear(x.to(weight.device), weight.to(x.dtype), bias)
