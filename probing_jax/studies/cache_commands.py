"""Listing and clearing the cache, which need not wait for the import of JAX."""

from probing_jax.activations.cache import list_cache, remove_from_cache
from probing_jax.errors import InputError
from probing_jax.settings.stages import MachineSettings


def manage_cache(machine: MachineSettings) -> str:
    if machine.clear_cache and machine.dry_run:
        raise InputError("--clear_cache has no dry run. --list_cache shows what the cache holds.")
    lines = [f"Removed {entry}" for entry in remove_from_cache(machine.clear_cache, machine.cache_dir)]
    if machine.list_cache:
        lines += list(map(str, list_cache(machine.cache_dir))) or ["The cache holds no activations."]
    return "\n".join(lines) or "The cache holds no activations."
