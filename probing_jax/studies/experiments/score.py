"""Scoring new texts with a saved run's probes, read from the same model, layer and pooling; and evaluating them."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from probing_jax.activations.arrays import StoredActivations
from probing_jax.activations.cache import API_PREFIX
from probing_jax.activations.dump import Dump
from probing_jax.activations.extraction import MACHINE_SETTINGS, Extraction, position_of
from probing_jax.data.dataset import Dataset
from probing_jax.data.readers.table import LABEL_NAMES, name_key
from probing_jax.errors import InputError
from probing_jax.models.model import Model, open_model
from probing_jax.probes.base import Probe
from probing_jax.probes.evaluation import label_matrix
from probing_jax.probes.parser import Parser
from probing_jax.probes.recipes import choose_probes, get_recipe
from probing_jax.report.previews import preview
from probing_jax.results.folder import OutputFolder, Work
from probing_jax.results.result import Result
from probing_jax.results.saved import FittedProbe, described, read_probe, saved_plans, telling_apart
from probing_jax.scores.records import VARIANTS, Run, ShadedText
from probing_jax.settings.study import Study
from probing_jax.studies.experiments.parse import as_words, parses
from probing_jax.support.manifests import digest
from probing_jax.support.phrases import listed, listing
from probing_jax.support.progress import warn

_HIGHEST, _LOWEST = 6, 2  # Texts that are shaded, for each probe and dataset.
_SHOWN = ("eval", "probe", "layer", "label", "class", "auroc", "alarm_rate", "fpr", "recall", "r2", "outside", "shift")
_SHOWN_ROWS = 20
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

    def can_shade(self, datasets: Sequence[Dataset]) -> bool:
        """A probe of an image's class token says little about a patch."""
        if datasets[0].unit == "image" and position_of(self.settings.poolings[0]) is not None:
            return False
        two_spans = (self.probes[0]._reading or {}).get("spans") == 2
        return not two_spans and self.settings.has_tokens and not self.model.name.startswith(API_PREFIX)


def find_scorers(study: Study) -> list[_Scorer]:
    """What is not narrowed down is every model and probe, at its best layer and in any stack or mix."""
    if not all(isinstance(model, str) for model in study.run.models):
        raise InputError("In scoring, models picks among the saved run's models, by name. For another, use load_probe.")
    scorers, machine = [], {name: getattr(study.model.extraction(), name) for name in MACHINE_SETTINGS}
    methods = study.controls.all_layers
    layers: Sequence[int | str] = study.model.layer_numbers or ["best"] * (not methods)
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
        saved = about.get("all_layers", {})
        for method in methods or (saved if layers == ["best"] else ()):
            names = [name for name in wanted if name in saved.get(method, ())]
            fitted += [read_probe(store, method, name) for name in names or (wanted if methods else ())]
        model = open_model(stored["model"])
        blocks = sorted({layer for probe in fitted for layer in probe.layers})
        settings = Extraction(**stored["settings"] | machine, layers=blocks)
        if model.revision(settings, study.machine.cache_dir) != stored["revision"]:
            raise InputError(
                f"The model {stored['model']} has changed since the probes in {store.folder} were fitted, so their "
                "scores would be wrong. Restore the model (for an API, --api_base_url), or fit the probes again."
            )
        whose = {"experiment": about["experiment"], "model": about["model"], "train": about["dataset"]}
        whose |= {name: described(store)[name] for name in variants}
        scorers.append(_Scorer(model, whose, settings, fitted, digest(about)))
    if absent := [name for name in study.run.models if all(name != scorer.about["model"] for scorer in scorers)]:
        problem = f"{', '.join(study.run.runs)} holds no probes for {listing(absent)} (--models)."
        if not scorers:
            raise InputError(f"{problem} Remove that flag.")
        warn(problem)
    return scorers


