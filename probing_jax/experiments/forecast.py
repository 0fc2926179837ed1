"""What a run will fit, download and need, before it starts. Nothing here loads a model."""

from collections.abc import Iterator

from probing_jax.experiments.layer_choice import SLOTS
from probing_jax.experiments.study import ModelRun
from probing_jax.experiments.trial import Trial
from probing_jax.probes.mlp import MLP
from probing_jax.train.compute import Compute
from probing_jax.train.devices import this_machine
from probing_jax.train.plan import SAVED_ROLES
from probing_jax.train.trainer import chunks_for

_RUNTIME = 0.8e9  # Python, JAX and the compiled programs.


def size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def describe_trial(trial: Trial, layers: int, width: int, compute: Compute) -> tuple[str, int]:
    """A line about its fits and their memory, and the bytes that its probes take on disk."""
    plans = trial.plans.values()
    fits = layers * sum(len(plan.fits) * len(plan.probes) for plan in plans)
    memory = max(chunks_for(plan, width, layers, this_machine(), compute).bytes for plan in plans)
    columns = sum(p.hidden or width if isinstance(p, MLP) else trial.task.outputs for p in trial.probes.values())
    disk = 4 * layers * width * columns * len(trial.plans["probes"].with_role(*SAVED_ROLES))
    scored = ", ".join(trial.datasets[view.dataset].name for view in trial.views)
    line = (
        f"{trial.experiment} on {trial.train.name}, scored on {scored}: {fits:,} fits ({layers} layers, "
        f"{len(trial.splits)} folds, {' and '.join(trial.probes)}); memory about {size(memory + _RUNTIME)}"
    )
    return line, disk


def describe_models(run: ModelRun) -> Iterator[str]:
    study, download, cache, output = run.study, 0, 0, 0
    examples = sum(map(len, run.inputs.datasets.values()))
    for name, model in run.models.items():
        info, settings = model.info, run.settings_for(name)
        layers = len(settings.layers_at(settings.sites[0], info.depth))
        layers = min(layers, len(SLOTS)) if study.layer_rule == "patching" else layers
        dump = 4 * layers * examples * info.width
        weights = f"{size(4 * info.parameters)} in float32, {size(2 * info.parameters)} in bfloat16"
        yield f"{name}: {info.depth} layers of width {info.width:,}"
        yield f"  download {size(info.download_bytes)}; memory for the weights {weights}; activations {size(dump)}"
        for trial in run.inputs.trials:
            line, disk = describe_trial(trial, layers, info.width, study.compute)
            output += disk
            yield f"  {line}"
        download, cache = download + info.download_bytes, cache + dump
    yield (
        f"In all: models to download {size(download)}; disk for activations {size(cache)}, less what is cached "
        f"already; disk for probes {size(output)}."
    )
