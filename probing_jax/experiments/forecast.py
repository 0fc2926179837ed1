"""What a run will fit, download and need, before it starts. Nothing here loads a model."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from probing_jax.experiments.layer_choice import SLOTS
from probing_jax.experiments.study import ModelRun
from probing_jax.experiments.trial import Trial
from probing_jax.probes.mlp import MLP
from probing_jax.train.compute import Compute
from probing_jax.train.devices import this_machine
from probing_jax.train.plan import SAVED_ROLES
from probing_jax.train.trainer import chunks_for

_RUNTIME = 0.8e9  # Python, JAX and the compiled programs.


@dataclass
class Needs:
    """Bytes, added up over the parts of a study. A model is downloaded once for all of them."""

    downloads: dict[str, int] = field(default_factory=dict)
    activations: int = 0
    probes: int = 0

    def __str__(self) -> str:
        return (
            f"In all: models to download {size(sum(self.downloads.values()))}; disk for activations "
            f"{size(self.activations)}, less what is cached already; disk for probes {size(self.probes)}."
        )


def size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def describe_trial(trial: Trial, layers: int, width: int, compute: Compute, needs: Needs) -> str:
    """A line about its fits and their memory."""
    plans = trial.plans.values()
    fits = layers * sum(len(plan.fits) * len(plan.probes) for plan in plans)
    memory = max(chunks_for(plan, width, layers, this_machine(), compute).bytes for plan in plans)
    columns = sum(p.hidden or width if isinstance(p, MLP) else trial.task.outputs for p in trial.probes.values())
    needs.probes += 4 * layers * width * columns * len(trial.plans["probes"].with_role(*SAVED_ROLES))
    scored = ", ".join(trial.datasets[view.dataset].name for view in trial.views)
    return (
        f"{trial.experiment} on {trial.train.name}, scored on {scored}: {fits:,} fits ({layers} layers, "
        f"{len(trial.splits)} folds, {' and '.join(trial.probes)}); memory about {size(memory + _RUNTIME)}"
    )


def describe_models(run: ModelRun, needs: Needs) -> Iterator[str]:
    study, examples = run.study, sum(map(len, run.inputs.datasets.values()))
    for name, model in run.models.items():
        info, settings = model.info, run.settings_for(name)
        layers = len(settings.layers_at(settings.sites[0], info.depth))
        layers = min(layers, len(SLOTS)) if study.layer_rule == "patching" else layers
        dump = 4 * layers * examples * info.width
        weights = f"{size(4 * info.parameters)} in float32, {size(2 * info.parameters)} in bfloat16"
        yield f"{name}: {info.depth} layers of width {info.width:,}"
        yield f"  download {size(info.download_bytes)}; memory for the weights {weights}; activations {size(dump)}"
        for trial in run.inputs.trials:
            yield f"  {describe_trial(trial, layers, info.width, study.compute, needs)}"
        needs.downloads[name] = info.download_bytes
        needs.activations += dump
