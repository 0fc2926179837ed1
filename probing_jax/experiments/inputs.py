"""From the names of datasets to trials: loading, balancing, subsampling and matching labels across datasets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from probing_jax.data.builtin.downloads import DatasetUnavailable
from probing_jax.data.dataset import Dataset
from probing_jax.data.groups import link, text_key
from probing_jax.data.identities import matched_groups
from probing_jax.data.loading import is_built_in, load_dataset
from probing_jax.data.splits import balance, subsample
from probing_jax.data.targets import Targets
from probing_jax.errors import InputError
from probing_jax.experiments.cross_validation import cross_validation
from probing_jax.experiments.design import Design, Examples
from probing_jax.experiments.transfer import transfer
from probing_jax.experiments.trial import Trial
from probing_jax.scores.records import Failure
from probing_jax.support.progress import Say


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """Attributes:
    evaluate: the evaluation sets of a transfer, besides each training set's own held-out part.
    columns: the arguments of `load_dataset` for the user's own files.
    options: those that apply to every dataset.
    group_table: matches identity groups across datasets, in place of the shipped table.
    """

    train: Sequence[str] = ()
    evaluate: Sequence[str] = ()
    columns: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    group_table: str | None = None
    max_examples: int | None = None


@dataclass(frozen=True)
class Inputs:
    datasets: Mapping[str, Dataset]  # By name.
    trials: Sequence[Trial]
    failures: Sequence[Failure]


def prepare(experiments: Sequence[str], settings: DataSettings, design: Design, say: Say) -> Inputs:
    """Everything that can be refused without a model is refused here."""
    sources = [*settings.train, *(settings.evaluate if "transfer" in experiments else ())]
    loaded, failures = _load(list(dict.fromkeys(sources)), settings, design, say)
    if not (train := [loaded[source] for source in dict.fromkeys(settings.train) if source in loaded]):
        raise DatasetUnavailable(" ".join(dict.fromkeys(failure.reason for failure in failures)))
    trials = []
    for experiment in dict.fromkeys("sweep" if name == "intervene" else name for name in experiments):
        if experiment == "sweep":
            trials += [cross_validation(_examples(data, design), design) for data in train]
        elif experiment == "transfer":
            matched = {data.name: _examples(data, design) for data in _match(list(loaded.values()), settings, say)}
            scored = [loaded[source].name for source in settings.evaluate or settings.train if source in loaded]
            for data in train:
                others = [matched[name] for name in dict.fromkeys(scored) if name != data.name]
                trials.append(transfer(matched[data.name], others, design))
    return Inputs({data.name: data for data in loaded.values()}, trials, failures)


def chosen_rows(targets: Targets, design: Design, max_examples: int | None) -> np.ndarray:
    """The rows that are left after balancing and subsampling."""
    values, task = targets.values, targets.task
    rows = balance(values, task, design.seed) if design.recipe.balance else np.arange(len(values))
    return rows if max_examples is None else rows[subsample(values[rows], task, max_examples, design.seed)]


def unique_name(name: str, source: str, sources: Sequence[str]) -> str:
    """Files of one name in different folders go by their paths."""
    return source if sum(Path(other).name == Path(source).name for other in sources) > 1 else name


def _load(
    sources: list[str], settings: DataSettings, design: Design, say: Say
) -> tuple[dict[str, Dataset], list[Failure]]:
    own = [source for source in sources if not is_built_in(source)]
    loaded, failures = {}, []
    for source in sources:
        try:
            # With no file of the user's, column options go to the built-in dataset, which says why it takes none.
            data = load_dataset(source, **settings.options, **(settings.columns if source in own or not own else {}))
        except DatasetUnavailable as error:
            say(f"Skipping {source}: {error}")
            failures.append(Failure(source, str(error)))
            continue
        data = replace(data, name=unique_name(data.name, source, sources))
        rows = chosen_rows(data.targets, design, settings.max_examples)
        used = f"{len(rows):,} of {len(data):,}" if len(rows) < len(data) else f"{len(data):,}"
        balanced = ", balanced" if design.recipe.balance and data.classes else ""
        say(f"{data.name}: {used} texts{balanced}. {' '.join(data.notes)}")
        loaded[source] = data.take(rows)
    return loaded, failures


def _examples(data: Dataset, design: Design) -> Examples:
    together = data.groups if design.recipe.keep_groups else link([text_key(text) for text in data.texts])
    examples = Examples.of(data, together)
    if len(np.unique(together)) == len(np.unique(data.groups)):
        return examples
    note = (
        f"Related examples of {data.name} lie on both sides of the splits, which inflates scores. "
        "--keep_groups keeps them together."
    )
    return replace(examples, notes=[note])


def _match(datasets: list[Dataset], settings: DataSettings, say: Say) -> list[Dataset]:
    """Multi-label datasets with different labels go by the table of identity groups."""
    if any(data.task != "multilabel" for data in datasets) or len({frozenset(d.label_names) for d in datasets}) == 1:
        return datasets
    matched = [matched_groups(data, settings.group_table) for data in datasets]
    for data in matched:
        if not data.label_names:
            raise InputError(
                f"The datasets have different labels, and none of {data.name}'s is in the table that matches them. "
                "Give the same label columns in every file, or a table of your own (--group_table)."
            )
        say(f"{data.name} takes part in the transfer with: {', '.join(data.label_names)}.")
    return matched
