"""Token sequences as a prefix tree, in which a causal model computes each shared prefix once."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Int

Nodes = Int[np.ndarray, "*blocks _nodes"]


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of the common prefix."""
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def in_rows(lengths: Sequence[int], tokens: int, most: int | None = None) -> Iterator[range]:
    """Cuts consecutive sequences into rows of at most so many tokens and sequences, or of one longer sequence."""
    start = total = 0
    for i, length in enumerate(lengths):
        if i > start and (total + length > tokens or i - start == most):
            yield range(start, i)
            start, total = i, 0
        total += length
    if lengths:
        yield range(start, len(lengths))


@dataclass(frozen=True)
class PrefixTree:
    """Nodes are numbered from the `known` ones, which an earlier pass computed, on to the new ones."""

    known: int
    ids: list[int]  # of the new nodes
    positions: list[int]  # of all nodes
    paths: list[list[int]]  # each sequence's nodes

    def sees(self, nodes: Nodes, others: Nodes, window: int | None = None) -> Bool[np.ndarray, "*blocks nodes others"]:
        """Whether the one attends to the other, being itself or an ancestor, fewer than `window` positions back."""
        nodes, others = nodes[..., None].clip(max=len(self.positions) - 1), others[..., None, :]
        seen = (others <= nodes) & (nodes <= self._last_descendants.take(others, mode="clip"))
        if window:
            place = np.asarray(self.positions)
            seen &= place.take(others, mode="clip") > place[nodes] - window
        return seen

    def visible(self) -> Bool[np.ndarray, "new all"]:
        nodes = np.arange(len(self.positions))
        return self.sees(nodes[self.known :], nodes)

    def blocks(self, most: int) -> Iterator[tuple[Nodes, Nodes]]:
        """The new nodes in equal runs of at most so many, and the nodes that each run sees.

        Runs that see about as many come as one batch, padded with numbers past the last node.
        """
        count, total = math.ceil(len(self.ids) / most), len(self.positions)
        runs = self.known + np.arange(count * math.ceil(len(self.ids) / count)).reshape(count, -1)
        seen = [np.flatnonzero(self._last_descendants[: run[-1] + 1] >= run[0]) for run in runs]
        order = sorted(range(count), key=lambda i: len(seen[i]))
        for _, alike in itertools.groupby(order, lambda i: int(math.log(len(seen[i]), 1.5))):
            batch = list(alike)
            padded = np.full((len(batch), 8 * math.ceil(len(seen[batch[-1]]) / 8)), total)  # whole vector registers
            for row, i in zip(padded, batch, strict=True):
                row[: len(seen[i])] = seen[i]
            yield runs[batch], padded

    @cached_property
    def _last_descendants(self) -> Nodes:
        """Nodes are numbered depth first, so a node's descendants are all those from it to this one."""
        last = np.arange(len(self.positions))
        for path in self.paths:
            last[path] = np.maximum(last[path], path[-1])
        return last


def grow(sequences: Sequence[Sequence[int]], budget: float = np.inf, known: Sequence[int] = ()) -> PrefixTree:
    """The tree of as many leading sequences as fit in `budget` new nodes, and at least one.

    A sequence shares nodes with the one before it, so sorted sequences share all that can be shared. `known` is a
    prefix of the first that needs no computing.
    """
    ids: list[int] = []
    paths: list[list[int]] = []
    previous, path, positions = known, list(range(len(known))), list(range(len(known)))
    for sequence in sequences:
        shared = shared_length(previous, sequence)
        new = len(sequence) - shared
        if ids and new and len(ids) + new > budget:
            break
        path = [*path[:shared], *range(len(positions), len(positions) + new)]
        ids.extend(sequence[shared:])
        positions.extend(range(shared, len(sequence)))
        paths.append(path)
        previous = sequence
    return PrefixTree(len(known), ids, positions, paths)
