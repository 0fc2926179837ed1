"""What NVIDIA's driver says of this machine, which takes far less time than importing PyTorch to ask."""

import ctypes

BFLOAT16_CAPABILITY = 8  # Ampere
_CAPABILITY_MAJOR = 75  # a CUdevice_attribute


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
