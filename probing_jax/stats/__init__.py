"""Statistical tests: the papers' paired tests, and a calibrated comparison of probes (`Result.compare`)."""

from probing_jax.stats.classical import paired

__all__ = ["paired"]