def check_scoring(study: Study, scorers: Sequence[_Scorer], datasets: Sequence[Dataset]) -> Work:
    if any(probe.task == "tree" for scorer in scorers for probe in scorer.probes):
        return _parsing(study, scorers, list(map(as_words, datasets)))
    for scorer, data in itertools.product(scorers, datasets):
        if {data.vectors} != {1 + ((probe._reading or {}).get("spans") == 2) for probe in scorer.probes}:
            raise InputError(
                f"Of the probes and {data.name}, only one has two spans. Read the texts as the probes' were, with or "
                "without second_span_column (--second_span_column)."
            )
        scorer.model.inputs(data, scorer.settings)
    fpr, confidence = study.run.fpr, study.run.confidence
    if fpr is None and confidence is not None:
        raise InputError("--confidence bounds a false-positive rate. Give that too, such as --fpr=0.01.")
    probes = [probe for scorer in scorers for probe in scorer.probes]
    thresholds = {probe: None if fpr is None else probe.threshold(fpr, confidence=confidence) for probe in probes}
    labels, doubts = {}, []
    for probe, data in itertools.product(probes, datasets):
        try:
            labels[probe, data.name] = _labels(probe, data, study.data.label_columns)
        except InputError as error:
            if study.data.label_columns:
                raise
            doubts.append(f"{data.name} is scored, but its labels are not used. {error}")

    def run(_: OutputFolder | None) -> Result:
        tables: list[pd.DataFrame] = []
        evaluations: list[pd.DataFrame] = []
        shaded: list[ShadedText] = []
        notes = list(doubts)
        for scorer in scorers:
            own = scorer.settings.poolings[0]
            few = scorer.can_shade(datasets) and sum(map(len, datasets)) <= _FEW_TEXTS
            dumps = scorer.read(datasets, study, own, *["none"] * few)
            for given in datasets:
                dump = dumps[given.name][own]
                data = given if dump.kept is None else given.take(dump.kept)
                found = []
                with warnings.catch_warnings(record=True, action="always", category=UserWarning) as warned:
                    for probe in scorer.probes:
                        limit = thresholds[probe]
                        found.append(_predictions(scorer, probe, data, dump, study.data.keep_columns, limit))
                        table = probe.evaluate(dump, labels.get((probe, data.name)), limit, groups=data.groups)
                        evaluations.append(pd.DataFrame({**scorer.about, "eval": data.name, **_place(probe), **table}))
                notes += [f"{data.name}: {text}" for text in (*dump.warnings, *(each.message for each in warned))]
                tables += itertools.chain(*found)
                if scorer.can_shade(datasets):
                    shaded += _shaded(scorer, data, found, dumps[data.name].get("none"), study)
        evaluation = pd.concat(evaluations, ignore_index=True)
        return Result(
            Run(notes=list(dict.fromkeys(notes))),
            _predictions=pd.concat(tables, ignore_index=True),
            _evaluation=evaluation,
            _shaded=shaded,
            message=_summary(evaluation),
        )

    def content(data: Dataset) -> str:
        return digest(data.texts if data.spans is None else [data.texts, data.spans.tolist()])[:16]

    def fingerprints() -> dict[str, str]:
        known = [None if each is None else each.tolist() for each in labels.values()]
        return {
            "probes": digest([scorer.fingerprint for scorer in scorers])[:16],
            "labels, groups and token ids": digest([known, [data.fingerprint for data in datasets]])[:16],
            **{f"dataset {data.name}": content(data) for data in datasets},
        }

    return Work(run, fingerprints)


def _parsing(study: Study, scorers: Sequence[_Scorer], datasets: Sequence[Dataset]) -> Work:
    if study.run.fpr is not None or not all(probe.task == "tree" for scorer in scorers for probe in scorer.probes):
        raise InputError("Probes of trees parse the texts. Give no --fpr, and no runs of other probes beside them.")

    def run(_: OutputFolder | None) -> Result:
        tables, notes = [], []
        for scorer in scorers:
            dumps = scorer.read(datasets, study, pooling := scorer.settings.poolings[0])
            for data, probe in itertools.product(datasets, scorer.probes):
                assert isinstance(probe, Parser)
                dump, about = dumps[data.name][pooling], {**scorer.about, "eval": data.name, **_place(probe)}
                tables.append(parses(probe, data, dump, about, study.data.keep_columns))
                notes += [f"{data.name}: {text}" for text in dump.warnings]
        return Result(Run(notes=list(dict.fromkeys(notes))), _predictions=pd.concat(tables, ignore_index=True))

    read = [scorer.fingerprint for scorer in scorers] + [data.fingerprint for data in datasets]
    return Work(run, lambda: {"probes and sentences": digest(read)[:16]})


