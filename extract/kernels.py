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
    """On an AMD CPU, sends float32 linear layers to oneDNN, which is twice as fast there as PyTorch's default, MKL."""
    layers = [
        module
        for module in (model.modules() if _onednn_is_faster() else ())
        if type(module) is nn.Linear
        and "forward" not in vars(module)
        and (module.weight.device.type, module.weight.dtype) == ("cpu", torch.float32)
        and module.weight.numel() >= _SMALLEST_WEIGHT
    ]
    return replaced_forward({layer: partial(_linear, weight=layer.weight, bias=layer.bias) for layer in layers})


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@cache
def _onednn_is_faster() -> bool:
    # Decided by the maker rather than by a race, so that a machine always rounds the same way.
    try:
        _linear(torch.ones(2, 2), torch.ones(2, 2), None)  # torch.compile's operator, which a release may change
        return "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    except (AttributeError, OSError, RuntimeError):
        return False
