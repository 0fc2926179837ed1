"""This process's place among those that torchrun started. The ranks cooperate through the cache alone."""

import os


def rank_and_count() -> tuple[int, int]:
    """This process's rank and the number of ranks: (0, 1) outside torchrun."""
    if "RANK" not in os.environ:
        return 0, 1
    return int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", "1"))


def is_rank_zero() -> bool:
    """Whether this is the process that goes on after extraction."""
    return rank_and_count()[0] == 0
