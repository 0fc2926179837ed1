"""Runs a plan: compiles once per group of probes, then streams the layers through."""

import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import jax
import scipy.linalg  # noqa: F401  JAX's LAPACK on a CPU. It must be loaded before its threads can be limited.
from threadpoolctl import threadpool_limits

from probing_jax.activations.layers import Activations, Layout, Place
from probing_jax.backend.compute import Compute
from probing_jax.errors import InputError
from probing_jax.probes.base import Probe
from probing_jax.support.progress import progress_bar
from probing_jax.train.calls import VECTORS, Calls, Running, cut_plan, pooling_of
from probing_jax.train.chunks import Chunks, Machine
from probing_jax.train.linear_skip import mix_skip_paths, with_skip_paths
from probing_jax.train.outcomes import LayerOutcome
from probing_jax.train.plan import Plan

_OUT_OF_MEMORY = re.compile("RESOURCE_EXHAUSTED|out of memory", re.IGNORECASE)


def train(
    x: Activations, plan: Plan, places: Sequence[Place], compute: Compute, title: str = "Fitting"
) -> Iterator[tuple[Place, LayerOutcome]]:
    """Fits every probe of a plan at each of `places`, in order.

    Args:
        x: the activations, [layers, examples, width].
        plan: the probes, and the fits that each is given.
        places: the layers, or heads, that are still to fit.
        compute: how the machine may be used.
        title: of the progress bar.

    Yields:
        A place, and each probe's outcome there: held-out logits [fits, rows, outputs], how each fit ended, and the
        weights of the fits with a saved role.
    """
    if not places:
        return
    *pooled, last = _by_pooling(with_skip_paths(plan), x.offsets is not None)
    earlier = [dict(_train(x, part, places, compute, title)) for part in pooled]
    for place, outcome in _train(x, last, places, compute, title):
        for part in earlier:
            outcome |= part.pop(place)
        yield place, {name: outcome[name] for name in plan.probes}


def chunks_for(
    plan: Plan, width: int, places: int, machine: Machine, compute: Compute, layout: Layout = VECTORS
) -> Chunks:
    """How the part of a plan that needs the most memory would be cut."""
    parts = _by_pooling(with_skip_paths(plan), layout.offsets is not None)
    return max((cut_plan(part, width, places, machine, compute, layout) for part in parts), key=lambda each: each.bytes)


def _by_pooling(plan: Plan, has_tokens: bool) -> list[Plan]:
    """A plan for each matrix that its probes read of a layer. That of all tokens, which is the slowest, comes last."""
    probes: dict[str, dict[str, Probe]] = {}
    for name, probe in plan.probes.items():
        if pooling_of(probe) != "mean" and not has_tokens:
            raise InputError(
                f"The {name} probe reads an example's tokens, but these activations have one vector for each. Extract "
                'them with pooling="none" (--pooling=none), or pass Tokens.'
            )
        probes.setdefault(pooling_of(probe), {})[name] = probe
    order = sorted(probes, key=lambda pooling: pooling == "none")
    return [replace(plan, probes=probes[pooling]) for pooling in order] if len(order) > 1 else [plan]


def _train(
    x: Activations, plan: Plan, places: Sequence[Place], compute: Compute, title: str
) -> Iterator[tuple[Place, LayerOutcome]]:
    """Memory is only estimated, and others may use it too. If it runs out, the other layers go in smaller calls."""

    def calls_within(memory_gb: float | None) -> Calls:
        return Calls(plan, x.sizes, x.width, len(x.places), replace(compute, memory_gb=memory_gb), x.layout)

    calls = calls_within(compute.memory_gb)
    done = 0
    while True:
        try:
            for place, outcomes in _run(x, calls, places[done:], title):
                done += 1
                yield place, mix_skip_paths(plan, outcomes, calls.units, x.width)
            return
        except (jax.errors.JaxRuntimeError, MemoryError) as error:
            if not isinstance(error, MemoryError) and not _OUT_OF_MEMORY.search(str(error)):
                raise
        calls = _smaller(calls.chunks.bytes / 1e9, calls_within)


def _smaller(failed_gb: float, calls_within: Callable[[float], Calls]) -> Calls:
    if jax.process_count() == 1:  # Hosts would have to agree on a retry, and the others may not have failed.
        for share in (0.5, 0.9):
            with suppress(InputError):
                return calls_within(share * failed_gb)
    raise InputError(
        f"The device ran out of memory while fitting, with calls of about {failed_gb:.3g} GB. Stop other programs that "
        "use it, lower memory_gb (--memory_gb), or use fewer examples (--max_examples) or a smaller probe."
    )


def _run(x: Activations, calls: Calls, places: Sequence[Place], title: str) -> Iterator[tuple[Place, LayerOutcome]]:
    plan, compute = calls.plan, calls.compute
    per_layer = len(plan.fits) * len(plan.probes)
    with ExitStack() as stack:
        stack.enter_context(threadpool_limits(1, "blas"))  # LAPACK's idle threads spin, and halve XLA's speed.
        bar = progress_bar(
            title,
            len(x.places) * per_layer,
            "fit",
            initial=(len(x.places) - len(places)) * per_layer,
            disable=None if compute.progress is None else not compute.progress,
            smoothing=0.05,
        )
        stack.enter_context(bar)
        pool = ThreadPoolExecutor(calls.chunks.workers) if jax.process_count() == 1 else _InOrder()
        stack.callback(pool.shutdown, cancel_futures=True)
        programs = [pool.submit(calls.compile, group) for group in range(len(calls.groups))]
        # The pool trains while this thread reads the next chunk, and while the caller saves the last one.
        running: deque[Running] = deque()
        for start in range(0, len(places), calls.chunks.layers):
            running.append(calls.submit(x, places[start : start + calls.chunks.layers], programs, pool, bar))
            if len(running) == calls.chunks.resident:
                yield from calls.collect(running.popleft())
        while running:
            yield from calls.collect(running.popleft())


class _InOrder(Executor):
    """Runs each call at once. Hosts must launch their programs in the same order, which threads would not keep."""

    def submit(self, function: Any, /, *arguments: Any, **keywords: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(function(*arguments, **keywords))
        return future
