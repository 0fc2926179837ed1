"""What this process does while a child reads the activations: all that needs none."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module

from probing_jax.outputs.fitting import compile_ahead
from probing_jax.plans.baselines import baseline_scores
from probing_jax.train.compute import Compute
from probing_jax.train.plan import Plan


@contextmanager
def getting_ready(plans: Sequence[Plan], width: int, layers: int, compute: Compute, writes: bool) -> Iterator[None]:
    """Works in a thread for as long as the body lasts. The run does what is left, and meets again what failed here."""
    thread = ThreadPoolExecutor(1)
    # First, so that a cache hit, which ends the body at once, compiles nothing that a resumed run may not need.
    thread.submit(import_module, "orbax.checkpoint.v1" if writes and plans else "probing_jax.plans.execute")
    for plan in plans:
        thread.submit(compile_ahead, plan, [len(data) for data in plan.datasets], width, layers, compute)
        if "baselines" in plan.controls:
            thread.submit(baseline_scores, plan)
    thread.submit(import_module, "probing_jax.outputs.writing" if writes else "probing_jax.outputs.result")
    try:
        yield
    finally:
        thread.shutdown(wait=False, cancel_futures=True)
    thread.shutdown()
