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

from probing_jax.backend.devices import offered_precision
from probing_jax.probes.base import Probe
from probing_jax.probes.trainable import Trainable
from probing_jax.solvers.blocks import Blocks, Sharded
from probing_jax.solvers.features import Dense, Features
from probing_jax.solvers.fits import Fits, Fitted, Task
from probing_jax.solvers.lists import for_rows
from probing_jax.solvers.ops import batched
from probing_jax.solvers.ragged import Ragged
from probing_jax.solvers.streams import derive
from probing_jax.train.chunks import Holding
from probing_jax.train.costs import is_long
from probing_jax.train.streaming import streamed

Outcome = dict[str, Any]
"""For one probe, each with a leading axis of fits: "logits" and the fields of `Fitted`."""
Arrays = dict[str, Any]


@dataclass(frozen=True)
class Program:
    """All that a compilation depends on, besides shapes. `longest` bounds an example's tokens."""

    probes: tuple[Probe, ...]
    task: Task
    precision: str
    holding: Holding
    longest: int = 0

    @property
    def light(self) -> bool:
        few = self.task.outputs < 4
        traits = [probe.traits for probe in self.probes]
        return all((each.linear or each.tokens) and (few or each.exact) for each in traits)

    @property
    def long(self) -> bool:
        return is_long(self.probes)

    @property
    def few_rows(self) -> bool:
        return self.holding.rows <= 2**15

    def sharded(self, mesh: Mesh) -> Any:
        """`one_layer` with a leading axis of layers, over the mesh. Only shards of rows wait for one another."""

        def chunk(layers: Arrays, shared: Arrays, each: Arrays) -> list[Outcome]:
            def one(layer: Arrays) -> list[Outcome]:
                return self.one_layer(self._features(layer, mesh), layer, shared, each)

            return batched(one, layers)

        layer = {"number": P("layers"), "centres": P("layers")}
        layer["x"] = P("layers") if self.holding.streamed else P("layers", "rows")
        specs = (layer, P(), P("fits"))
        return jax.shard_map(chunk, mesh=mesh, in_specs=specs, out_specs=P("layers", "fits"), check_vma=False)

    def one_layer(self, values: Features, layer: Arrays, shared: Arrays, each: Arrays) -> list[Outcome]:
        """`shared` and a chunk of `each` are the plan's `Arguments`."""
        first = self.probes[0]
        centres = layer["centres"]
        count = len(each["target"])
        x: Any = values
        if first.traits.tokens:
            x = Ragged(values, shared["offsets"], self.longest)
        elif len(centres) > 1:
            x = values.mapped(lambda x, dataset: x - centres[dataset], shared["dataset"])
        elif first.centring != "own":
            x = values.mapped(lambda x: x - centres)
        fits = Fits(
            y=shared["targets"][each["target"]],
            train=each["train"],
            inner=each["inner"],
            validation=each["validation"],
            half=each["half"],
            positive_weight=each["positive_weight"],
            key=batched(lambda identity: _stream(first, layer["number"], *identity), each["identity"]),
            task=self.task,
            partner=jnp.tile(shared["partner"], (count, 1)) if "partner" in shared else None,
        )
        with jax.default_matmul_precision(self._precision(centres.shape[1])):
            fitted = first.fit_layer(self.probes, x.select(shared["rows"]) if "rows" in shared else x, fits)
        outcomes = []
        for probe, one in zip(self.probes, fitted, strict=True):
            with jax.default_matmul_precision("float32"):
                logits = batched(lambda one, test, probe=probe: self._score(probe, one, x, test), one, each["test"])
            own = jnp.zeros((count, 1), jnp.float32) if one.centre is None else one.centre
            outcomes.append(one._asdict() | {"centre": centres[:1] + own, "logits": logits})
        return outcomes

    def _precision(self, width: int) -> str:
        """Accelerators multiply in less than float32 unless told otherwise, and no exact solver converges on that."""
        first = self.probes[0]
        if first.traits.exact:
            return "float32"
        if self.precision != "auto":
            return self.precision
        return offered_precision(first.tolerated_precision(width)) if isinstance(first, Trainable) else "float32"

    def _features(self, layer: Arrays, mesh: Mesh) -> Features:
        """`layer["x"]` is this device's rows, or the ticket by which it calls for them."""
        rows, block, on_host = self.holding
        x = layer["x"]
        local: Features
        if on_host:
            local = streamed(x, (rows, layer["centres"].shape[1]), block, mesh.devices.flat[0].platform == "cpu")
        else:
            local = Blocks.of(x, block) if block else Dense(x.astype(jnp.float32))
        return Sharded(local, "rows") if mesh.shape["rows"] > 1 else local

    def _score(self, probe: Probe, fitted: Fitted, x: Features, rows: Array) -> Float[Array, "rows outputs"]:
        if probe.traits.tokens:
            return probe.score(fitted.weights, x, rows)
        layers = probe.as_layers(fitted.weights)
        if layers and len(layers) == 1 and fitted.centre is None and self.task.outputs < 32:
            # Scoring every row is then quicker than copying some.
            return x.project(layers[0][0].T).T[rows] + layers[0][1][None]

        def some(rows: Array) -> Array:
            values = x.take(rows)
            return probe.apply(fitted.weights, values if fitted.centre is None else values - fitted.centre[None])

        return for_rows(x, rows, some)


def _stream(probe: Probe, layer: Array, seed: Array, fold: Array) -> Array:
    """A key from the fit's identity alone, so that chunk sizes, devices and resumes change no result."""
    kind = jnp.array([zlib.crc32(type(probe).__name__.encode()), 0], jnp.uint32)
    return derive(derive(kind.at[1].set(seed), fold), layer)
