"""Attention over a prefix tree in small blocks, so that a pass can be as long as its linear layers like.

A block of neighbouring nodes sees only itself and the ancestors of its first node. Each block goes to the model's own
attention function, which keeps its scaling, soft cap and sinks.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from extract.anatomy import Anatomy
from extract.masks import additive
from extract.tree import Tree

Heads = Float[Tensor, "1 heads tokens head_width"]
Prefix = list[tuple[Heads, Heads]]
"""Keys and values, for each call of attention in a pass."""


class TreeAttention:
    """Serves one pass. It is given the prefix that the tree knows, and collects that of the nodes `to_keep`."""

    def __init__(self, anatomy: Anatomy, tree: Tree, block: int, known: Prefix, to_keep: Tensor) -> None:
        self._anatomy, self._tree, self._known = anatomy, tree, known
        self._own = anatomy.config._attn_implementation
        self._blocks = list(tree.blocks(block))
        self._seen = [torch.from_numpy(seen).to(anatomy.device) for _, seen in self._blocks]
        self._masks: dict[int | None, list[Tensor]] = {}
        self._to_keep = to_keep
        self.kept: Prefix = []

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Transformers builds no mask for an attention function that it does not know."""
        name = f"tree_{id(self)}"
        ALL_ATTENTION_FUNCTIONS[name] = self._attend
        self._anatomy.config._attn_implementation = name
        try:
            yield
        finally:
            self._anatomy.config._attn_implementation = self._own
            del ALL_ATTENTION_FUNCTIONS[name]

    def _attend(
        self, module: nn.Module, query: Heads, key: Heads, value: Heads, attention_mask: None, **options: Any
    ) -> tuple[Float[Tensor, "1 tokens heads head_width"], None]:
        def take(nodes: Tensor) -> tuple[Heads, Heads]:
            nodes = nodes.to(key.device)
            return key.index_select(2, nodes), value.index_select(2, nodes)

        if self._tree.known:
            known_key, known_value = self._known[len(self.kept)]
            key, value = torch.cat([known_key, key], dim=2), torch.cat([known_value, value], dim=2)
        self.kept.append(take(self._to_keep))
        eager = getattr(sys.modules[type(module).forward.__module__], "eager_attention_forward", None)
        attend = ALL_ATTENTION_FUNCTIONS.get(self._own, eager)
        masks = self._masks_for(options.get("sliding_window"))
        parts = [
            attend(module, part, *take(seen), mask.to(key.device), **options)[0]
            for part, seen, mask in zip(query.split(len(self._blocks[0][0]), dim=2), self._seen, masks, strict=True)
        ]
        return torch.cat(parts, dim=1), None

    def _masks_for(self, window: int | None) -> list[Tensor]:
        if window not in self._masks:
            place = np.asarray(self._tree.positions)
            self._masks[window] = [
                additive(
                    self._anatomy,
                    self._tree.sees(nodes, seen) & (place[nodes, None] - place[seen] < (window or np.inf)),
                )
                for nodes, seen in self._blocks
            ]
        return self._masks[window]
