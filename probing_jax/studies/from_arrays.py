"""A study of activations that are at hand, in files or in memory, with no model to run."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from probing_jax.activations.aligned import Aligned, check_alike
from probing_jax.activations.arrays import StoredActivations, read_labels
from probing_jax.activations.dump import Dump
from probing_jax.activations.extraction import check_texts
from probing_jax.activations.layers import Activations
from probing_jax.activations.tokens import Tokens
from probing_jax.data.dataset import Dataset, make_dataset, require_labels
from probing_jax.data.groups import link, names_of, text_key
from probing_jax.data.joining import join
from probing_jax.data.loading import load_dataset
from probing_jax.data.targets import Targets, as_targets
from probing_jax.errors import InputError
from probing_jax.report.caveats import columns_taken
from probing_jax.results.folder import OutputFolder, Work
from probing_jax.results.result import Result
from probing_jax.scores.combining import NAMELESS, joined
from probing_jax.scores.readout import Origin
from probing_jax.scores.records import Run
from probing_jax.settings.stages.data import COLUMNS
from probing_jax.settings.study import Study
from probing_jax.studies.distributed import announce_backend
from probing_jax.studies.driver import Driver, Reading
from probing_jax.studies.dry_run import describe_plan
from probing_jax.studies.planning import check_columns, pairs_of, probe_fingerprints
from probing_jax.studies.sources import chosen_rows, numbered
from probing_jax.studies.stored import is_folder, load_activations, without_pickle
from probing_jax.support.progress import Say, read_quietly
from probing_jax.train.plan import Plan

ActivationsLike = Dump | Tokens | StoredActivations | ArrayLike
"""A dump, `Tokens`, or any array [layers, examples, width], [examples, width] or [layers, heads, examples, width]."""
LabelsLike = Dataset | ArrayLike
Labelled = tuple[ActivationsLike, LabelsLike] | tuple[ActivationsLike, LabelsLike, ArrayLike]
"""Activations and their labels, and perhaps their groups."""


def prepare(
    study: Study,
    datasets: Mapping[str, Dataset],
    models: Mapping[str | None, Mapping[str, Aligned]],
    say: Say,
    sources: Mapping[str, object],
) -> Work:
    """The work on each model's activations of each dataset. `sources` are the labels as they were given."""
    if "untrained" in study.controls.named:
        raise InputError(
            "The untrained control has to run the model: use study or --models. With activations at hand, read them "
            'again with untrained=0, and sweep {"trained": x, "untrained": other}.'
        )
    check_columns(study.columns_asked, (data.columns for data in datasets.values()))
    driver = Driver.for_study(study, datasets)
    readings = [Reading(activations=found, origin=partial(_origin, name, found)) for name, found in models.items()]
    driver.observe(readings)
    jobs = [(plan, x, reading.origin(plan)) for reading in readings for plan, x in driver.jobs(reading)]

    def fingerprints() -> dict[str, str]:
        found: dict[str, str] = {}
        for plan, x, origin in jobs:
            whose = f" of {origin.model} on {plan.train.name}" if len(jobs) > 1 else ""
            own = {"activations": x.fingerprint, **plan.fingerprints()}
            found |= {name + whose: value for name, value in own.items()} | probe_fingerprints(
                study.probes, plan, x.width
            )
        return found

    def run(folder: OutputFolder | None) -> Result:
        known = Run(settings=columns_taken(sources))
        return Result(joined([known, *(driver.fit(reading, folder, say) for reading in readings)]))

    def forecast(needs: Any) -> list[str]:
        return [describe_plan(plan, (len(x.layers), x.heads, x.width), x.layout, study, needs) for plan, x, _ in jobs]

    of_activations = (text for _, x, origin in jobs for text in (*origin.warnings, *x.warnings))
    return Work(run, fingerprints, forecast, [*driver.warnings, *(of_activations if study.machine.dry_run else ())])


