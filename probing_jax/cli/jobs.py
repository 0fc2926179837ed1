"""The four things that the flags can ask for: probing models, probing arrays, scoring texts and combining runs."""

import zlib
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd
from absl.flags import FlagValues

from probing_jax.activations.arrays import read_activations, read_labels
from probing_jax.activations.layers import Activations
from probing_jax.cli import settings
from probing_jax.data.loading import is_built_in, load_texts, missing_files
from probing_jax.errors import InputError
from probing_jax.experiments.cross_validation import cross_validation
from probing_jax.experiments.execute import execute
from probing_jax.experiments.forecast import Needs, describe_models, describe_trial, size
from probing_jax.experiments.inputs import chosen_rows, unique_name
from probing_jax.experiments.readout import Origin
from probing_jax.experiments.score import find_scorers, score
from probing_jax.experiments.study import ModelRun
from probing_jax.experiments.sweep import array_examples
from probing_jax.scores.combining import load_runs
from probing_jax.scores.records import Run
from probing_jax.support.manifests import digest
from probing_jax.support.progress import Say
from probing_jax.train.devices import describe_backend


class Job:
    """Making one checks its input and does no long work."""

    @property
    def incomplete(self) -> bool:
        """Whether a model or dataset was skipped."""
        return False

    def fingerprints(self) -> dict[str, Any]:
        return {}

    def forecast(self, needs: Needs) -> Iterable[str]:
        return ["The input is sound."]

    def extract(self, output: Path) -> None:
        """The part that the ranks of torchrun share."""

    def compute(self, output: Path) -> Run | pd.DataFrame:
        raise NotImplementedError


def make_job(f: FlagValues, say: Say) -> Job:
    if {"score", "combine"} & set(f.experiment):
        if len(f.experiment) > 1 or not f.runs:
            raise InputError("--experiment=score and combine each run alone, on the output folders given by --runs.")
        return _Score(f, say) if f.experiment == ["score"] else _Combine(f)
    if f.runs:
        raise InputError("--runs is for --experiment=score or --experiment=combine. Add one, or remove it.")
    return _Arrays(f, say) if f.activations or f.labels else _Models(f, say)


class _Models(Job):
    def __init__(self, f: FlagValues, say: Say) -> None:
        study = settings.study(f)
        self.downloads = []
        if f.dry_run:  # It downloads no dataset, so it plans for those that are here.
            data, folders = study.data, settings.given(f, "data_dir", "cache_dir")
            absent = {name: missing_files(name, **folders) for name in [*data.train, *data.evaluate]}
            self.downloads = [(name, file) for name, files in absent.items() for file in files]
            train, evaluate = ([name for name in names if not absent[name]] for names in (data.train, data.evaluate))
            study = replace(study, data=replace(data, train=train, evaluate=evaluate))
        self.run = ModelRun(study, say)

    @property
    def incomplete(self) -> bool:
        return bool(self.run.failures)

    def fingerprints(self) -> dict[str, Any]:
        return self.run.fingerprints

    def forecast(self, needs: Needs) -> Iterable[str]:
        for name, file in self.downloads:
            how = "must be fetched by hand from" if file.by_hand else "will be downloaded from"
            large = f" ({size(file.size)})" if file.size else ""
            yield f"{name} is not here, and is left out of the figures below: {file.path}{large} {how} {file.url}"
        yield from describe_models(self.run, needs)

    def extract(self, output: Path) -> None:
        self.run.extract(output)

    def compute(self, output: Path) -> Run:
        return self.run.train(output)


class _Arrays(Job):
    def __init__(self, f: FlagValues, say: Say) -> None:
        if not (f.activations and f.labels) or f.models or f.datasets:
            raise InputError("--activations and --labels go together, and take the place of --models and --datasets.")
        if f.experiment != ["sweep"]:
            raise InputError("With --activations there is no model or second dataset, so --experiment must be sweep.")
        stored, design = read_activations(f.activations), settings.design(f)
        columns = settings.given(f, "text_column", "label_columns", "group_column", "task", "positive", "sheet")
        labels = read_labels(f.labels, stored, **columns)
        say(f"Activations of shape {list(stored.values.shape)}. {' '.join(labels.notes)}")
        rows = chosen_rows(labels.targets, design, f.max_examples or None)
        self.x = Activations(stored.values, layers=settings.listed_layers(f), numbers=stored.layers, rows=rows)
        targets = replace(labels.targets, values=labels.targets.values[rows])
        groups = None if labels.groups is None else labels.groups[rows]
        examples = replace(array_examples(Path(f.labels).name, self.x, targets, groups, None), rows=rows)
        self.trial, self.origin = cross_validation(examples, design), Origin(model=Path(f.activations).name)
        self.limits, self.say = settings.compute(f), say

    def fingerprints(self) -> dict[str, Any]:
        return {"activations": self.x.fingerprint, **self.trial.plans["probes"].fingerprints()}

    def forecast(self, needs: Needs) -> Iterable[str]:
        return [describe_trial(self.trial, len(self.x.layers), self.x.width, self.limits, needs)]

    def compute(self, output: Path) -> Run:
        self.say("\n".join(describe_backend()))
        return execute(self.trial, self.x, self.origin, self.limits, output)


class _Score(Job):
    def __init__(self, f: FlagValues, say: Say) -> None:
        if not f.datasets:
            raise InputError("--experiment=score needs texts to score. Give them with --datasets.")
        self.datasets, self.cache_dir = [], settings.cache_dir(f)
        layers = settings.listed_layers(f) or ()
        self.scorers = find_scorers(f.runs, f.models, f.probes, layers, settings.extraction(f), self.cache_dir)
        trim = f.trim or all(scorer.settings.trim for scorer in self.scorers)
        for source in f.datasets:
            columns = {} if is_built_in(source) else settings.given(f, "text_column", "sheet")
            data = load_texts(source, trim=trim, **columns, **settings.given(f, "data_dir", "cache_dir"))
            self.datasets.append(replace(data, name=unique_name(data.name, source, f.datasets)))
            say(f"{data.name}: {len(data.texts):,} texts. {' '.join(data.notes)}")
        self.say = cache(say)  # Scorers that read one dump would each repeat its warnings.

    def fingerprints(self) -> dict[str, Any]:
        probes = digest([scorer.fingerprint for scorer in self.scorers])[:16]
        return {"probes": probes, **{f"dataset {data.name}": digest(data.texts)[:16] for data in self.datasets}}

    def compute(self, output: Path) -> pd.DataFrame:
        return pd.concat([score(scorer, self.datasets, self.cache_dir, self.say) for scorer in self.scorers])


class _Combine(Job):
    def __init__(self, f: FlagValues) -> None:
        self.run = load_runs(f.runs)

    def fingerprints(self) -> dict[str, Any]:
        scores = [(e.key, zlib.crc32(each.logits.tobytes())) for e in self.run.real for each in e.probes.values()]
        return {"scores": digest(scores)[:16]}

    def compute(self, output: Path) -> Run:
        return self.run
