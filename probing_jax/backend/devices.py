"""The devices and hosts of a run, and moving arrays to and from them."""

import os
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from probing_jax.errors import InputError
from probing_jax.support.progress import warn


class Machine(NamedTuple):
    devices: int
    cores: int  # Zero on an accelerator.
    memory: float  # Bytes per device.
    tpu: bool = False


def join_hosts(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Starts `jax.distributed`. What is None is detected by JAX, under Slurm or on a TPU pod."""
    explicit = None not in (coordinator, processes, process_id)
    # This service would catch SIGTERM and leave it to us to ask, so a preempted job would train on until it is killed.
    preemption_service = jax.config.values["jax_enable_preemption_service"]
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            cluster_detection_method="deactivate" if explicit else None,
            coordinator_bind_address=_own_address(coordinator) if coordinator and explicit else None,
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f"Cannot join the other hosts: {error} Outside Slurm and TPU pods, give --coordinator=HOST:PORT, "
            "--processes and --process_id."
        ) from None
    finally:
        jax.config.update("jax_enable_preemption_service", preemption_service)


def _own_address(coordinator: str) -> str | None:
    """Where to listen, rather than on every interface. Debian gives a machine's own name an address that is local."""
    host = coordinator.rpartition(":")[0]
    return None if ":" not in host and socket.gethostbyname(host) == "127.0.1.1" != host else coordinator


def is_primary() -> bool:
    """Whether this process is the one that writes. Starts no backend in a run on one host."""
    return not jax.distributed.is_initialized() or jax.process_index() == 0


def wait_for_hosts(name: str) -> None:
    if jax.distributed.is_initialized():
        multihost_utils.sync_global_devices(name)


def may_start_early() -> bool:
    """Whether JAX can start beside a running model: it takes no GPU's memory then, and waits for no other host."""
    return not _gpu_present() and not jax.distributed.is_initialized()


def platform() -> str:
    """What programs are traced for: "cpu", "gpu" or "tpu"."""
    return _local_devices()[0].platform


def describe_backend() -> list[str]:
    """The backend in use, and a warning if it leaves a GPU idle."""
    local, hosts = _local_devices(), jax.process_count()
    lines = [
        f"JAX backend: {jax.default_backend()} ({jax.device_count()} x {local[0].device_kind}"
        + (f" on {hosts} hosts)" if hosts > 1 else ")")
    ]
    if jax.default_backend() == "cpu" and _gpu_present():
        lines.append(
            "Warning: this machine has a GPU, but JAX is training on the CPU. For an NVIDIA card, install the cuda "
            'extra (pip install ".[cuda]", or ".[cuda12]" for drivers before 580), and check that JAX_PLATFORMS is not '
            "set to cpu."
        )
    return lines


def this_machine() -> Machine:
    device, count = _local_devices()[0], jax.device_count()
    if device.platform != "cpu":
        return Machine(count, 0, _device_memory(device), tpu=device.platform == "tpu")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return Machine(count, cores, host_memory() / jax.local_device_count())


def product_precision(asked: str) -> str:
    """What was asked for, if this machine has the instructions."""
    if asked == "auto" or platform() == "tpu" or offered_precision(asked) == asked:
        return asked
    warn(f"This processor has no {asked} instructions, so precision (--precision) has no effect.")
    return "float32"


def offered_precision(tolerated: str) -> str:
    """The precision that a probe tolerates, on a GPU or a CPU that has the instructions, and otherwise float32."""
    offered = platform() == "gpu" or (platform() == "cpu" and tolerated == "bfloat16" and _has_bfloat16())
    return tolerated if offered else "float32"


def agreed(machine: Machine) -> Machine:
    """The first host's view, since all hosts must cut the work alike."""
    if jax.process_count() == 1:
        return machine
    memory = multihost_utils.broadcast_one_to_all(np.float32(machine.memory))
    return machine._replace(memory=float(memory))


def make_mesh(shape: tuple[int, int, int]) -> Mesh:
    return Mesh(np.reshape(jax.devices(), shape), ("layers", "fits", "rows"))


def place(like: jax.ShapeDtypeStruct, read: Callable[..., np.ndarray]) -> jax.Array:
    """`read` gets a range along each axis. A host reads only what its devices hold, and each part once."""
    once = cache(read)

    def shard(index: Any) -> np.ndarray:
        return once(*(range(*part.indices(size)) for part, size in zip(index, like.shape, strict=True)))

    return jax.make_array_from_callback(like.shape, like.sharding, shard)


def place_all(likes: dict[str, jax.ShapeDtypeStruct], arrays: dict[str, np.ndarray]) -> dict[str, jax.Array]:
    return {
        name: place(like, lambda rows, *_, name=name: arrays[name][rows.start : rows.stop])
        for name, like in likes.items()
    }


def fetch(tree: Any) -> Any:
    """As NumPy arrays, whole, on every host."""
    return jax.device_get(tree) if jax.process_count() == 1 else multihost_utils.process_allgather(tree, tiled=True)


def _local_devices() -> list[Any]:
    """Starts JAX, which would take three quarters of each GPU at once and leave a model no room."""
    name = "XLA_PYTHON_CLIENT_PREALLOCATE"
    if name in os.environ:
        return jax.local_devices()
    os.environ[name] = "false"
    try:
        return jax.local_devices()
    finally:
        os.environ.pop(name, None)


def _device_memory(device: Any) -> float:
    """All of it, less what PyTorch holds in this process. JAX's own limit on a GPU is a share of the whole."""
    limit = (device.memory_stats() or {}).get("bytes_limit", 16e9)
    if device.platform != "gpu":
        return limit
    share = os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION")
    torch = sys.modules.get("torch")
    held = torch.cuda.memory_reserved(device.local_hardware_id) if torch and torch.cuda.is_initialized() else 0
    return limit / (1 if share else 0.75) - held


def _has_bfloat16() -> bool:
    features = Path("/proc/cpuinfo")
    return features.exists() and "bf16" in features.read_text()


def _gpu_present() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*")) or Path("/dev/kfd").exists()


def host_memory() -> int:
    """The total and not what is free at the moment, so that a command cuts its work the same way every time."""
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total
