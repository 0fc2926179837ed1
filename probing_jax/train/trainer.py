"""Runs a plan: compiles once per group of probes, then streams the layers through."""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import jax
import numpy as np
import scipy.linalg  # noqa: F401  JAX's LAPACK on a CPU. It must be loaded before its threads can be limited.
from jax.sharding import NamedSharding, PartitionSpec
from threadpoolctl import threadpool_limits
from tqdm.auto import tqdm

from probing_jax.activations.layers import Activations
from probing_jax.probes.base import Shape
from probing_jax.support.files import cache_root
from probing_jax.support.progress import progress_bar
from probing_jax.train import devices
from probing_jax.train.chunks import Chunks, Machine, plan_chunks
from probing_jax.train.compiling import compiled
from probing_jax.train.compute import Compute
from probing_jax.train.halves import halves
from probing_jax.train.outcomes import LayerOutcome, Units, finish
from probing_jax.train.plan import Plan
from probing_jax.train.program import Arrays, Outcome, Program

Running = tuple[Sequence[int], list[list[Future[Any]]]]


def train(
    x: Activations, plan: Plan, layers: Sequence[int], compute: Compute, title: str = "Fitting"
) -> Iterator[tuple[int, LayerOutcome]]:
    """Yields each of `layers` as it is finished, in order. Weights are those of the fits with a saved role."""
    if not layers:
        return
    calls = Calls(plan, x.sizes, x.width, len(x.layers), compute)
    per_layer = len(plan.fits) * len(plan.probes)
    with ExitStack() as stack:
        stack.enter_context(threadpool_limits(1, "blas"))  # LAPACK's idle threads spin, and halve XLA's speed.
        bar = progress_bar(
            title,
            len(x.layers) * per_layer,
            "fit",
            initial=(len(x.layers) - len(layers)) * per_layer,
            disable=None if compute.progress is None else not compute.progress,
            smoothing=0.05,
        )
        stack.enter_context(bar)
        pool = ThreadPoolExecutor(calls.chunks.workers) if jax.process_count() == 1 else _InOrder()
        stack.callback(pool.shutdown, cancel_futures=True)
        programs = [pool.submit(calls.compile, group) for group in range(len(calls.groups))]
        # The pool trains while this thread reads the next chunk, and while the caller saves the last one.
        running: deque[Running] = deque()
        for start in range(0, len(layers), calls.chunks.layers):
            running.append(calls.submit(x, layers[start : start + calls.chunks.layers], programs, pool, bar))
            if len(running) == calls.chunks.resident:
                yield from calls.collect(x, *running.popleft())
        while running:
            yield from calls.collect(x, *running.popleft())


def chunks_for(plan: Plan, width: int, layers: int, machine: Machine, compute: Compute) -> Chunks:
    groups = [[plan.probes[name] for name in names] for names in _work_groups(plan)]
    shape = Shape(plan.targets.shape[1], width, plan.task.outputs)
    return plan_chunks(groups, shape, layers, len(plan.fits), machine, compute.memory_gb)


def _work_groups(plan: Plan) -> list[list[str]]:
    """The names of the probes that are fitted in one call."""
    groups: dict[Hashable, list[str]] = {}
    for name, probe in plan.probes.items():
        groups.setdefault(probe.shares_work, []).append(name)
    return list(groups.values())


