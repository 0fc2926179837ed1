"""The program: fit some probes on a chunk of layers and fits, and score their held-out rows."""

import zlib
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Float

from probing_jax.probes.base import Probe
from probing_jax.solvers.features import Dense
from probing_jax.solvers.fits import Fits, Fitted, Task
from probing_jax.solvers.ops import batched
from probing_jax.solvers.streams import derive

Outcome = dict[str, Any]
"""For one probe, each with a leading axis of fits: "logits" and the fields of `Fitted`."""
Arrays = dict[str, Any]


@dataclass(frozen=True)
class Program:
    """All that a compilation depends on, besides shapes. `sizes` are those of the datasets, the training one first."""

    probes: tuple[Probe, ...]
    task: Task
    sizes: tuple[int, ...]
    precision: str

    def sharded(self, mesh: Mesh) -> Any:
        """`one_layer` with a leading axis of layers, sharded over the mesh. The shards never wait for one another."""

        def chunk(layers: Arrays, shared: Arrays, each: Arrays) -> list[Outcome]:
            return batched(lambda layer: self.one_layer(layer, shared, each), layers)

        specs = (P("layers"), P(), P("fits"))
        return jax.shard_map(chunk, mesh=mesh, in_specs=specs, out_specs=P("layers", "fits"), check_vma=False)

    def one_layer(self, layer: Arrays, shared: Arrays, each: Arrays) -> list[Outcome]:
        """`shared` has the training rows and their targets; `each` is a chunk of `Plan.arrays`."""
        first = self.probes[0]
        x, centre = self._centre(layer["x"], layer["origin"])
        fits = Fits(
            y=shared["targets"][each["target"]],
            train=each["train"],
            inner=each["inner"],
            validation=each["validation"],
            half=each["half"],
            positive_weight=each["positive_weight"],
            key=batched(lambda identity: _stream(first, layer["number"], *identity), each["identity"]),
            task=self.task,
        )
        rows = shared["rows"]
        # Accelerators multiply in less than float32 unless told otherwise, and no solver converges on that.
        with jax.default_matmul_precision("float32" if first.exact else self.precision):
            fitted = first.fit_layer(self.probes, Dense(x if len(rows) == len(x) else x[rows]), fits)
        outcomes = []
        for probe, one in zip(self.probes, fitted, strict=True):
            with jax.default_matmul_precision("float32"):
                logits = batched(lambda one, test, probe=probe: _score(probe, one, Dense(x), test), one, each["test"])
            own = jnp.zeros((len(fits.y), 1), jnp.float32) if one.centre is None else one.centre
            outcomes.append(one._asdict() | {"centre": centre[None] + own, "logits": logits})
        return outcomes

    def _centre(self, x: Float[Array, "examples width"], origin: Array) -> tuple[Array, Array]:
        """The layer as the probes read it, and what was subtracted from `x`, which is the layer less `origin`."""
        centring = self.probes[0].centring
        if centring == "none":
            return x + origin[None], -origin
        if centring == "own":
            return x, jnp.zeros_like(origin)
        if centring == "typical":  # A median removes the offsets that would use up float32's digits.
            sample = x[: self.sizes[0] : max(1, self.sizes[0] // 15)]
            centre = jnp.sort(sample, axis=0)[len(sample) // 2]
            return x - centre[None], centre
        parts = jax.lax.split(x, self.sizes)
        return jnp.concatenate([part - part.mean(0, keepdims=True) for part in parts]), parts[0].mean(0)


def _score(probe: Probe, fitted: Fitted, x: Dense, rows: Array) -> Float[Array, "rows outputs"]:
    layers = probe.as_layers(fitted.weights)
    if layers and len(layers) == 1 and fitted.centre is None:  # Scoring every row is quicker than copying some.
        return x.project(layers[0][0].T).T[rows] + layers[0][1][None]
    return probe.apply(fitted.weights, x.take(rows) if fitted.centre is None else x.take(rows) - fitted.centre[None])


def _stream(probe: Probe, layer: Array, seed: Array, fold: Array) -> Array:
    """A key from the fit's identity alone, so that chunk sizes, devices and resumes change no result."""
    kind = jnp.array([zlib.crc32(type(probe).__name__.encode()), 0], jnp.uint32)
    return derive(derive(kind.at[1].set(seed), fold), layer)
