"""Listing and clearing the cache, which need not wait for the import of JAX."""

from probing_jax.activations.cache import list_cache, remove_from_cache
from probing_jax.errors import InputError
from probing_jax.flags.study import Study


def manage_cache(study: Study) -> str:
    if study.clear_cache and study.dry_run:
        raise InputError("--clear_cache has no dry run. --list_cache shows what the cache holds.")
    lines = [f"Removed {entry}" for entry in remove_from_cache(study.clear_cache, study.cache_dir)]
    if study.list_cache:
        lines += list(map(str, list_cache(study.cache_dir))) or ["The cache holds no activations."]
    return "\n".join(lines) or "The cache holds no activations."
