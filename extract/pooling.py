"""Reducing each example's tokens to one vector, or keeping them all, in float32, as the layers go by."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import embedding_bag

from extract.embedder import Vectors
from probing_jax.activations.extraction import Output, position_of


class Readout(Protocol):
    """Computes a derived site, of this `width`, from the tokens at another `site`."""

    site: str
    width: int

    def pool(self, index: int, tokens: Float[Tensor, "tokens width"], pooler: "Pooler", pooling: str) -> Tensor:
        """`index` counts the layers that are read."""


class Pooler:
    """Pools one forward pass. `members[i]` are the rows, among the pass's tokens, that example i is pooled over.

    Attributes:
        members, counts, starts: all those rows in turn, how many each example has, and where its own start.
    """

    def __init__(
        self,
        members: Sequence[Sequence[int]],
        outputs: Sequence[Output],
        device: torch.device,
        readouts: Mapping[str, Readout] | None = None,
    ) -> None:
        self.members = torch.tensor([row for rows in members for row in rows], device=device)
        self.counts = torch.tensor([len(rows) for rows in members], device=device)
        self.starts = self.counts.cumsum(0) - self.counts
        self._readouts = readouts or {}
        self._pooled: dict[Output, list[Tensor]] = {output: [] for output in outputs}

    def picked(self, pooling: str) -> Tensor | None:
        """The rows that a pooling takes as they are; None if it reduces them."""
        if (position := position_of(pooling)) is None:
            return self.members if pooling == "none" else None
        return self.members[self.starts + position % self.counts]

    def rows(self) -> set[int]:
        """The tokens that any output reads."""
        picks = (self.picked(pooling) for _, pooling in self._pooled)
        return {row for picked in picks for row in (self.members if picked is None else picked).tolist()}

    def pool(self, tokens: Float[Tensor, "tokens width"], pooling: str, weights: Tensor | None = None) -> Tensor:
        """Also takes the pooling "sum", with `weights` for the `members`."""
        if (picked := self.picked(pooling)) is not None:
            return tokens[picked.to(tokens.device)].float()
        rows, starts = self.members.to(tokens.device), self.starts.to(tokens.device)
        pooled = embedding_bag(rows, tokens.float().contiguous(), starts, mode=pooling, per_sample_weights=weights)
        return pooled + self.faults(tokens) if pooling == "max" else pooled

    def faults(self, tokens: Float[Tensor, "tokens width"]) -> Float[Tensor, "examples 1"]:
        """NaN for an example that has a value which is not finite, and else zero. A maximum would pass over it."""
        return self.pool((0 * tokens).sum(1, keepdim=True), "sum")

    def add(self, site: str, tokens: Float[Tensor, "tokens width"]) -> None:
        """Takes a site's next layer."""
        for (wanted, pooling), layers in self._pooled.items():
            if wanted == site:
                layers.append(self.pool(tokens, pooling))
            elif (readout := self._readouts.get(wanted)) and readout.site == site:
                layers.append(readout.pool(len(layers), tokens, self, pooling))

    def vectors(self) -> Vectors:
        """Copies the results to the host, only now, so that a GPU is not made to wait at every layer."""
        return {output: torch.stack([x.cpu() for x in layers]).numpy() for output, layers in self._pooled.items()}