class _InOrder(Executor):
    """Runs each call at once. Hosts must launch their programs in the same order, which threads would not keep."""

    def submit(self, function: Any, /, *arguments: Any, **keywords: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(function(*arguments, **keywords))
        return future


class Calls:
    """The calls that one chunk of layers takes. Short chunks are padded with repeats, so that shapes never change."""

    def __init__(self, plan: Plan, sizes: Sequence[int], width: int, layers: int, compute: Compute) -> None:
        self.plan, self.compute, self.groups, self.units = plan, compute, _work_groups(plan), Units.of(plan)
        self.chunks = chunks_for(plan, width, layers, devices.agreed(devices.this_machine()), compute)
        self.mesh, self.shape = devices.make_mesh(self.chunks.mesh), (self.chunks.layers, sum(sizes), width)
        ignored = not compute.narrow_on_cpu and self.mesh.devices.flat[0].platform == "cpu"
        precision = "float32" if ignored else devices.product_precision(compute.precision)
        self.programs = [
            Program(tuple(plan.probes[name] for name in names), plan.task, tuple(sizes), precision)
            for names in self.groups
        ]
        rows = plan.training_rows
        targets = np.ascontiguousarray(self.units.targets[:, rows].swapaxes(1, 2))
        self.shared = {"rows": rows.astype(np.int32), "targets": targets}
        self.each = plan.arrays | {"target": self.units.index, "half": halves(plan)}

    def shapes(self, group: int) -> tuple[Arrays, Arrays, Arrays]:
        """The arguments of a group's program, without their values."""

        def like(axis: str | None, shape: Sequence[int], dtype: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self.mesh, PartitionSpec(axis)))

        (count, _, width), fits = self.shape, self.chunks.fits[group]
        layers = {"x": (self.shape, np.float32), "origin": ((count, width), np.float32), "number": ([count], np.uint32)}
        return (
            {name: like("layers", *kind) for name, kind in layers.items()},
            {name: like(None, a.shape, a.dtype) for name, a in self.shared.items()},
            {name: like("fits", (fits, *a.shape[1:]), a.dtype) for name, a in self.each.items()},
        )

    def compile(self, group: int) -> Any:
        folder = cache_root(self.compute.cache_dir) / "compiled"
        return compiled(self.programs[group], self.mesh, self.shapes(group), folder)

    def submit(
        self, x: Activations, layers: Sequence[int], programs: list[Future[Any]], pool: Executor, bar: tqdm
    ) -> Running:
        padded = np.resize(layers, self.chunks.layers).astype(np.uint32)

        def read(part: slice) -> np.ndarray:
            values = [x.read(int(layer), less_origin=True) for layer in padded[part]]
            return values[0][None] if len(values) == 1 else np.stack(values)

        small = {"number": padded, "origin": np.stack([x.origin(int(layer)) for layer in padded], dtype=np.float32)}
        chunk = devices.place_all(self.mesh, "layers", small) | {
            "x": devices.place(self.mesh, "layers", self.shape, read)
        }
        shared, cuts = self._placed

        def call(group: int, fits: int, each: Arrays) -> list[Outcome]:
            outcomes = devices.fetch(programs[group].result()(chunk, shared, each))
            bar.update(len(layers) * fits * len(outcomes))
            return outcomes

        return layers, [[pool.submit(call, group, *part) for part in cut] for group, cut in enumerate(cuts)]

    def collect(
        self, x: Activations, layers: Sequence[int], futures: list[list[Future[Any]]]
    ) -> Iterator[tuple[int, LayerOutcome]]:
        results = [[future.result() for future in group] for group in futures]
        plan, count = self.plan, len(self.plan.fits)
        for i, layer in enumerate(layers):
            outcomes: LayerOutcome = {}
            for names, parts in zip(self.groups, results, strict=True):
                joined = jax.tree.map(lambda *arrays, i=i: np.concatenate([a[i] for a in arrays])[:count], *parts)
                outcomes.update(zip(names, joined, strict=True))
            origin = x.origin(layer)
            yield layer, {name: finish(plan, p, outcomes[name], self.units, origin) for name, p in plan.probes.items()}

    @cached_property
    def _placed(self) -> tuple[Arrays, list[list[tuple[int, Arrays]]]]:
        """What all layers share, and for each group its chunks of fits, each with the number that are not padding."""
        count = len(self.plan.fits)

        def cut(start: int, size: int) -> tuple[int, Arrays]:
            chosen = np.minimum(np.arange(start, start + size), count - 1)
            each = {name: values[chosen] for name, values in self.each.items()}
            return min(size, count - start), devices.place_all(self.mesh, "fits", each)

        cuts = [[cut(start, size) for start in range(0, count, size)] for size in self.chunks.fits]
        return devices.place_all(self.mesh, None, self.shared), cuts
