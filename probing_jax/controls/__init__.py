"""Checks on what a probe's score means. Each has one file, and `registry.py` lists them."""
