"""Scoring new texts with a saved run's probes, read from the same model, layer and pooling."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from probing_jax.activations.cache import API_PREFIX
from probing_jax.activations.dump import Dump
from probing_jax.activations.extraction import MACHINE_SETTINGS, Extraction
from probing_jax.data.dataset import Dataset
from probing_jax.errors import InputError
from probing_jax.models.model import Model, open_model
from probing_jax.probes.base import Probe
from probing_jax.probes.recipes import choose_probes, get_recipe
from probing_jax.results.folder import OutputFolder, Work
from probing_jax.results.result import Result
from probing_jax.results.saved import FittedProbe, described, read_probe, saved_plans, telling_apart
from probing_jax.scores.records import VARIANTS, Run, ShadedText
from probing_jax.settings.study import Study
from probing_jax.support.manifests import digest
from probing_jax.support.phrases import listing
from probing_jax.support.progress import warn

_HIGHEST, _LOWEST = 6, 2  # Texts that are shaded, for each probe and dataset.
_FEW_TEXTS = 128  # Keeping all their tokens costs less than loading the model again for those that are shaded.


@dataclass(frozen=True)
class _Scorer:
    """The probes that one model and training set contribute."""

    model: Model
    about: dict[str, str]
    settings: Extraction
    probes: list[FittedProbe]
    fingerprint: str

    def read(self, datasets: Sequence[Dataset], study: Study, *poolings: str) -> dict[str, dict[str, Dump]]:
        """By dataset and pooling."""
        settings = replace(self.settings, poolings=poolings)
        dumps = self.model.dumps({data.name: data for data in datasets}, settings, study.machine.cache_dir)
        return {name: {pooling: dump for (_, pooling), dump in each.items()} for name, each in dumps.items()}

    @property
    def can_shade(self) -> bool:
        return self.settings.sites[0] != "heads" and not self.model.name.startswith(API_PREFIX)


def find_scorers(study: Study) -> list[_Scorer]:
    """What is not narrowed down is every model and probe, at its best layer."""
    if not all(isinstance(model, str) for model in study.run.models):
        raise InputError("In scoring, models picks among the saved run's models, by name. For another, use load_probe.")
    scorers, machine = [], {name: getattr(study.model.extraction(), name) for name in MACHINE_SETTINGS}
    layers: Sequence[int | str] = study.model.layer_numbers or ["best"]
    stores = [store for run in study.run.runs for store in saved_plans(run)]
    variants = [name for name in telling_apart(stores) if name in VARIANTS]
    for store in stores:
        about = store.read()
        if study.run.models and about["model"] not in study.run.models:
            continue
        if not (stored := about["extraction"]):
            raise InputError(f"{store.folder} was fitted on arrays or a loaded model, and names none. Use load_probe.")
        wanted = _wanted_probes(study, about["task"]) or dict.fromkeys(about["settings"]["probes"])
        heads = range(about["heads"]) if about.get("heads") and "best" not in layers else [None]
        places = [(layer, head) for layer in layers for head in heads]
        fitted = [read_probe(store, at, name, None, spec, head) for name, spec in wanted.items() for at, head in places]
        model = open_model(stored["model"])
        settings = Extraction(**stored["settings"] | machine, layers=sorted({probe.layer for probe in fitted}))
        if model.revision(settings, study.machine.cache_dir) != stored["revision"]:
            raise InputError(
                f"The model {stored['model']} has changed since the probes in {store.folder} were fitted, so their "
                "scores would be wrong. Restore the model (for an API, --api_base_url), or fit the probes again."
            )
        names = {"experiment": about["experiment"], "model": about["model"], "train": about["dataset"]}
        names |= {name: described(store)[name] for name in variants}
        scorers.append(_Scorer(model, names, settings, fitted, digest(about)))
    if absent := [name for name in study.run.models if all(name != scorer.about["model"] for scorer in scorers)]:
        problem = f"{', '.join(study.run.runs)} holds no probes for {listing(absent)} (--models)."
        if not scorers:
            raise InputError(f"{problem} Remove that flag.")
        warn(problem)
    return scorers


def check_scoring(study: Study, scorers: Sequence[_Scorer], datasets: Sequence[Dataset]) -> Work:
    for scorer, data in itertools.product(scorers, datasets):
        scorer.model.passages(data, scorer.settings)

    def run(_: OutputFolder | None) -> Result:
        tables: list[pd.DataFrame] = []
        shaded: list[ShadedText] = []
        notes = []
        for scorer in scorers:
            own, few = scorer.settings.poolings[0], scorer.can_shade and sum(map(len, datasets)) <= _FEW_TEXTS
            dumps = scorer.read(datasets, study, own, *["none"] * few)
            for given in datasets:
                dump = dumps[given.name][own]
                data = given if dump.kept is None else given.take(dump.kept)
                notes += [f"{data.name}: {warning}" for warning in dump.warnings]
                found = [_predictions(scorer, probe, data, dump, study.data.keep_columns) for probe in scorer.probes]
                tables += itertools.chain(*found)
                if scorer.can_shade:
                    shaded += _shaded(scorer, data, found, dumps[data.name].get("none"), study)
        return Result(Run(notes=notes), _predictions=pd.concat(tables, ignore_index=True), _shaded=shaded)

    def content(data: Dataset) -> str:
        return digest(data.texts if data.spans is None else [data.texts, data.spans.tolist()])[:16]

    probes = digest([scorer.fingerprint for scorer in scorers])[:16]
    return Work(run, lambda: {"probes": probes, **{f"dataset {data.name}": content(data) for data in datasets}})


def _wanted_probes(study: Study, task: str) -> dict[str, Probe | None]:
    """A user's module is built from what the caller names, and never from what a folder does."""
    specs = [probe for probe in study.probes.probes or () if not isinstance(probe, str) or ":" in probe]
    names = dict.fromkeys(str(probe) for probe in study.probes.probes or () if probe not in specs)
    return {**names, **(choose_probes(get_recipe(study.run.recipe), specs, task) if specs else {})}