def prepare_flags(study: Study, say: Say) -> Work:
    """For --activations and --labels."""
    if (
        study.run.activations is None
        or study.run.labels is None
        or study.run.given("models", "datasets")
        or study.data.class_files
    ):
        raise InputError("--activations and --labels go together, and take the place of --models and --datasets.")
    if study.run.experiment != ("sweep",):
        raise InputError("With --activations there is no model or second dataset, so --experiment must be sweep.")
    source = study.run.activations
    values, labels = _opened(source, study.run.labels, study)
    notes: tuple[str, ...] = ()
    if isinstance(study.run.labels, str) or (is_folder(source) and labels is not study.run.labels):
        notes = labels.notes
    elif study.data.positive is not None:
        if isinstance(labels, Dataset):
            raise InputError(f"{labels.name} is loaded already, so positive cannot apply. Give it to load_dataset.")
        labels = read_quietly(as_targets, labels, study.data.task, positive=study.data.positive)
    examples = dataset_for(values, labels, task=study.data.task)
    say(f"Activations of shape {list(Activations(values).shape)}. {' '.join(notes)}")
    examples = replace(examples, pairs=pairs_of(examples, study.probes_for(examples.task)))
    rows = chosen_rows(examples, study)
    aligned = Aligned.of(values, len(examples), rows, layers=study.model.layer_numbers or None)
    models = {Path(source).absolute().name if isinstance(source, str) else None: {examples.name: aligned}}
    work = prepare(study, {examples.name: examples.take(rows)}, models, say, {examples.name: labels})

    def run(folder: OutputFolder | None) -> Result:
        announce_backend(study.machine, say)
        return work.run(folder)

    return replace(work, run=run)


def _opened(source: Any, labels: Any, study: Study) -> tuple[Any, Any]:
    """The activations and the labels, each read if it is a path."""
    options: dict[str, Any] = {"layer_ids": study.data.layer_ids, "cache_dir": study.machine.cache_dir}
    others = [*study.data.slice_columns, *study.data.keep_columns, *filter(None, [study.controls.control_column])]
    columns = study.data.given(*COLUMNS)
    if is_folder(source):
        if len(study.model.pooling) > 1:
            raise InputError(
                f"{source} is pooled in one way at a time. Give one --pooling, or none to keep all tokens."
            )
        if study.data.file_column and not isinstance(labels, Dataset):
            labels = read_quietly(load_dataset, labels, **columns)
        return load_activations(source, labels, pooling=next(iter(study.model.pooling), None), **options), labels
    if study.data.file_column:
        raise InputError("--file_column is for a folder of --activations. The rows of one file go by their order.")
    values: Any = load_activations(source, **options) if isinstance(source, str) else source
    if isinstance(labels, str):
        with without_pickle(labels, study.machine.cache_dir) as readable:
            stored = values if isinstance(values, StoredActivations) else None
            data = read_quietly(read_labels, readable, stored, other_columns=others, **columns)
        labels = data if readable == labels else replace(data, name=Path(labels).name)
    return values, labels


def labelled_activations(given: Any, name: str, task: str | None, layers: Any) -> tuple[Dataset, Aligned]:
    """The examples and activations of a `Labelled` tuple, or of a list or dict of them, which are joined."""
    if not is_join(given):
        if not isinstance(given, tuple | list) or len(given) not in (2, 3):
            raise InputError(
                f"{name!r} must be (activations, labels), (activations, labels, groups) or a list of those."
            )
        examples = dataset_for(given[0], given[1], name, task, *given[2:])
        return examples, Aligned.of(given[0], len(examples), layers=layers)
    datasets: dict[str, Dataset] = {}
    found: dict[str, Aligned] = {}
    for key, part in given.items() if isinstance(given, Mapping) else ((None, each) for each in given):
        source = numbered(str(key or (part[1].name if isinstance(part[1], Dataset) else NAMELESS)), datasets)
        datasets[source], found[source] = labelled_activations(part, source, task, layers)
    check_alike(found)
    return join(name or "+".join(datasets), datasets), Aligned.joined(list(found.values()))


def is_join(given: object) -> bool:
    """Whether this is several `Labelled` tuples, and not one whose activations are a list of layers or rows."""
    parts = list(given.values()) if isinstance(given, Mapping) else given
    return (
        isinstance(parts, list | tuple)
        and len(parts) > 0
        and all(isinstance(part, tuple | list) and len(part) in (2, 3) and not np.isscalar(part[0]) for part in parts)
    )


