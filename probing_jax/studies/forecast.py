"""What a run will fit, download and need, before it starts. Nothing here loads a model."""

from collections import Counter

from probing_jax.plans.planning import with_erasure
from probing_jax.train.compute import Compute
from probing_jax.train.devices import this_machine
from probing_jax.train.plan import SAVED_ROLES, Plan
from probing_jax.train.trainer import chunks_for

_RUNTIME = 0.8e9  # Python, JAX and the compiled programs.


def size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def describe_plan(plan: Plan, layers: int, width: int, compute: Compute, needs: Counter[str]) -> str:
    """A line about its fits and their memory."""
    parts = with_erasure(plan).values()
    fits = layers * sum(len(part.fits) * len(part.probes) for part in parts)
    memory = max(chunks_for(part, width, layers, this_machine(), compute).bytes for part in parts)
    columns = sum(plan.task.outputs if p.linear else getattr(p, "hidden", 0) or width for p in plan.probes.values())
    needs["probes"] += 4 * layers * width * columns * len(plan.with_role(*SAVED_ROLES))
    scored = ", ".join(data.name for data in plan.datasets)
    return (
        f"{plan.experiment} on {plan.train.name}, scored on {scored}: {fits:,} fits ({layers} layers, "
        f"{len(plan.splits)} folds, {' and '.join(plan.probes)}); memory about {size(memory + _RUNTIME)}"
    ) + "".join(f"\n    not scored on {name}: {reason}" for name, reason in plan.unscored.items())


def describe_needs(needs: Counter[str]) -> str:
    """`needs` holds bytes of "activations" and of "probes", and of each "download NAME", over all parts of a study."""
    downloads = sum(count for name, count in needs.items() if name.startswith("download "))
    return (
        f"In all: models to download {size(downloads)}; disk for activations {size(needs['activations'])}, less what "
        f"is cached already; disk for probes {size(needs['probes'])}."
    )
