"""Everything that runs a model: activations, patching, monitoring and steering. Importing it loads no PyTorch."""

from extract.api import activations, generate, patch
from extract.generation import load_monitor, monitor, steer

__all__ = ["activations", "generate", "load_monitor", "monitor", "patch", "steer"]