def dataset_for(
    values: Any,
    labels: LabelsLike | Targets,
    name: str | None = None,
    task: str | None = None,
    groups: ArrayLike | None = None,
    texts: Iterable[str] | None = None,
) -> Dataset:
    """The examples behind some activations. They may include those that a dump has no rows for.

    A Dataset brings its own name, task and texts, and `groups` add to its groups.
    """
    x = Activations(values)
    if not isinstance(name, str | None):
        raise InputError(f"name must be a string, not {name!r}.")
    if isinstance(labels, Dataset):
        require_labels(labels)
        if task not in (None, labels.task):
            raise InputError(f"task is {task!r}, but {labels.name} was read as {labels.task}. Give it to load_dataset.")
        examples = labels
    else:
        targets = read_quietly(as_targets, labels, task)
        examples = make_dataset(NAMELESS, [], targets, warnings=targets.warnings)
    texts = None if texts is None else check_texts(texts)
    ids = None if groups is None else np.asarray(groups)
    if ids is not None and ids.ndim != 1:
        raise InputError(f"groups must hold one id for each example, but has shape {list(ids.shape)}.")
    lost = len(values.metadata.lost) if isinstance(values, Dump) and len(examples) > x.examples else 0
    for what, column in {"labels": examples, "groups": ids, "texts": texts}.items():
        if column is not None and len(column) != x.examples + lost:
            raise InputError(
                f"There are {len(column):,} {what}, but the activations have shape {list(x.shape)}, read as [layers, "
                f"{'heads, ' * bool(x.heads)}examples, width], and so {x.examples:,} examples. Give one for each, or "
                "transpose the activations."
            )
    ids = None if ids is None else names_of(ids)
    if keys := [key for key in (ids, texts and list(map(text_key, texts))) if key is not None]:
        linked = link(examples.groups, *keys)
        examples = replace(examples, groups=linked, grouped=examples.grouped or ids is not None)
    if ids is not None:
        examples = replace(examples, group_names=ids)
    return replace(
        examples,
        name=name or examples.name,
        texts=[*(texts or examples.texts)],
        spans=None if texts else examples.spans,
        second_spans=None if texts else examples.second_spans,
        token_ids=None if texts else examples.token_ids,
    )


def check_names(named: Mapping[str, object], what: str) -> None:
    if not isinstance(named, Mapping) or not named or not all(isinstance(name, str) and name for name in named):
        raise InputError(f"{what} must be a dict with at least one entry, whose keys are names, such as 'first'.")


def model_name(name: str | None, found: Mapping[str, Aligned]) -> str:
    """The user's name for some activations, or else that of the first dataset's dump."""
    dump = next(iter(found.values())).dump
    return name or (Origin.model if dump is None else dump.metadata.model)


def _origin(name: str | None, found: Mapping[str, Aligned], plan: Plan) -> Origin:
    dumps = {
        f"part {i} of {dataset}" if each.parts else dataset: part.dump
        for dataset, each in found.items()
        for i, part in enumerate(each.parts or [each], 1)
        if part.dump is not None
    }
    warnings = [
        f"{dataset}: " * (max(len(found), len(dumps)) > 1) + text
        for dataset, dump in dumps.items()
        for text in dump.warnings
    ]
    for dataset, dump in list(dumps.items())[1:]:
        first = next(iter(dumps))
        if differences := dump.metadata.differences_from(dumps[first].metadata.reading):
            warnings.append(
                f"The activations of {dataset} were not read as those of {first}: {'; '.join(differences)}."
            )
    origin = Origin(model=model_name(name, found), warnings=warnings)
    own = found[plan.train.name]
    if own.dump is None:
        return origin
    about = own.dump.metadata
    reading = {"site": about.site, "pooling": about.pooling, "revision": about.settings.get("revision") or "main"}
    return replace(origin, reading=reading, tokens=None if own.dump.offsets is None else own.tokens)
