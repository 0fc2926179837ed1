"""The ways in which a model and a tokenizer can be given."""

from typing import TYPE_CHECKING, TypeAlias

from probing_jax.support.files import StrPath

if TYPE_CHECKING:
    from torch.nn import Module
    from transformers import PreTrainedTokenizerBase

ModelSource: TypeAlias = "StrPath | Module"
"""A hub name, a folder, `openai:NAME` or a loaded model."""
TokenizerSource: TypeAlias = "StrPath | PreTrainedTokenizerBase | None"
"""None stands for the one saved with the model."""
