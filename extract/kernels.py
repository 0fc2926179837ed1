"""Changing, for a while, how a model's modules compute."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

_SMALLEST_WEIGHT = 1 << 16  # below this, the call costs more than the product


@contextmanager
def replaced_forward(replacements: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Gives modules another forward method. Their hooks still run."""
    own = {module: vars(module).get("forward") for module in replacements}  # accelerate sets one on the instance
    try:
        for module, forward in replacements.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, original in own.items():
            vars(module).pop("forward", None)
            if original is not None:
                vars(module)["forward"] = original


def fast_products(model: nn.Module) -> AbstractContextManager[None]:
    """Sends float32 linear layers to oneDNN on the CPUs where it beats PyTorch's default, MKL."""
    # glibc would return each product's pages to the system and fault them in again, at a fifth of the time. But it
    # keeps blocks as large as the largest that it has seen freed, up to 32 MB (M_MMAP_THRESHOLD in mallopt(3)).
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")
    layers = [layer for layer in _plain_layers(model) if layer.weight.is_cpu and _onednn_is_faster()]
    return replaced_forward({layer: partial(_linear, weight=layer.weight, bias=layer.bias) for layer in layers})


def bfloat16_products(model: nn.Module) -> AbstractContextManager[None]:
    """Makes float32 linear layers multiply in bfloat16, which PyTorch sends to oneDNN on a CPU. All else stays float32.

    A weight is narrowed for each product. Copies would take half as much memory again, and some models read a layer's
    weight without calling the layer, so it cannot be narrowed in place.
    """
    return replaced_forward({layer: partial(_bfloat16_linear, layer) for layer in _plain_layers(model)})


def only_at(module: nn.Module, tokens: Tensor) -> AbstractContextManager[None]:
    """Makes a module that treats each token alone compute just these tokens of a row, and leave zeros elsewhere."""
    forward = module.forward

    def sparse_forward(*args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1:  # further arguments may have a token axis too
            return forward(*args, **kwargs)
        places = tokens.to(args[0].device)
        output = forward(args[0].index_select(-2, places))
        part = output if isinstance(output, Tensor) else output[0]
        whole = part.new_zeros(*args[0].shape[:-1], part.shape[-1]).index_copy_(-2, places.to(part.device), part)
        return whole if part is output else (whole, *output[1:])

    return replaced_forward({module: sparse_forward})


def _plain_layers(model: nn.Module) -> list[nn.Linear]:
    """The large float32 linear layers that nothing else has changed."""
    return [
        module
        for module in model.modules()
        if type(module) is nn.Linear
        and "forward" not in vars(module)
        and type(module.weight) is nn.Parameter  # a quantised weight is a subclass, and claims its unpacked dtype
        and module.weight.dtype == torch.float32
        and module.weight.numel() >= _SMALLEST_WEIGHT
    ]


def _bfloat16_linear(layer: nn.Linear, x: Tensor) -> Tensor:
    product = nn.functional.linear(x.bfloat16(), layer.weight.bfloat16()).float()
    return product if layer.bias is None else product.add_(layer.bias)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")  # torch.compile's operator


@cache
def _onednn_is_faster() -> bool:
    """MKL leaves AVX-512 unused on AMD's CPUs, which halves its speed. With AVX2 alone it is the faster.

    Decided by the make rather than by a race, so that a machine always rounds the same way.
    """
    cpu = Path("/proc/cpuinfo")
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and cpu.exists() and "AuthenticAMD" in cpu.read_text()
