"""Reducing each example's tokens to one vector, or keeping them all, in float32, as the layers go by."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import embedding_bag

from extract.embedder import Vectors
from probing_jax.activations.extraction import Output, position_of


class Pooler:
    """Pools one forward pass. `members[i]` are the rows, among the pass's tokens, that example i is pooled over."""

    def __init__(self, members: Sequence[Sequence[int]], outputs: Sequence[Output], device: torch.device) -> None:
        self._rows = torch.tensor([row for rows in members for row in rows], device=device)
        counts = torch.tensor([len(rows) for rows in members], device=device)
        self._starts = counts.cumsum(0) - counts
        self._picked = {"none": self._rows}
        for _, pooling in outputs:
            if (position := position_of(pooling)) is not None:
                self._picked[pooling] = torch.tensor([rows[position] for rows in members], device=device)
        self._pooled: dict[Output, list[Tensor]] = {output: [] for output in outputs}

    def rows(self) -> set[int]:
        """The tokens that any output reads."""
        return {row for _, pooling in self._pooled for row in self._picked.get(pooling, self._rows).tolist()}

    def add(self, site: str, tokens: Float[Tensor, "tokens width"]) -> None:
        """Takes a site's next layer."""
        for (pooled_site, pooling), layers in self._pooled.items():
            if pooled_site != site:
                continue
            if pooling in self._picked:
                layers.append(tokens[self._picked[pooling].to(tokens.device)].float())
            else:
                rows, starts = self._rows.to(tokens.device), self._starts.to(tokens.device)
                layers.append(embedding_bag(rows, tokens.float().contiguous(), starts, mode=pooling))

    def vectors(self) -> Vectors:
        """Copies the results to the host, only now, so that a GPU is not made to wait at every layer."""
        return {output: torch.stack([x.cpu() for x in layers]).numpy() for output, layers in self._pooled.items()}
