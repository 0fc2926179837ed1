"""Runs a plan: compiles once per group of probes, then streams the layers through."""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import jax
import numpy as np
import scipy.linalg  # noqa: F401  JAX's LAPACK on a CPU. It must be loaded before its threads can be limited.
from threadpoolctl import threadpool_limits
from tqdm.auto import tqdm

from probing_jax.activations.layers import Activations
from probing_jax.probes.base import Shape
from probing_jax.solvers.endings import Ending
from probing_jax.support.progress import progress_bar
from probing_jax.train import devices
from probing_jax.train.chunks import Chunks, Machine, plan_chunks
from probing_jax.train.compute import Compute
from probing_jax.train.plan import SAVED_ROLES, Plan
from probing_jax.train.program import Outcome, Program, jitted

LayerOutcome = dict[str, Outcome]  # By the name of the probe.


def train(
    x: Activations, plan: Plan, layers: Sequence[int], compute: Compute, title: str = "Fitting"
) -> Iterator[tuple[int, LayerOutcome]]:
    """Yields each of `layers` as it is finished, in order. Weights are those of the fits with a saved role."""
    if not layers:
        return
    chunks = chunks_for(plan, x.width, len(x.layers), devices.agreed(devices.this_machine()), compute)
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
        pool = ThreadPoolExecutor(chunks.workers) if jax.process_count() == 1 else _InOrder()
        stack.callback(pool.shutdown, cancel_futures=True)
        calls = _Calls(x, plan, chunks, compute, pool, bar)
        # The pool trains while this thread reads the next chunk, and while the caller saves the last one.
        running: deque[tuple[Sequence[int], list[list[Future[Any]]]]] = deque()
        for start in range(0, len(layers), chunks.layers):
            chunk = layers[start : start + chunks.layers]
            running.append((chunk, calls.submit(chunk)))
            if len(running) == chunks.resident:
                yield from calls.collect(*running.popleft())
        while running:
            yield from calls.collect(*running.popleft())


def chunks_for(plan: Plan, width: int, layers: int, machine: Machine, compute: Compute) -> Chunks:
    groups = [[plan.probes[name] for name in names] for names in work_groups(plan)]
    shape = Shape(plan.targets.shape[1], width, plan.task.outputs)
    return plan_chunks(groups, shape, layers, len(plan.fits), machine, compute.memory_gb)


def work_groups(plan: Plan) -> list[list[str]]:
    """The names of the probes that are fitted in one call."""
    groups: dict[Hashable, list[str]] = {}
    for name, probe in plan.probes.items():
        groups.setdefault(probe.shares_work, []).append(name)
    return list(groups.values())


def shared_arrays(plan: Plan) -> dict[str, np.ndarray]:
    rows = plan.training_rows
    return {"rows": rows.astype(np.int32), "targets": np.ascontiguousarray(plan.targets[:, rows].swapaxes(1, 2))}


class _InOrder(Executor):
    """Runs each call at once. Hosts must launch their programs in the same order, which threads would not keep."""

    def submit(self, function: Any, /, *arguments: Any, **keywords: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(function(*arguments, **keywords))
        return future


class _Calls:
    """The calls that one chunk of layers takes. Short chunks are padded with repeats, so that shapes never change."""

    def __init__(self, x: Activations, plan: Plan, chunks: Chunks, compute: Compute, pool: Executor, bar: tqdm) -> None:
        self.x, self.plan, self.chunks, self.pool, self.bar = x, plan, chunks, pool, bar
        self.groups, self.mesh = work_groups(plan), devices.make_mesh(chunks.mesh)
        self.programs = [
            Program(tuple(plan.probes[name] for name in names), plan.task, x.sizes, compute.precision)
            for names in self.groups
        ]
        self.shared = devices.place_all(self.mesh, None, shared_arrays(plan))
        self.fit_chunks = [self._cut_fits(size) for size in chunks.fits]
        self.compiled: list[Future[Any]] = []

    def submit(self, layers: Sequence[int]) -> list[list[Future[Any]]]:
        padded = np.resize(layers, self.chunks.layers).astype(np.uint32)

        def read(part: slice) -> np.ndarray:
            values = [self.x.read(int(layer)) for layer in padded[part]]
            return values[0][None] if len(values) == 1 else np.stack(values)

        x = devices.place(self.mesh, "layers", (len(padded), self.x.examples, self.x.width), read)
        arguments = x, devices.place_all(self.mesh, "layers", padded), self.shared
        if not self.compiled:
            for program, ((_, each), *_) in zip(self.programs, self.fit_chunks, strict=True):
                with jax.enable_x64(False):
                    lowered = jitted(program, self.mesh).lower(*arguments, each)
                self.compiled.append(self.pool.submit(lowered.compile))

        def call(group: int, fits: int, each: dict[str, jax.Array]) -> list[Outcome]:
            outcomes = devices.fetch(self.compiled[group].result()(*arguments, each))
            self.bar.update(len(layers) * fits * len(outcomes))
            return outcomes

        return [[self.pool.submit(call, i, *chunk) for chunk in cut] for i, cut in enumerate(self.fit_chunks)]

    def collect(self, layers: Sequence[int], futures: list[list[Future[Any]]]) -> Iterator[tuple[int, LayerOutcome]]:
        results = [[future.result() for future in group] for group in futures]
        count = len(self.plan.fits)
        for i, layer in enumerate(layers):
            outcomes: LayerOutcome = {}
            for names, parts in zip(self.groups, results, strict=True):
                joined = jax.tree.map(lambda *arrays, i=i: np.concatenate([a[i] for a in arrays])[:count], *parts)
                outcomes.update(zip(names, joined, strict=True))
            yield layer, {name: _finish(self.plan, outcomes[name]) for name in self.plan.probes}

    def _cut_fits(self, size: int) -> list[tuple[int, dict[str, jax.Array]]]:
        count, cut = len(self.plan.fits), []
        for start in range(0, count, size):
            chosen = np.minimum(np.arange(start, start + size), count - 1)
            each = {name: values[chosen] for name, values in self.plan.arrays.items()}
            cut.append((min(size, count - start), devices.place_all(self.mesh, "fits", each)))
        return cut


def _finish(plan: Plan, outcome: Outcome) -> Outcome:
    """Blanks what was not learnt, so that a fit that failed can never pass for one at chance."""
    weights, logits = outcome["weights"], outcome["logits"]
    finite = np.isfinite(logits).all(1) & np.isfinite(weights["kernel"]).all(1) & np.isfinite(weights["bias"])
    sound = plan.learnable & finite.reshape(*plan.learnable.shape, -1).all(-1)
    outputs = np.repeat(sound, plan.task.classes, axis=1)
    weights["bias"] = np.where(outputs, weights["bias"], np.nan)
    saved = plan.with_role(*SAVED_ROLES)
    return {
        "logits": np.where(outputs[:, None], logits, np.nan),
        "converged": outcome["converged"] & sound,
        "steps": outcome["steps"],
        "ended": np.select(
            [~plan.learnable, ~sound, outcome["converged"]],
            [Ending.ONE_CLASS, Ending.DIVERGED, Ending.CONVERGED],
            Ending.OUT_OF_STEPS,
        ).astype(np.int8),
        "inner_loss": np.where(sound, outcome["inner_loss"], np.nan),
        "penalty": np.where(sound, outcome["penalty"], np.nan),
        **{name: w[saved] for name, w in weights.items() if saved},
    }
