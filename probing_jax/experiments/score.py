"""Scoring new texts with a saved run's probes, read from the same model, layer and pooling."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from probing_jax.activations.dump import Dump
from probing_jax.activations.extraction import MACHINE_SETTINGS, Extraction
from probing_jax.data.loading import Texts
from probing_jax.errors import InputError
from probing_jax.flags.study import Study
from probing_jax.models.protocol import Model, open_model
from probing_jax.outputs.folder import OutputFolder, Work
from probing_jax.outputs.result import Result
from probing_jax.outputs.saved import FittedProbe, read_probe, saved_plans
from probing_jax.probes.base import Probe
from probing_jax.probes.recipes import choose_probes
from probing_jax.scores.records import Run
from probing_jax.support.manifests import digest
from probing_jax.support.phrases import listing
from probing_jax.support.progress import warn


@dataclass(frozen=True)
class _Scorer:
    """The probes that one model and training set contribute."""

    model: Model
    about: dict[str, str]
    settings: Extraction
    probes: list[FittedProbe]
    fingerprint: str


def find_scorers(study: Study) -> list[_Scorer]:
    """What is not narrowed down is every model and probe, at its best layer."""
    if not all(isinstance(model, str) for model in study.models):
        raise InputError("In scoring, models picks among the saved run's models, by name. For another, use load_probe.")
    scorers, machine = [], {name: getattr(study.extraction, name) for name in MACHINE_SETTINGS}
    layers: Sequence[int | str] = study.layer_numbers() or ["best"]
    for store in (store for run in study.runs for store in saved_plans(run)):
        about = store.read()
        if study.models and about["model"] not in study.models:
            continue
        if not (stored := about["extraction"]):
            raise InputError(f"{store.folder} was fitted on arrays or a loaded model, and names none. Use load_probe.")
        wanted = _wanted_probes(study, about["task"]) or dict.fromkeys(about["settings"]["probes"])
        fitted = [read_probe(store, layer, name, probe=spec) for name, spec in wanted.items() for layer in layers]
        model = open_model(stored["model"])
        settings = Extraction(**stored["settings"] | machine, layers=sorted({probe.layer for probe in fitted}))
        if model.revision(settings, study.cache_dir) != stored["revision"]:
            raise InputError(
                f"The model {stored['model']} has changed since the probes in {store.folder} were fitted, so their "
                "scores would be wrong. Restore the model (for an API, --api_base_url), or fit the probes again."
            )
        names = {"experiment": about["experiment"], "model": about["model"], "train": about["dataset"]}
        scorers.append(_Scorer(model, names, settings, fitted, digest(about)))
    if absent := [name for name in study.models if all(name != scorer.about["model"] for scorer in scorers)]:
        problem = f"{', '.join(study.runs)} holds no probes for {listing(absent)} (--models)."
        if not scorers:
            raise InputError(f"{problem} Remove that flag.")
        warn(problem)
    return scorers


def check_scoring(study: Study, scorers: Sequence[_Scorer], datasets: Sequence[Texts]) -> Work:
    def run(_: OutputFolder | None) -> Result:
        tables: list[pd.DataFrame] = []
        notes = []
        for scorer in scorers:
            dumps = scorer.model.dumps({data.name: data.texts for data in datasets}, scorer.settings, study.cache_dir)
            for data in datasets:
                [dump] = dumps[data.name].values()
                notes += [f"{data.name}: {warning}" for warning in dump.warnings]
                tables += _predictions(scorer, data, dump)
        return Result(Run(notes=notes), _predictions=pd.concat(tables, ignore_index=True))

    probes = digest([scorer.fingerprint for scorer in scorers])[:16]
    return Work(run, lambda: {"probes": probes, **{f"dataset {d.name}": digest(d.texts)[:16] for d in datasets}})


def _wanted_probes(study: Study, task: str) -> dict[str, Probe | None]:
    """A user's module is built from what the caller names, and never from what a folder does."""
    specs = [probe for probe in study.probes or () if not isinstance(probe, str) or ":" in probe]
    names = dict.fromkeys(str(probe) for probe in study.probes or () if probe not in specs)
    return {**names, **(choose_probes(study.chosen_recipe, specs, task) if specs else {})}


def _predictions(scorer: _Scorer, data: Texts, dump: Dump) -> Iterator[pd.DataFrame]:
    """One row per text, probe, and label or class."""
    for probe in scorer.probes:
        where = {"eval": data.name, "row": data.rows, "text": data.texts, "probe": probe.name, "layer": probe.layer}
        x = dump[dump.layers.index(probe.layer)]
        logits = probe.decision_function(x).reshape(len(x), -1)
        # A binary probe's one score is that of its positive class.
        classes = probe.classes[-logits.shape[1] :] or ("",)
        names = [{"label": label, "class": str(name)} for label in probe.label_names for name in classes]
        columns = {"score": logits}
        if probe.has_probabilities:
            columns["probability"] = probe.predict_proba(x)[:, -len(names) :]
        for i, name in enumerate(names):
            yield pd.DataFrame({**scorer.about, **where, **name, **{key: each[:, i] for key, each in columns.items()}})
