"""Batched probes in JAX."""