def _predictions(
    scorer: _Scorer, probe: FittedProbe, data: Dataset, dump: Dump, keep: Sequence[str]
) -> list[pd.DataFrame]:
    """A table for each label or class, with a row for each text."""
    where = {"eval": data.name, "row": data.rows, "text": data.shown, "probe": probe.name, "layer": probe.layer}
    where |= {} if probe.head is None else {"head": probe.head}
    logits = probe.decision_function(dump).reshape(len(data), -1)
    # A binary probe's one score is that of its positive class.
    classes = probe.classes[-logits.shape[1] :] or ("",)
    names = [{"label": label, "class": str(name)} for label in probe.label_names for name in classes]
    columns = {"score": logits}
    if probe.has_probabilities:
        columns["probability"] = softmax(logits, axis=1) if probe.task == "multiclass" else expit(logits)
    taken = {*scorer.about, *where, *names[0], *columns}
    kept = {f"source_{name}" if name in taken else name: data.columns[name] for name in keep if name in data.columns}
    return [
        pd.DataFrame({**scorer.about, **where, **name, **{key: each[:, i] for key, each in columns.items()}, **kept})
        for i, name in enumerate(names)
    ]


def _shaded(
    scorer: _Scorer, data: Dataset, tables: Sequence[Sequence[pd.DataFrame]], tokens: Dump | None, study: Study
) -> Iterator[ShadedText]:
    """Each probe's highest and lowest texts, shaded for the label or class that scores highest in each."""
    scores = [np.nan_to_num([table["score"] for table in each], nan=-np.inf) for each in tables]
    orders = [np.argsort(-each.max(0), kind="stable") for each in scores]
    chosen = [list(dict.fromkeys([*order[:_HIGHEST], *order[-_LOWEST:]])) for order in orders]
    held = np.unique(np.concatenate(chosen)) if tokens is None else np.arange(len(data))
    if tokens is None:
        tokens = scorer.read([data.take(held)], study, "none")[data.name]["none"]
    bounds: Any = tokens.offsets
    for probe, outputs, score, examples in zip(scorer.probes, tables, scores, chosen, strict=True):
        for example, at in zip(examples, np.searchsorted(held, examples), strict=True):
            values = tokens[tokens.layers.index(probe.layer), bounds[at] : bounds[at + 1]]
            output = int(score[:, example].argmax())
            row = outputs[output].iloc[example]
            origin = ", ".join(value for name, value in scorer.about.items() if name != "experiment")
            label = f"{data.name}: {row['class'] or row['label']} {row['score']:+.2f} ({origin})"
            shades = probe.token_scores(values)[:, output]
            yield ShadedText(probe.name, probe.layer, int(row["row"]), tokens.tokens(at), shades, label)
