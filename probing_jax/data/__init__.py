"""Texts, labels and splits. Nothing here imports JAX or PyTorch."""
