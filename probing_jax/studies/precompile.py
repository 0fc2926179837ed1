"""What this process does while a child reads the activations: all that needs none."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module

from probing_jax.activations.extraction import MODULE_SITE
from probing_jax.backend.compute import Compute
from probing_jax.controls.baselines import baseline_scores
from probing_jax.errors import InputError
from probing_jax.results.fitting import compile_ahead
from probing_jax.studies.planning import for_pooling
from probing_jax.studies.probed_model import ProbedModel
from probing_jax.support.progress import warn
from probing_jax.train.plan import Plan


@contextmanager
def getting_ready(plans: Sequence[Plan], first: ProbedModel, writes: bool, compute: Compute) -> Iterator[None]:
    """Works in a thread for as long as the body lasts. The run itself does what is left."""
    thread = ThreadPoolExecutor(1)
    # First, so that a cache hit, which ends the body at once, compiles nothing that a resumed run may not need.
    # Nothing waits for it, so it then overlaps with the first fits.
    if writes:
        thread.submit(import_module, "probing_jax.report.page")
    tasks: list[Future] = []
    site, pooling = first.settings.outputs[0]
    (layers, heads, width), narrow = first.expected_shape(site), first.settings.storage == "bfloat16"
    for plan in plans:
        if pooling != "none" and not site.startswith(MODULE_SITE):  # Whose shapes only the reading tells.
            shapes = [len(data) for data in plan.datasets], width * plan.train.vectors, layers * (heads or 1)
            tasks.append(thread.submit(compile_ahead, for_pooling(plan, pooling), *shapes, compute, narrow))
        if "baselines" in plan.controls:
            tasks.append(thread.submit(baseline_scores, plan))
    try:
        yield
    finally:
        thread.shutdown(wait=False, cancel_futures=True)
    for error in (task.exception() for task in tasks if not task.cancelled()):
        if error and not isinstance(error, InputError):  # Bad input is met again, and then skips only its model.
            warn(f"Work that was to overlap with the model failed, and is repeated: {type(error).__name__}: {error}")
