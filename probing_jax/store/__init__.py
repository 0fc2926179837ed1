"""Activation dumps on disk, and the torch-free way to have a model fill them in a child process."""
