"""Held-out scores as records, as tables and on disk."""
