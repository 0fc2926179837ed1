"""Executables on disk, found without tracing. JAX's own cache is keyed by the traced program, which takes seconds.

So the key must stand for everything that tracing reads. It can where all the code is ours and is as it is in its
files. That holds for the command line's own process, which alone turns this on.
"""

import hashlib
import io
import os
import pickle
import platform
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from types import FunctionType
from typing import Any

import jax
import psutil
from jax.experimental import serialize_executable
from jax.sharding import Mesh

from probing_jax.errors import InputError
from probing_jax.support.files import write_atomically
from probing_jax.support.manifests import digest

_PACKAGE = Path(__file__).resolve().parents[1]
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "numpy", "scipy")
_VARIABLES = ("XLA_", "JAX_", "FLAX_", "LIBTPU_", "NVIDIA_TF32_")

_software: str | None = None


def keep_executables() -> None:
    """Turns the store on, unless our source has changed since this process began, and so may not be what runs."""
    global _software
    files = sorted(_PACKAGE.rglob("*.py"))
    source = hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()
    if max(file.stat().st_ctime for file in files) < psutil.Process().create_time():
        _software = digest([source, [metadata.version(name) for name in _LIBRARIES]])


def are_kept() -> bool:
    """On one host's CPU. They replace JAX's cache, and so not where the user has set that up or turned it off."""
    is_chosen = jax.config.values["jax_compilation_cache_dir"] or not jax.config.values["jax_enable_compilation_cache"]
    return _software is not None and not is_chosen and jax.process_count() == 1 and jax.default_backend() == "cpu"


def kept(program: object, mesh: Mesh, arguments: Any, folder: Path, lower: Callable[[], jax.stages.Lowered]) -> Any:
    """The program's executable from the folder. One that is not there is lowered, compiled and saved."""
    file = _file_for(program, mesh, arguments, folder)
    if file and (executable := _load(file, mesh)):
        return executable
    lowered = lower()
    executable = lowered.compile()
    if file and "callback" not in lowered.as_text():  # A streamed layer's reader lives in this process.
        _save(file, executable)
    return executable


def _file_for(program: object, mesh: Mesh, arguments: Any, folder: Path) -> Path | None:
    """None if no key can stand for the program, as when it holds a user's function."""
    try:
        _OursOnly(described := io.BytesIO()).dump(program)
    except pickle.PicklingError:
        return None
    shapes = jax.tree.map(lambda leaf: f"{leaf.shape} {leaf.dtype} {leaf.sharding}", arguments)
    devices = [(each.id, each.device_kind, each.client.platform_version) for each in mesh.devices.flat]
    variables = {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES)}
    key = digest([_software, described.getvalue().hex(), shapes, devices, _processor(), variables])
    return folder / f"{key[:32]}.executable"


def _load(file: Path, mesh: Mesh) -> Any:
    """None if it is absent or damaged. It is then compiled, and written anew."""
    devices = list(mesh.devices.flat)
    with suppress(OSError):
        content = file.read_bytes()
        if hashlib.sha256(content[32:]).digest() == content[:32]:
            _prepare_lapack()
            code, inputs, outputs = pickle.loads(content[32:])
            return serialize_executable.deserialize_and_load(code, inputs, outputs, devices[0].client, devices)
    return None


def _save(file: Path, executable: Any) -> None:
    """A cache that cannot be written to, or a backend that cannot serialise, only costs the next run its tracing."""
    with suppress(InputError, ValueError, NotImplementedError, jax.errors.JaxRuntimeError):
        content = pickle.dumps(serialize_executable.serialize(executable))
        write_atomically(file, hashlib.sha256(content).digest() + content, "cache_dir")


@cache
def _prepare_lapack() -> None:
    """JAX finds LAPACK's routines when it first lowers a call to one. Without them, an executable crashes."""
    jax.jit(partial(jax.lax.linalg.cholesky, symmetrize_input=False)).lower(jax.ShapeDtypeStruct((2, 2), "float32"))


class _OursOnly(pickle.Pickler):
    """Spells out every field of an object. It refuses code that is not ours, which a pickle would only name."""

    def reducer_override(self, value: object) -> Any:
        code = value if isinstance(value, type | FunctionType) else type(value)
        if not code.__module__.startswith("probing_jax.") or "<" in code.__qualname__:
            raise pickle.PicklingError(code.__qualname__)
        return NotImplemented


def _processor() -> list[str]:
    """Code is compiled for the instructions of one make of CPU, and a cache may be shared by several."""
    about = Path("/proc/cpuinfo")
    if not about.exists():
        return [platform.node()]
    lines = re.findall(r"^(?:model name|flags|Features)\s*:.*", about.read_text(), re.MULTILINE)
    return [platform.machine(), *sorted(set(lines))]
