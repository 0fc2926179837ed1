"""What dtype "auto" means on this machine, told without importing PyTorch."""

import ctypes
from functools import cache
from pathlib import Path

from probing_jax.activations.extraction import Extraction
from probing_jax.models.locate import Location

_BFLOAT16_CAPABILITY = 8  # Ampere
_CAPABILITY_MAJOR = 75  # a CUdevice_attribute


def likely_dtypes(location: Location, settings: Extraction) -> list[str]:
    """The dtype that this machine would run, and then those that another might."""
    own = "float32"
    if location.stored_dtype() == "bfloat16":
        capability = 0 if settings.names_cpu else nvidia_capability()
        if capability >= _BFLOAT16_CAPABILITY:
            own = "bfloat16"
        elif not capability and mixes_on_cpu(location, settings):
            own = "mixed"
    possible = ["float32", "bfloat16", "mixed"] if settings.may_mix else ["float32", "bfloat16"]
    return [own, *(dtype for dtype in possible if dtype != own)]


def mixes_on_cpu(location: Location, settings: Extraction) -> bool:
    """Only where it rounds no weight, as it would those that an adapter is merged into."""
    is_plain = not (location.adapts or location.quantizer() or settings.quantize)
    return settings.may_mix and is_plain and location.stored_dtype() == "bfloat16" and cpu_has_bfloat16()


@cache
def cpu_has_bfloat16() -> bool:
    """Zen 4 and later, and Sapphire Rapids and later, multiply it at twice the rate of float32 or more."""
    features = Path("/proc/cpuinfo")
    return features.exists() and "avx512_bf16" in features.read_text()


def nvidia_capability() -> int:
    """The major compute capability of the first GPU that CUDA_VISIBLE_DEVICES shows, or 0 without one."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    major = ctypes.c_int(0)  # which a call that fails leaves as it is
    driver.cuInit(0)
    driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, 0)
    return major.value
