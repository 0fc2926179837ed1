"""Activations: the dump, its cache, and arrays that were made elsewhere."""