def _labels(probe: FittedProbe, data: Dataset, asked: Sequence[str]) -> np.ndarray | None:
    """The dataset's own; or the columns that were asked for, are named as the probe's labels, or are called label."""
    columns = {name_key(name): cells for name, cells in data.columns.items()}
    if missing := [name for name in asked if name_key(name) not in columns and name not in data.label_names]:
        raise InputError(f"{data.name} has no column {listed(missing)} (--label_columns), only {listed(data.columns)}.")
    names = [name for name in asked or probe.label_names if name_key(name) in columns]
    if not names and not asked and len(probe.label_names) == 1:
        names = sorted(LABEL_NAMES & columns.keys(), key=lambda name: (name != "label", name))[:1]
    if data.label_names and not (asked and names):
        given: Any = data
    elif names:
        given = pd.DataFrame({name: columns[name_key(name)] for name in names})
    else:
        return None
    codes = label_matrix(given, probe.task, probe.label_names, probe.classes)
    # As the probe's own classes, since an index could be taken for a class that is a number.
    return np.array([*probe.classes, None])[np.nan_to_num(codes, nan=-1).astype(int)] if probe.classes else codes


def _place(probe: FittedProbe) -> dict[str, Any]:
    return {"probe": probe.name, "layer": probe.layer} | ({} if probe.head is None else {"head": probe.head})


def _summary(evaluation: pd.DataFrame) -> str:
    table = evaluation.filter(_SHOWN).dropna(axis=1, how="all").head(_SHOWN_ROWS)
    return f"{table.to_string(index=False, float_format='{:.3f}'.format)}\nevaluation.csv has all rows, with intervals."


def _wanted_probes(study: Study, task: str) -> dict[str, Probe | None]:
    """A user's module is built from what the caller names, and never from what a folder does."""
    specs = [probe for probe in study.probes.probes or () if not isinstance(probe, str) or ":" in probe]
    names = dict.fromkeys(str(probe) for probe in study.probes.probes or () if probe not in specs)
    return {**names, **(choose_probes(get_recipe(study.run.recipe), specs, task) if specs else {})}


def _predictions(
    scorer: _Scorer, probe: FittedProbe, data: Dataset, dump: Dump, keep: Sequence[str], threshold: Any
) -> list[pd.DataFrame]:
    """A table for each label or class, with a row for each text."""
    where = {"eval": data.name, "row": data.rows, "text": data.shown, **_place(probe)}
    logits = probe.decision_function(dump).reshape(len(data), -1)
    # A binary probe's one score is that of its positive class.
    classes = probe.classes[-logits.shape[1] :] or ("",)
    names = [{"label": label, "class": str(name)} for label in probe.label_names for name in classes]
    columns = {"score": logits}
    if probe.has_probabilities:
        columns["probability"] = softmax(logits, axis=1) if probe.task == "multiclass" else expit(logits)
    if threshold is not None:
        columns["alarm"] = logits > threshold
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
            values = [tokens[tokens.layers.index(layer), bounds[at] : bounds[at + 1]] for layer in probe.layers]
            output = int(score[:, example].argmax())
            row = outputs[output].iloc[example]
            origin = ", ".join(value for name, value in scorer.about.items() if name != "experiment")
            label = f"{data.name}: {row['class'] or row['label']} {row['score']:+.2f} ({origin})"
            numbered: Any = StoredActivations(np.stack(values), probe.layers)
            shades = probe.token_scores(numbered if values[1:] else values[0])[:, output]
            shown = "" if data.media is None else preview(data.media[example])
            yield ShadedText(probe.name, probe.layers[-1], int(row["row"]), tokens.tokens(at), shades, label, shown)
