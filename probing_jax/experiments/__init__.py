"""Experiments: each writes a plan for the trainer and reads its scores."""
