"""Attention over tokens that form a tree, through transformers' attention interface.

The model's own attention function does the arithmetic, and so keeps its scaling, soft cap and sinks.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from extract.hooked_model import HookedModel
from extract.prefix_tree import PrefixTree

# A node attends over its whole block, and each block copies its ancestors. So blocks are small, and grow with depth.
_BLOCK, _DEPTH_PER_BLOCK = 32, 96

HeadStates = Float[Tensor, "batch _heads _tokens _width"]
Prefix = dict[nn.Module, tuple[HeadStates, HeadStates]]
"""Keys and values, for each attention module."""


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


class _Attention:
    """Takes the place of a model's attention for a while. A subclass gives `_attend`."""

    def __init__(self, hooked: HookedModel, known: Prefix) -> None:
        self._hooked, self._known, self._own = hooked, known, hooked.config._attn_implementation
        self.kept: Prefix = {}

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Transformers builds no mask for an attention function that it does not know."""
        name = f"tree_{id(self)}"
        ALL_ATTENTION_FUNCTIONS[name] = self._attend  # type: ignore[attr-defined]
        self._hooked.config._attn_implementation = name
        try:
            # Not cuDNN's kernel, which builds a plan for each new shape, as nearly every batch is.
            with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
                yield
        finally:
            self._hooked.config._attn_implementation = self._own
            del ALL_ATTENTION_FUNCTIONS[name]

    def _function(self, module: nn.Module, device: torch.device) -> Callable[..., tuple[Tensor, Tensor | None]]:
        if self._own == "sdpa":
            return _grouped_sdpa if device.type == "cpu" else ALL_ATTENTION_FUNCTIONS["sdpa"]
        if eager := getattr(inspect.getmodule(type(module).forward), "eager_attention_forward", None):
            return eager
        raise NotImplementedError(f"{type(module).__name__} has no eager_attention_forward beside it")

    def _window(self, module: nn.Module, options: dict[str, Any]) -> int | None:
        if "sliding_window" in options:
            return options["sliding_window"]
        config = self._hooked.config  # a few families tell only their mask
        window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
        return None if window and kinds and kinds[module.layer_idx] != "sliding_attention" else window

    def _additive(self, allowed: Bool[np.ndarray, "*shape"]) -> Float[Tensor, "*shape"]:
        """A mask in the form that is added to attention scores."""
        dtype, device = self._hooked.dtype, self._hooked.device
        mask = torch.zeros(allowed.shape, dtype=dtype, device=device)
        return mask.masked_fill_(torch.from_numpy(~allowed).to(device), torch.finfo(dtype).min)


class RowAttention(_Attention):
    """Each row of a batch sees what is `visible` [new, all] of the known tokens and its own, which are at `positions`.

    Where none are known, it keeps the keys and values.
    """

    def __init__(self, hooked: HookedModel, positions: Sequence[int], visible: np.ndarray, known: Prefix) -> None:
        super().__init__(hooked, known)
        behind = np.subtract.outer(positions[-len(visible) :], positions)
        self._mask = cache(lambda window: self._additive(visible & (behind < (window or np.inf)))[None, None])

    def _attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, **options: Any
    ) -> Any:
        if self._known:
            key, value = map(_join, self._known[module], (key, value))
        else:
            self.kept[module] = key, value
        mask = self._mask(self._window(module, options)).to(query.device)
        return self._function(module, query.device)(module, query, key, value, mask, **options)


class TreeAttention(_Attention):
    """Attends in small blocks, so that a pass can be as long as its linear layers like.

    A block of neighbouring nodes sees only itself and the ancestors of its first node. It is given the prefix that the
    tree knows, and collects that of the nodes `to_keep`.
    """

    def __init__(self, hooked: HookedModel, tree: PrefixTree, known: Prefix, to_keep: Int[Tensor, " nodes"]) -> None:
        super().__init__(hooked, known)
        self._tree, self._to_keep = tree, to_keep
        depth = int(np.mean(tree.positions[tree.known :]))
        self._batches = list(tree.blocks(_BLOCK * (1 + depth // _DEPTH_PER_BLOCK)))
        on_device = partial(torch.tensor, device=hooked.device)
        self._indices = [(on_device(nodes - tree.known), on_device(seen)) for nodes, seen in self._batches]
        self._masks: dict[int | None, list[Tensor]] = {}

    def _attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, **options: Any
    ) -> Any:
        if self._tree.known:
            key, value = map(_join, self._known[module], (key, value))
        self.kept[module] = _gather(key, self._to_keep[None]), _gather(value, self._to_keep[None])
        attend, masks = self._function(module, query.device), self._masks_for(self._window(module, options))
        output = query.new_empty(sum(nodes.size for nodes, _ in self._batches), query.shape[1], value.shape[-1])
        for (nodes, seen), mask in zip(self._indices, masks, strict=True):
            inputs = _gather(query, nodes), _gather(key, seen), _gather(value, seen), mask.to(query.device)
            output.index_copy_(0, nodes.flatten().to(query.device), attend(module, *inputs, **options)[0].flatten(0, 1))
        return output[None, : query.shape[2]], None

    def _masks_for(self, window: int | None) -> list[Tensor]:
        if window not in self._masks:
            allowed = (self._tree.sees(nodes, seen, window) for nodes, seen in self._batches)
            self._masks[window] = [self._additive(each)[:, None] for each in allowed]
        return self._masks[window]


def _grouped_sdpa(
    module: nn.Module,
    query: HeadStates,
    key: HeadStates,
    value: HeadStates,
    mask: Tensor,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Transformers' own copies the keys for each head that shares them, which only a GPU needs."""
    return scaled_dot_product_attention(query, key, value, mask, scale=scaling, enable_gqa=True).transpose(1, 2), None


def _gather(row: HeadStates, nodes: Int[Tensor, "blocks nodes"]) -> HeadStates:
    """In memory the tokens come before the heads, so that a token is copied in one piece."""
    tokens = row[0].transpose(0, 1)
    index = nodes.flatten().clamp(max=len(tokens) - 1).to(row.device)  # padding lies past the end
    return tokens.index_select(0, index).unflatten(0, nodes.shape).transpose(1, 2)


def _join(first: HeadStates, second: HeadStates) -> HeadStates:
    return torch.cat([first.expand(len(second), -1, -1, -1).transpose(1, 2), second.transpose(1, 2)], dim=1).transpose(
        1, 2
    )
