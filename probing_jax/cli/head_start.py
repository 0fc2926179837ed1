"""Other processes that start before JAX is imported, so that their imports and ours overlap."""

from probing_jax.activations.cache import list_cache
from probing_jax.models.child import start_early
from probing_jax.settings.study import Study


def start_model(study: Study) -> None:
    """For a first model of which nothing is cached. Which dumps a run needs is known only after the imports."""
    first = next(iter(study.run.models), None)
    if not isinstance(first, str) or study.machine.dry_run or {"score", "combine"} & set(study.run.experiment):
        return
    cached = (entry.metadata for entry in list_cache(study.machine.cache_dir) if entry.state == "complete")
    if study.run.datasets and not any(about and about.model == first for about in cached):
        start_early(first)
