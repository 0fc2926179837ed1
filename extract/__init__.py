"""Everything that runs a model: activations, patching, monitoring and steering. Importing it loads no PyTorch."""

from extract.api import activations, patch
from extract.generation import monitor, steer

__all__ = ["activations", "monitor", "patch", "steer"]
