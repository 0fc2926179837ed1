"""Everything that runs a model: reading activations, patching and steering. All of the project's PyTorch is here."""

from extract.api import activations, patch

__all__ = ["activations", "patch"]
