"""Which device and dtype a named model is loaded with."""

import warnings
from collections.abc import Callable
from dataclasses import replace

import torch

from probing_jax.activations.extraction import Extraction
from probing_jax.errors import InputError
from probing_jax.models.dtypes import nvidia_capability
from probing_jax.models.ranks import this_rank

_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")  # of transformers
_WEIGHTS_SHARE = 0.8  # of a GPU's free memory; the rest is for the passes


def choose_placement(settings: Extraction, stored_in_bfloat16: bool, size: Callable[[str], int]) -> Extraction:
    """The settings with a definite dtype, and one device wherever the weights, of `size(dtype)` bytes, fit on one."""
    dtype, device_map = settings.dtype, settings.device_map
    check_device_map(device_map)
    if settings.names_cpu or not torch.cuda.is_available():
        if device_map == "auto" and nvidia_capability():
            warnings.warn(
                f"This machine has an NVIDIA GPU, but PyTorch {torch.__version__} cannot use it, so the model runs on "
                "the CPU. With a driver before 580, install the cuda12 extra (pip install '.[cuda12]'). Or set "
                "device_map (--device_map) to cpu.",
                stacklevel=2,
            )
        dtype, device_map = "float32" if dtype == "auto" else dtype, "cpu" if device_map == "auto" else device_map
        return replace(settings, dtype=dtype, device_map=device_map)
    if "auto" not in (dtype, device_map):
        return settings
    gpus = _gpus(device_map)

    def room(gpu: int) -> float:
        return _WEIGHTS_SHARE * torch.cuda.mem_get_info(gpu)[0]

    if dtype == "auto" and not torch.cuda.is_bf16_supported(including_emulation=False):
        dtype = "float32"
    elif dtype == "auto" and stored_in_bfloat16:
        dtype = "bfloat16"
    elif dtype == "auto":
        # Asking a GPU takes some of its memory, so the others are asked only if the first is too small.
        needed = size("float32")
        dtype = "float32" if needed <= room(gpus[0]) or needed <= sum(map(room, gpus)) else "bfloat16"
        if dtype == "bfloat16":
            warnings.warn(
                f"The model needs {needed / 1e9:.1f} GB in float32, more than the GPU has room for, so it runs "
                "in bfloat16. It was not stored in that, and rounding can move its activations by a fifth of their "
                "spread. Set dtype (--dtype) to choose.",
                stacklevel=2,
            )
    if device_map == "auto":  # which cuts some models inside a block, and is slower than one GPU
        needed = size(replace(settings, dtype=dtype).weights_dtype)
        device_map = next((f"cuda:{gpu}" for gpu in gpus if needed <= room(gpu)), "auto")
    return replace(settings, dtype=dtype, device_map=device_map)


def check_device_map(device_map: object) -> None:
    """Refuses a device that PyTorch does not know, or a GPU that it does not see."""
    if not isinstance(device_map, str) or device_map in _STRATEGIES:
        return
    try:
        device = torch.device(device_map)
    except RuntimeError:
        raise InputError(
            f"device_map (--device_map) is {device_map!r}. Give a device, such as cpu or cuda:0, or one of "
            f"{', '.join(_STRATEGIES)}."
        ) from None
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise InputError(
            f"device_map (--device_map) is {device_map}, but PyTorch {torch.__version__} sees {count} GPUs. Choose "
            "another device, or install a CUDA build that suits the driver."
        )


def _gpus(device_map: object) -> list[int]:
    """Those that the model may use."""
    if isinstance(device_map, str) and device_map.startswith("cuda"):
        return [torch.device(device_map).index or 0]
    count = torch.cuda.device_count()
    _, ranks, local_rank = this_rank()
    return [local_rank % count] if device_map == "auto" and ranks > 1 else list(range(count))
