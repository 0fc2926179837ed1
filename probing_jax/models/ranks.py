"""This process's place among those that torchrun or srun started. The ranks cooperate through the cache alone."""

import os
from typing import NamedTuple

_VARIABLES = (("RANK", "WORLD_SIZE", "LOCAL_RANK"), ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"))


class Rank(NamedTuple):
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0  # among those on this host


def this_rank() -> Rank:
    """torchrun's word comes first, since srun may have started it."""
    for rank, ranks, local_rank in _VARIABLES:
        if rank in os.environ:
            return Rank(int(os.environ[rank]), int(os.environ.get(ranks, 1)), int(os.environ.get(local_rank, 0)))
    return Rank()


def is_rank_zero() -> bool:
    """Whether this process goes on after extraction. All of srun's tasks do, as the hosts of one JAX program."""
    return int(os.environ.get("RANK", 0)) == 0
