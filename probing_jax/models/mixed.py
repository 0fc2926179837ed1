"""Where dtype "auto" means "mixed": bfloat16 products in a float32 model. Told without importing PyTorch."""

from functools import cache
from pathlib import Path

from probing_jax.activations.extraction import Extraction
from probing_jax.models.locate import Location


def mixes_on_cpu(location: Location, settings: Extraction) -> bool:
    """Only where it rounds no weight, as it would those that an adapter is merged into."""
    is_plain = not (location.adapts or location.quantizer() or settings.quantize)
    return settings.may_mix and is_plain and location.stored_dtype() == "bfloat16" and cpu_has_bfloat16()


@cache
def cpu_has_bfloat16() -> bool:
    """Zen 4 and later, and Sapphire Rapids and later, multiply it at twice the rate of float32 or more."""
    features = Path("/proc/cpuinfo")
    return features.exists() and "avx512_bf16" in features.read_text()
