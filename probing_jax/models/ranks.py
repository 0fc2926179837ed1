"""This process's place among those that torchrun or srun started. The ranks cooperate through the cache alone."""

import os

_VARIABLES = (("RANK", "WORLD_SIZE", "LOCAL_RANK"), ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"))


def this_rank() -> tuple[int, int, int]:
    """The rank, the number of ranks, and the rank on this host. torchrun's word comes first, as srun may start it."""
    for rank, ranks, local_rank in _VARIABLES:
        if rank in os.environ:
            return int(os.environ[rank]), int(os.environ.get(ranks, 1)), int(os.environ.get(local_rank, 0))
    return 0, 1, 0


def is_rank_zero() -> bool:
    """Whether this process goes on after extraction. All of srun's tasks do, as the hosts of one JAX program."""
    return int(os.environ.get("RANK", 0)) == 0
