"""What `probing_jax.models.model` asks of a model. Arguments and replies hold nothing of PyTorch's.

PyTorch and transformers take seconds to import, so a task's module is imported only when it runs.
"""

import gc
import pkgutil
import sys
from typing import Any

from probing_jax.activations.extraction import Extraction
from probing_jax.models.sources import ModelSource, TokenizerSource

_TASKS = {
    "extract": "extract.sharding:complete_dumps",
    "measure": "extract.loading:measure",
    "hash": "extract.hashing:content_hashes",
    "patch": "extract.patching:patch_pairs",
    "generate": "extract.sampling:write_replies",
    "self_test": "extract.self_test:read_sample",
    "convert": "extract.pt_files:convert",
    "steer": "extract.steering:steer_texts",
}


def run(task: str, model: ModelSource, tokenizer: TokenizerSource, settings: Extraction, **arguments: object) -> Any:
    """Does a task, and hands back the GPU memory that PyTorch would keep from JAX."""
    try:
        return pkgutil.resolve_name(_TASKS[task])(model, tokenizer, settings, **arguments)
    finally:
        if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
            gc.collect()
            torch.cuda.empty_cache()
