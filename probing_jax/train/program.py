"""The compiled program: fit some probes on a chunk of layers and fits, and score their held-out rows."""

import zlib
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from probing_jax.probes.base import Probe
from probing_jax.solvers.fits import Fits, Task, forward
from probing_jax.solvers.ops import batched, typical_row
from probing_jax.solvers.streams import derive

# For one probe, each with a leading axis of fits: "logits" and the fields of `Fitted`.
Outcome = dict[str, Any]

_CPU_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    # YNNPACK has the fastest products, but its sums over a batch of logits take longer than those products.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}
# The older code generator takes half the time. It runs as fast, except for Adam's update of an MLP.
_QUICK_TO_COMPILE = {"xla_cpu_use_fusion_emitters": False}


@dataclass(frozen=True)
class Program:
    """All that a compilation depends on, besides shapes. `sizes` are those of the datasets, the training one first."""

    probes: tuple[Probe, ...]
    task: Task
    sizes: tuple[int, ...]
    precision: str

    def one_layer(self, x: Array, layer: Array, shared: dict[str, Array], each: dict[str, Array]) -> list[Outcome]:
        """`shared` has the training rows and their targets; `each` is a chunk of `Plan.arrays`."""
        first = self.probes[0]
        x, centre = self._centre(x)
        fits = Fits(
            y=shared["targets"][each["target"]],
            train=each["train"],
            inner=each["inner"],
            validation=each["validation"],
            positive_weight=each["positive_weight"],
            key=batched(lambda identity: _stream(first, layer, *identity), each["identity"]),
            task=self.task,
        )
        rows = shared["rows"]
        # Accelerators multiply in less than float32 unless told otherwise, and no solver converges on that.
        with jax.default_matmul_precision("float32" if first.exact else self.precision):
            fitted = first.fit_layer(self.probes, x if len(rows) == len(x) else x[rows], fits)
        with jax.default_matmul_precision("float32"):
            logits = [batched(lambda w, test: forward(w, x, test), f.weights, each["test"]) for f in fitted]
        centres = [centre[None] + f.weights.get("centre", jnp.zeros((len(fits.y), 1))) for f in fitted]
        return [
            {**f._asdict(), "weights": {**f.weights, "centre": c}, "logits": z}
            for f, c, z in zip(fitted, centres, logits, strict=True)
        ]

    def _centre(self, x: Array) -> tuple[Array, Array]:
        centring = self.probes[0].centring
        if centring in ("none", "own"):
            return x, jnp.zeros_like(x[0])
        if centring == "typical":
            centre = typical_row(x[: self.sizes[0]])
            return x - centre[None], centre
        parts = jax.lax.split(x, self.sizes)
        return jnp.concatenate([part - part.mean(0, keepdims=True) for part in parts]), parts[0].mean(0)


def sharded(program: Program, mesh: Mesh) -> Any:
    """`one_layer` with a leading axis of layers, sharded over the mesh. The shards never wait for one another."""

    def chunk(x: Array, layers: Array, shared: dict[str, Array], each: dict[str, Array]) -> list[Outcome]:
        return batched(lambda x, layer: program.one_layer(x, layer, shared, each), x, layers)

    specs = (P("layers"), P("layers"), P(), P("fits"))
    return jax.shard_map(chunk, mesh=mesh, in_specs=specs, out_specs=P("layers", "fits"), check_vma=False)


@lru_cache(maxsize=64)
def jitted(program: Program, mesh: Mesh) -> Any:
    on_cpu = mesh.devices.flat[0].platform == "cpu"
    wanted = _CPU_OPTIONS | (_QUICK_TO_COMPILE if all(probe.linear for probe in program.probes) else {})
    options = {name: value for name, value in wanted.items() if on_cpu and _is_known(name, value)}
    return jax.jit(sharded(program, mesh), compiler_options=options or None)


@cache
def _is_known(option: str, value: Any) -> bool:
    """XLA's option names change between versions, and these only add speed, so each is tried first."""
    try:
        jax.jit(lambda x: x, compiler_options={option: value}).lower(jax.ShapeDtypeStruct((), jnp.float32)).compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _stream(probe: Probe, layer: Array, seed: Array, fold: Array) -> Array:
    """A key from the fit's identity alone, so that chunk sizes, devices and resumes change no result."""
    kind = jnp.array([zlib.crc32(type(probe).__name__.encode()), 0], jnp.uint32)
    return derive(derive(kind.at[1].set(seed), fold), layer)
