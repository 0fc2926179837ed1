"""One forward pass over several prompts: as a padded batch, or packed into a prefix tree."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from extract.attention import Prefix, TreeAttention, follows_tree_mask
from extract.embedder import Vectors
from extract.hooked_model import HookedModel
from extract.kernels import only_at
from extract.pooling import Pooler
from extract.prefix_tree import grow, shared_length
from extract.prompts import Prompt
from probing_jax.activations.extraction import STREAM_SITES

Pooling = Callable[[Sequence[Sequence[int]]], Pooler]
"""Makes the pooler of a pass from its members."""


def padded_pass(
    hooked: HookedModel, wanted: dict[str, set[int]], pooling: Pooling, prompts: Sequence[Prompt], tokens: int
) -> tuple[int, Vectors]:
    """Runs as many leading prompts, the longest first, as fit in `tokens`. Returns their count and vectors."""
    length, pad = len(prompts[0].ids), getattr(hooked.config, "pad_token_id", 0) or 0
    batch = [prompt for prompt in prompts[: max(1, tokens // length)] if 2 * len(prompt.ids) >= length]

    def padded(rows: Sequence[Any], filler: int = 0) -> Tensor:
        return torch.tensor([[*row, *[filler] * (length - len(row))] for row in rows], device=hooked.device)

    inputs = {
        "input_ids": padded([prompt.ids for prompt in batch], pad if pad in range(hooked.vocabulary) else 0),
        "attention_mask": padded([[1] * len(prompt.ids) for prompt in batch]),
    }
    if batch[0].types and not follows_tree_mask(hooked):
        inputs["token_type_ids"] = padded([prompt.types for prompt in batch])
    members = [[row * length + i for i in each] for row, prompt in enumerate(batch) for each in prompt.selections]
    pooler = pooling(members)
    hooked.read(inputs, wanted, lambda site, _, hidden: pooler.add(site, hidden.flatten(0, 1)))
    return len(batch), pooler.vectors()


class PackedPasses:
    """Called as `padded_pass` is, on sorted prompts. It keeps what the next pass shares with this one."""

    def __init__(self, hooked: HookedModel, wanted: dict[str, set[int]], pooling: Pooling) -> None:
        self._hooked, self._wanted, self._pooling = hooked, wanted, pooling
        # Nothing attends to what the deepest wanted block writes, so only the tokens that are read need its MLP.
        deepest = hooked.blocks[max(map(max, wanted.values()))]
        reads_inside = not wanted.keys() <= {*STREAM_SITES, "heads"}  # and would find its tokens out of place
        self._last_mlp = None if reads_inside or hooked.blocks.count(deepest) > 1 else getattr(deepest, "mlp", None)
        self._prefix: Sequence[int] = ()
        self._keys: Prefix = {}
        self._hidden: dict[tuple[str, int], Tensor] = {}

    def __call__(self, prompts: Sequence[Prompt], tokens: int) -> tuple[int, Vectors]:
        tree = grow([prompt.ids for prompt in prompts], tokens, self._prefix)
        count = len(tree.paths)
        last = prompts[count - 1].ids
        shared = shared_length(last, prompts[count].ids) if count < len(prompts) else 0
        handed_on = tree.paths[-1][:shared]
        members = [[path[i] for i in each] for n, path in enumerate(tree.paths) for each in prompts[n].selections]
        pooler = self._pooling(members)
        indices = partial(torch.tensor, dtype=torch.long, device=self._hooked.device)
        read = indices(sorted(node - tree.known for node in pooler.rows().union(handed_on) if node >= tree.known))
        to_keep, kept = indices(handed_on), {}

        def visit(site: str, layer: int, hidden: Tensor) -> None:
            nodes = torch.cat([self._hidden[site, layer], hidden[0]]) if tree.known else hidden[0]
            pooler.add(site, nodes)
            kept[site, layer] = nodes[to_keep.to(nodes.device)]

        attention = TreeAttention(self._hooked, tree, self._keys, to_keep)
        inputs = {"input_ids": indices([tree.ids]), "position_ids": indices([tree.positions[tree.known :]])}
        with attention.installed(), only_at(self._last_mlp, read) if self._last_mlp and len(read) else nullcontext():
            self._hooked.read(inputs, self._wanted, visit)
        vectors = pooler.vectors()
        self._prefix, self._keys, self._hidden = last[:shared], attention.kept, kept
        return count, vectors
