"""Activation dumps on disk, and the torch-free way to have a model fill them in a child process."""

from probing_jax.store.bridge import get_dumps, run_patching, run_steering
from probing_jax.store.cache import CacheEntry, default_cache_dir, list_cache, remove_from_cache
from probing_jax.store.dump import Dump
from probing_jax.store.interventions import DEFAULT_ANSWERS, DEFAULT_PAIR, PatchResult, Steering, SteerResult
from probing_jax.store.models import ModelInfo, describe_model
from probing_jax.store.ranks import is_rank_zero
from probing_jax.store.settings import Extraction

__all__ = [
    "DEFAULT_ANSWERS",
    "DEFAULT_PAIR",
    "CacheEntry",
    "Dump",
    "Extraction",
    "ModelInfo",
    "PatchResult",
    "SteerResult",
    "Steering",
    "default_cache_dir",
    "describe_model",
    "get_dumps",
    "is_rank_zero",
    "list_cache",
    "remove_from_cache",
    "run_patching",
    "run_steering",
]
