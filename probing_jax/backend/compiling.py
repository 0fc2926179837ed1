"""Compiling a program once: for this process, and on disk for later ones."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh, SingleDeviceSharding

from probing_jax.backend import executables

# A program holds some 13 MB and 300 memory maps, of which a process may have 65,530.
_KEPT = 16
_CPU_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_backend_optimization_level": 1,  # A fifth less time to compile, and no slower to run.
    # YNNPACK has the fastest products, but its sums over a batch of logits take longer than those products.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}
# The older code generator takes half the time. Its elementwise loops are slow, but a few logits need little of them.
_QUICK_TO_COMPILE = {"xla_cpu_use_fusion_emitters": False}
# This pass cuts each long sum into three kernels, for the sake of its rounding. They take a third of the compilation.
_PLAIN_SUMS = {"xla_disable_hlo_passes": "tree_reduction_rewriter"}
# Tiles that are nearly the best take as little as a tenth of the time to compile, and by the compiler's own estimate up
# to a sixth more to run. Limiting its vector memory instead costs more, and can abort it.
_LONG_ON_TPU = {"xla_jf_convolution_performance_target": 0.9}

_programs: OrderedDict[Hashable, Future[Any]] = OrderedDict()
_lock = threading.Lock()
_cache_users = 0
_before: dict[str, Any] = {}  # The settings that we have replaced.


class Compilable(Hashable, Protocol):
    @property
    def light(self) -> bool:
        """Whether it has little elementwise work."""

    @property
    def long(self) -> bool:
        """Whether it has hundreds of operations."""

    @property
    def few_rows(self) -> bool:
        """Whether float32 can add up a value for each row in one run."""

    def sharded(self, mesh: Mesh) -> Callable[..., Any]:
        """The function to compile."""


def compiled(program: Compilable, identity: Hashable, mesh: Mesh, arguments: Any, folder: Path) -> Any:
    """The executable for arguments of these shapes. A thread that asks while another compiles it waits for that.

    Args:
        program: what to compile.
        identity: all else that it depends on.
        mesh: the devices.
        arguments: a tree of `ShapeDtypeStruct`s.
        folder: where JAX keeps compiled programs, unless the user has chosen a place.
    """
    leaves, structure = jax.tree.flatten(arguments)
    key = program, identity, mesh, structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
    with _lock:
        future = _programs.setdefault(key, ours := Future[Any]())
        _programs.move_to_end(key)
        if len(_programs) > _KEPT:
            _programs.popitem(last=False)
    if future is ours:
        try:
            future.set_result(_loaded_or_compiled(program, mesh, arguments, folder))
        except BaseException as error:
            with _lock:
                _programs.pop(key, None)
            future.set_exception(error)
    return future.result()


def _loaded_or_compiled(program: Compilable, mesh: Mesh, arguments: Any, folder: Path) -> Any:
    if executables.are_kept():
        return executables.kept(program, mesh, arguments, folder, lambda: lower(program, mesh, arguments))
    lowered = lower(program, mesh, arguments)
    with _cached_in(folder):
        return lowered.compile()


def forget() -> None:
    """For a benchmark that counts compilation."""
    _programs.clear()


def lower(program: Compilable, mesh: Mesh, arguments: Any) -> jax.stages.Lowered:
    """Through a function that nothing else refers to, so that JAX's own caches let go of it when we do."""
    device = mesh.local_devices[0] if jax.process_count() > 1 else mesh.devices.flat[0]
    by_platform: dict[str, dict[str, Any]] = {
        "cpu": _CPU_OPTIONS | (_QUICK_TO_COMPILE if program.light else {}) | (_PLAIN_SUMS if program.few_rows else {}),
        "tpu": _LONG_ON_TPU if program.long else {},
    }
    wanted = by_platform.get(device.platform, {})
    unset = {name: value for name, value in wanted.items() if name not in os.environ.get("XLA_FLAGS", "")}
    options = {name: value for name, value in unset.items() if _is_known(name, value, device)}
    with jax.enable_x64(False):
        return jax.jit(program.sharded(mesh), compiler_options=options or None).lower(*arguments)


@cache
def _is_known(option: str, value: Any, device: Any) -> bool:
    """XLA's option names change between versions, and these only add speed, so each is tried first."""
    number = jax.ShapeDtypeStruct((), jnp.float32, sharding=SingleDeviceSharding(device))
    try:
        jax.jit(lambda x: x, compiler_options={option: value}).lower(number).compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


@contextmanager
def _cached_in(folder: Path) -> Iterator[None]:
    """JAX's cache is a global setting. It is ours only while we compile, and never if the user has set it."""
    global _cache_users
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    with _lock:
        ours = bool(_cache_users) or (
            not jax.config.values["jax_compilation_cache_dir"] and os.access(nearest, os.W_OK)
        )
        _cache_users += ours
        if ours and _cache_users == 1:
            settings = {"jax_compilation_cache_dir": str(folder), "jax_persistent_cache_min_compile_time_secs": 0}
            _before.update({name: jax.config.values[name] for name in settings})
            _set_cache(settings)
    try:
        yield
    finally:
        with _lock:
            _cache_users -= ours
            if ours and not _cache_users:
                _set_cache(_before)


def _set_cache(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()
