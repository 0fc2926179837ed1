"""Running a causal model on tokens that form a tree: the attention mask, and keys and values from earlier passes."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from transformers import DynamicCache

from extract.hooked_model import HookedModel

KeysAndValues = dict[int, tuple[Tensor, Tensor]]
"""For each layer, two of [1, heads, tokens, head width]."""


class PrefixCache(DynamicCache):
    """Puts known keys and values before each layer's new ones, for every row of the batch.

    Unlike a generation cache it can serve many passes, and never drops what leaves a sliding window.
    """

    def __init__(self, known: KeysAndValues, record: bool) -> None:
        super().__init__()
        self._known, self._record = known, record
        self._seen: KeysAndValues = {}

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        keys, values, layer = key_states, value_states, layer_idx
        if layer in self._known:
            keys, values = (
                torch.cat([old.expand(len(new), -1, -1, -1), new], dim=2)
                for old, new in zip(self._known[layer], (keys, values), strict=True)
            )
        if self._record:
            self._seen[layer] = keys, values
        return keys, values

    def select(self, nodes: Sequence[int]) -> KeysAndValues:
        """The recorded keys and values of some nodes."""
        index = torch.tensor(nodes, dtype=torch.long)
        return {layer: (keys[:, :, index], values[:, :, index]) for layer, (keys, values) in self._seen.items()}


def follows_tree_mask(hooked: HookedModel) -> bool:
    """Whether tokens meet only through causal attention that obeys a given mask and given positions.

    ALiBi, recurrent and convolutional layers go by a token's place in the row instead. Callers still check the result.
    """
    stack, config = hooked.stack, hooked.config
    causal = [module.is_causal for module in stack.modules() if hasattr(module, "is_causal")]
    return (
        bool(causal)
        and all(causal)
        and getattr(stack, "_supports_attention_backend", False)
        and not getattr(stack, "_is_stateful", False)
        and config._attn_implementation in ("sdpa", "eager")
        and "position_ids" in inspect.signature(stack.forward).parameters
        and set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
    )


def additive(hooked: HookedModel, allowed: Bool[np.ndarray, "*shape"]) -> Float[Tensor, "*shape"]:
    """A mask in the form that is added to attention scores."""
    mask = torch.zeros(allowed.shape, dtype=hooked.dtype, device=hooked.device)
    return mask.masked_fill_(torch.from_numpy(~allowed).to(hooked.device), torch.finfo(hooked.dtype).min)


def tree_inputs(
    hooked: HookedModel, ids: Sequence[int], positions: Sequence[int], visible: np.ndarray, memory: PrefixCache
) -> dict[str, Any]:
    """A model's arguments for new tokens `ids`. `positions` and the columns of `visible` start with the known ones."""
    config, device = hooked.config, hooked.device
    place = np.asarray(positions)
    new = place[len(place) - len(ids) :]
    mask: Any = additive(hooked, visible)[None, None]
    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    if window and place.max() >= window and (not kinds or "sliding_attention" in kinds):
        sliding = additive(hooked, visible & (new[:, None] - place < window))[None, None]
        mask = {"full_attention": mask, "sliding_attention": sliding} if kinds else sliding
    # transformers renamed this argument, a model at a time.
    memory_name = "cache" if "cache" in inspect.signature(hooked.stack.forward).parameters else "past_key_values"
    return {
        "input_ids": torch.tensor([ids], device=device),
        "position_ids": torch.from_numpy(new).to(device)[None],
        "attention_mask": mask,
        "use_cache": True,
        memory_name: memory,
    }
