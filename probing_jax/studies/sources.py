"""From the sources of datasets to plans: loading, balancing, subsampling and matching labels across datasets."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from probing_jax.data.builtin.downloads import DatasetUnavailable, PublishedFile
from probing_jax.data.dataset import Dataset, Rows, require_labels
from probing_jax.data.groups import link
from probing_jax.data.identities import matched_groups
from probing_jax.data.joining import join
from probing_jax.data.loading import is_built_in, load_dataset, load_texts, missing_files
from probing_jax.data.splits import balance, subsample
from probing_jax.data.trees import sampled_sentences
from probing_jax.errors import InputError
from probing_jax.scores.records import Failure
from probing_jax.settings.stages import DataSettings, SplitSettings
from probing_jax.settings.stages.data import COLUMNS, FOR_TEXTS, LAYOUTS
from probing_jax.settings.stages.experiment import Sources
from probing_jax.settings.study import Study
from probing_jax.studies.driver import Driver
from probing_jax.studies.planning import check_columns, pairs_of
from probing_jax.support.progress import Say, read_quietly, warn
from probing_jax.train.plan import Plan

_CLEANING = ("deduplicate", "lexicon")


@dataclass
class Planned:
    """`absent` holds the files that a dry run leaves out, since it downloads nothing."""

    datasets: dict[str, Dataset] = field(default_factory=dict)
    driver: Driver | None = None
    failures: list[Failure] = field(default_factory=list)
    absent: list[tuple[str, PublishedFile]] = field(default_factory=list)

    @property
    def plans(self) -> list[Plan]:
        return self.driver.plans if self.driver else []


def plan_study(study: Study, say: Say) -> Planned:
    """Everything that can be refused without a model is refused here."""
    found, evaluated = Planned(), study.run.eval_datasets if "transfer" in study.run.experiment else ()
    if set(study.run.experiment) == {"patching"}:
        return found
    sources = list(distinct(trained_on := _sources(study), evaluated))
    members = [member for _, source in sources for member in _members(source)]
    own = [member for member in members if not isinstance(member, Dataset) and not is_built_in(member)]

    def load(source: Any) -> Dataset:
        # With no file of the user's, column options go to the built-in dataset, which says why it takes none.
        takes_columns = not own or any(_key(source) == _key(each) for each in own)
        return _load(source, study, study.data.given(*COLUMNS, *LAYOUTS) if takes_columns else {})

    loaded: dict[object, Dataset] = {}
    for name, source in sources:
        named = [member for member in _members(source) if isinstance(member, str)] if study.machine.dry_run else []
        if absent := [(member, file) for member in named for file in missing_files(member, **_folders(study))]:
            found.absent += absent
            continue
        try:
            data = _joined(source, load)
        except DatasetUnavailable as error:
            say(f"Skipping {source}: {error}")
            found.failures.append(Failure(str(source), str(error)))
            continue
        require_labels(data)
        if data.unit == "file":
            raise InputError(f"The files of {data.name} are neither images nor clips. For states, use --activations.")
        data = replace(data, pairs=pairs_of(data, study.probes_for(data.task)))
        rows, name = chosen_rows(data, study), name or _unique_name(data.name, source, sources, found.datasets)
        used = f"{len(rows):,} of {len(data):,}" if len(rows) < len(data) else f"{len(data):,}"
        balanced = ", balanced" if study.splits.balance and data.classes else ""
        say(f"{name}: {used} {data.unit}s{balanced}. {' '.join(data.notes)}")
        loaded[_key(source)] = found.datasets[name] = replace(data, name=name).take(rows)

    def among(given: Sources) -> list[str]:
        return [loaded[_key(source)].name for _, source in distinct(given) if _key(source) in loaded]

    if not (train := among(trained_on)) and not found.absent:
        raise DatasetUnavailable(" ".join(dict.fromkeys(failure.reason for failure in found.failures)))
    if not found.absent:
        check_columns(study.columns_asked, (data.columns for data in found.datasets.values()))
    examples = {name: _for_splitting(data, study.splits) for name, data in found.datasets.items()}
    matched = _match(list(loaded.values()), study.data, say) if "transfer" in study.run.experiment else []
    found.driver = Driver.for_study(study, examples, train, among(evaluated or trained_on), matched)
    return found


def texts_to_score(study: Study, trim: bool, say: Say) -> list[Dataset]:
    if not (sources := list(distinct(_sources(study)))):
        raise InputError("--experiment=score needs texts to score. Give them with --datasets.")

    def load(source: Any) -> Dataset:
        if isinstance(source, Dataset):
            return replace(source, notes=())
        columns = study.data.given(*(() if is_built_in(source) else FOR_TEXTS))
        return load_texts(source, trim=trim, **columns, **_folders(study), **_class_files(source, study))

    found: dict[str, Dataset] = {}
    for name, source in sources:
        data = _joined(source, load)
        name = name or _unique_name(data.name, source, sources, found)
        found[name] = replace(data, name=name)
        say(f"{name}: {len(data):,} {data.unit}s. {' '.join(data.notes)}")
    check_columns(study.data.given("keep_columns"), (data.columns for data in found.values()))
    return list(found.values())


def distinct(*given: Sources) -> Iterator[tuple[str, Any]]:
    """Each source once, with the name that a dict gives it, or else with none."""
    seen: dict[object, str] = {}
    for sources in given:
        for name, source in sources.items() if isinstance(sources, Mapping) else (("", each) for each in sources):
            known = seen.get(_key(source))
            if name and (known not in (None, name) or (known is None and name in seen.values())):
                raise InputError(f"{name!r} names two sources, or one that has another name. Give each one name.")
            if known is None:
                seen[_key(source)] = name
                yield name, source


def numbered(name: str, taken: Collection[str]) -> str:
    """Tables have no names, and loaded models may share one."""
    names = [name, *(f"{name} {count}" for count in range(2, len(taken) + 2))]
    return next(each for each in names if each not in taken)


def chosen_rows(data: Dataset, study: Study) -> Rows:
    """The rows that are left after balancing and subsampling. Pairs and trees stay whole."""
    values, task, pairs = data.targets.values, data.task, data.pairs
    if study.given.get("balance") and not data.classes:
        warn(f"--balance will not be used for {task} labels, which have no classes to even out.")
    rows = balance(values, task, study.splits.seed, pairs) if study.splits.balance else np.arange(len(values))
    if not study.splits.max_examples:
        return rows
    if task == "tree":
        return sampled_sentences(data.trees.ids, study.splits.max_examples, study.splits.seed)
    return rows[
        subsample(
            values[rows], task, study.splits.max_examples, study.splits.seed, None if pairs is None else pairs[rows]
        )
    ]


def _sources(study: Study) -> Sources:
    """None stands for the dataset that `class_files` make."""
    if not study.data.class_files:
        return study.run.datasets
    return {**study.run.datasets, "": None} if isinstance(study.run.datasets, Mapping) else (*study.run.datasets, None)


def _members(source: Any) -> list[Any]:
    """What a source joins: those of "cities+neg_cities", or of a list of Datasets. Any other source stands alone."""
    if isinstance(source, str) and not os.path.exists(os.path.expanduser(source.removesuffix(":groups"))):
        return [member.strip() for member in source.split("+")]
    is_join = isinstance(source, list | tuple) and source and all(isinstance(each, Dataset) for each in source)
    return list(source) if is_join else [source]


def _joined(source: Any, load: Callable[[Any], Dataset]) -> Dataset:
    members = [("", member) for member in _members(source)]
    parts: dict[str, Dataset] = {}
    for _, member in members:
        data = load(member)
        parts[_unique_name(data.name, member, members, parts)] = data
    return join("+".join(parts), parts) if len(parts) > 1 else data


def _folders(study: Study) -> dict[str, Any]:
    return study.data.given("data_dir") | study.machine.given("cache_dir")


def _class_files(source: object, study: Study) -> dict[str, Any]:
    return study.data.given("class_files") if source is None else {}


def _load(source: Any, study: Study, columns: Mapping[str, Any]) -> Dataset:
    if not isinstance(source, Dataset):
        options = study.data.given(*_CLEANING) | _folders(study) | _class_files(source, study)
        options["trim"] = study.given.get("trim", False)  # By default the model trims what it reads.
        return read_quietly(load_dataset, source, **options, **columns)
    if unused := [*columns, *(name for name in _CLEANING if getattr(study.data, name))]:
        raise InputError(f"{source.name} is loaded already, so {unused[0]} cannot apply. Give it to load_dataset.")
    return source


def _key(source: object) -> object:
    return source if isinstance(source, str) else id(source)


def _unique_name(name: str, source: object, sources: Sequence[tuple[str, object]], taken: Collection[str]) -> str:
    """Files of one name in different folders go by their paths."""
    files = [Path(other).name for _, other in sources if isinstance(other, str)]
    return numbered(source if isinstance(source, str) and files.count(Path(source).name) > 1 else name, taken)


def _for_splitting(data: Dataset, settings: SplitSettings) -> Dataset:
    """Copies of a text, and the members of a pair, stay together under every recipe."""
    pairs = [] if data.pairs is None else [data.pairs]
    return data if settings.keep_groups else replace(data, split_by=link(data.text_keys, *pairs))


def _match(datasets: list[Dataset], settings: DataSettings, say: Say) -> list[Dataset]:
    """Multi-label datasets with different labels go by the table of identity groups, and else by the labels' names."""
    if any(data.task != "multilabel" for data in datasets) or len({frozenset(d.label_names) for d in datasets}) == 1:
        return datasets
    known = {data.name: found for data in datasets if (found := matched_groups(data, settings.group_table)).label_names}
    if len(known) < 2:
        if settings.group_table:
            raise InputError(
                f"{settings.group_table} (--group_table) lists the labels of fewer than two of the datasets."
            )
        return datasets
    for data in known.values():
        say(f"{data.name} takes part in the transfer with: {', '.join(data.label_names)}.")
    return [known.get(data.name, data) for data in datasets]
