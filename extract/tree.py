"""Token sequences as a prefix tree, in which a causal model computes each shared prefix once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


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

    def visible(self) -> np.ndarray:
        """[new nodes, all nodes]: whether the one attends to the other, being itself or an ancestor."""
        seen = np.zeros((len(self.ids), len(self.positions)), bool)
        unset = self.known
        for path in self.paths:
            if new := [node for node in path if node >= unset]:
                seen[np.ix_(np.array(new) - self.known, path)] = np.tri(len(new), len(path), len(path) - len(new), bool)
                unset = new[-1] + 1
        return seen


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
