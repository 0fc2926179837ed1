"""The processes of one run: starting them, and keeping them in step when a model fails."""

import jax
import numpy as np
from jax.experimental import multihost_utils

from probing_jax.backend.devices import describe_backend, is_primary, join_hosts
from probing_jax.errors import InputError
from probing_jax.models.ranks import is_rank_zero
from probing_jax.settings.stages import MachineSettings
from probing_jax.support.progress import Say, warn


def start_hosts(machine: MachineSettings) -> None:
    if not (machine.distributed or machine.coordinator) and machine.given("processes", "process_id"):
        raise InputError("--processes and --process_id need --coordinator=HOST:PORT, the address of process 0.")
    if (machine.distributed or machine.coordinator) and not several_hosts():
        join_hosts(machine.coordinator, machine.processes, machine.process_id)


def several_hosts() -> bool:
    return jax.distributed.is_initialized()


def failed_hosts(failed_here: bool) -> list[int]:
    """Every host must call this at the same point."""
    failed = multihost_utils.process_allgather(np.array(failed_here)) if several_hosts() else failed_here
    return np.flatnonzero(failed).tolist()


def speaker(shown: bool) -> Say:
    """Of all the processes, only the first prints."""
    return lambda line: print(line, flush=True) if shown and is_primary() and is_rank_zero() else None


def announce_backend(machine: MachineSettings, say: Say) -> None:
    backend, *warnings = describe_backend()
    say(f"{backend}, precision {machine.precision}")
    warn(*(warning.removeprefix("Warning: ") for warning in warnings))
