"""Token sequences as a prefix tree, in which a causal model computes each shared prefix once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Int

Nodes = Int[np.ndarray, " _"]


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of the common prefix."""
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


@dataclass(frozen=True)
class Tree:
    """Nodes are numbered from the `known` ones, which an earlier pass computed, on to the new ones."""

    known: int
    ids: list[int]  # of the new nodes
    positions: list[int]  # of all nodes
    paths: list[list[int]]  # each sequence's nodes

    def sees(self, nodes: Nodes, others: Nodes) -> Bool[np.ndarray, "nodes others"]:
        """Whether the one attends to the other, being itself or an ancestor."""
        return (others <= nodes[:, None]) & (nodes[:, None] <= self._last_descendants[others])

    def visible(self) -> Bool[np.ndarray, "new all"]:
        nodes = np.arange(len(self.positions))
        return self.sees(nodes[self.known :], nodes)

    def blocks(self, size: int) -> Iterator[tuple[Nodes, Nodes]]:
        """The new nodes in runs of `size`, each with all the nodes that it sees."""
        for start in range(self.known, len(self.positions), size):
            stop = min(start + size, len(self.positions))
            yield np.arange(start, stop), np.flatnonzero(self._last_descendants[:stop] >= start)

    @cached_property
    def _last_descendants(self) -> Nodes:
        """Nodes are numbered depth first, so a node's descendants are all those from it to this one."""
        last = np.arange(len(self.positions))
        for path in self.paths:
            last[path] = np.maximum(last[path], path[-1])
        return last


def grow(sequences: Sequence[Sequence[int]], budget: float = np.inf, known: Sequence[int] = ()) -> Tree:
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
    return Tree(len(known), ids, positions, paths)
