"""From an experiment's splits to its plan: the probes, the inner splits and the controls."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from probing_jax.controls import registry
from probing_jax.data.dataset import Dataset, Rows
from probing_jax.data.trees import check_trees
from probing_jax.errors import InputError
from probing_jax.probes.base import Probe
from probing_jax.probes.bilinear import Bilinear
from probing_jax.settings.stages import ControlSettings, ProbeSettings, SplitSettings
from probing_jax.solvers.fits import Task
from probing_jax.solvers.sentences import TreeTask
from probing_jax.support.findings import Finding
from probing_jax.support.phrases import listed, listing, suggest
from probing_jax.train.plan import Plan, View

Splits = Mapping[int, tuple[Rows, Rows]]
"""The training and the test rows of each fold."""


class Design(NamedTuple):
    """Which rows an experiment trains on, and which it scores.

    Attributes:
        datasets, views, unscored: as in a plan.
        splits: gives those of a seed.
    """

    experiment: str
    datasets: Sequence[Dataset]
    splits: Callable[[int], Splits]
    views: Sequence[View]
    unscored: Mapping[str, str] = {}


def write_plan(design: Design, probes: Mapping[str, Probe], settings: SplitSettings, asked: ControlSettings) -> Plan:
    """Adds the inner splits, and checks that the probes and the controls can work."""
    experiment, datasets, splits, views, unscored = design
    source, seed = datasets[0], settings.seed
    task = _task(source)
    for name, probe in probes.items():
        probe.check_task(task.kind)
        if probe.traits.pairs and source.pairs is None:
            raise InputError(
                f"The {name} probe needs contrast pairs, which {source.name} lacks. Give pair_columns "
                "(--pair_columns), or groups of exactly two."
            )
        if isinstance(probe, Bilinear) and source.texts and source.second_spans is None:
            raise InputError(
                f"The {name} probe reads two spans, which the examples of {source.name} lack. Give "
                "second_span_column (--second_span_column)."
            )
    if len({data.vectors for data in datasets}) > 1:
        raise InputError("Only some of the datasets have two spans, so one probe cannot read them all.")
    inner = asked.wants("baselines") or any(probe.traits.validation for probe in probes.values())
    folds = np.zeros(sum(map(len, datasets)), np.int64)
    folds[views[0].rows] = views[0].folds
    padding = [(0, 0), (0, len(folds) - len(source)), (0, 0)]
    plan = Plan(
        probes=probes,
        fits=[],
        targets=np.pad(source.targets.values[None], padding, constant_values=np.nan),
        task=task,
        folds=folds,
        experiment=experiment,
        datasets=datasets,
        views=views,
        validation=settings.validation if inner else 0.0,
        stratify=settings.stratify,
        control_column=asked.control_column,
        unscored=unscored,
        **asked.further_fits,
    )
    fits = [plan.new_fit("real", fold, *rows, each) for each in settings.seeds for fold, rows in splits(each).items()]
    if settings.refit:
        fits.append(plan.new_fit("refit", -1, np.arange(len(source)), np.arange(0), seed))
    plan = replace(plan, fits=fits)
    if task.kind == "tree":
        _check_sentences(plan)
    controls = registry.chosen(asked.named, asked.everything, plan)
    if not plan.learnable[plan.with_role("real")].any():
        raise InputError(
            f"The training rows of {source.name} hold one class only, in every fold. Add examples of the other "
            "class, or choose folds and groups that do not follow the labels."
        )
    findings = [*_weaknesses(plan), *(finding for control in controls for finding in control.cautions(plan))]
    own = replace(views[0], warnings=[*views[0].warnings, *findings])
    return replace(plan, views=[own, *views[1:]], controls=[control.name for control in controls])


def pairs_of(data: Dataset, probes: Mapping[str, Probe]) -> Rows | None:
    """Its own; or, for a probe that needs them, its groups of exactly two if most examples are in one."""
    if data.pairs is not None or not any(probe.traits.pairs for probe in probes.values()):
        return data.pairs
    _, ids, sizes = np.unique(data.groups, return_inverse=True, return_counts=True)
    paired = sizes[ids] == 2
    return np.where(paired, ids, len(ids) + np.arange(len(ids))) if paired.mean() > 0.5 else None


def for_pooling(plan: Plan, pooling: str) -> Plan:
    """With only the probes that can read activations of this pooling."""
    probes = {name: probe for name, probe in plan.probes.items() if pooling == "none" or not probe.needs_tokens}
    if not probes:
        raise InputError(
            f"No probe is left for pooling {pooling}, since {listing(plan.probes)} can only read activations that keep "
            "every token. Set --pooling=none, or add a probe such as logistic."
        )
    return plan if len(probes) == len(plan.probes) else replace(plan, probes=probes)


def check_columns(asked: Mapping[str, str | Sequence[str]], datasets: Iterable[Mapping[str, np.ndarray]]) -> None:
    """Refuses a column that none of the datasets has. `asked` has the names by the flags that give them."""
    known = list(dict.fromkeys(name for columns in datasets for name in columns))
    for flag, names in asked.items():
        for name in [names] if isinstance(names, str) else names:
            if name not in known:
                held = f"They have {listed(known)}." if known else "They have none: give labels as a table or Dataset."
                raise InputError(f"The examples have no column {name!r} (--{flag}).{suggest(name, known)} {held}")


def probe_fingerprints(settings: ProbeSettings, plan: Plan, width: int) -> dict[str, str]:
    """A spec's settings, and what a builder builds, are not among the flags."""
    if all(isinstance(probe, str) and ":" not in probe for probe in settings.probes or ()):
        return {}
    where = f"on {plan.train.name} at width {width}"
    return {f"probe {name} {where}": probe.identity(width, plan.task) for name, probe in plan.probes.items()}


def own_view(examples: Dataset, rows: Rows, folds: Rows, warnings: Sequence[Finding] = ()) -> View:
    return View(0, rows, folds, [(i, i) for i in range(len(examples.label_names))], warnings)


def _weaknesses(plan: Plan) -> Iterator[Finding]:
    """Of the training set's own held-out scores."""
    data = plan.train
    if len(np.unique(data.together)) > len(np.unique(data.groups)):
        yield Finding("groups_straddle", {"dataset": data.name})
    if data.identical is not None:
        copies = int((np.bincount(data.identical)[data.identical] > 1).sum())
        yield Finding("copies_parted", {"dataset": data.name, "count": copies})
    names = [name for name, probe in plan.probes.items() if probe.traits.pairs]
    if names and data.pairs is not None and (lone := int((np.unique(data.pairs, return_counts=True)[1] == 1).sum())):
        yield Finding("unpaired", {"dataset": data.name, "count": lone, "probes": names})
    if any(getattr(probe, "class_weight", None) == "folds" for probe in plan.probes.values()):
        ignored = (plan.arrays["positive_weight"][plan.with_role("real")] == 0).any(axis=0)
        if names := [name for name, zero in zip(data.label_names, ignored, strict=True) if zero]:
            yield Finding("zero_weights", {"dataset": data.name, "labels": names})


def _check_sentences(plan: Plan) -> None:
    """`Dataset.take`, or a column of splits, may have parted the words of a sentence."""
    parts = [(plan.train, fit.train) for fit in plan.splits]
    for data, rows in (*parts, *((plan.datasets[view.dataset], view.rows) for view in plan.views)):
        ids, heads, _ = data.trees.take(rows)
        check_trees(ids, heads, lambda i, data=data, rows=rows: f"{data.name} as it is split, row {data.rows[rows[i]]}")  # type: ignore[misc]


def _task(examples: Dataset) -> Task:
    targets = examples.targets
    if targets.task == "tree":
        return TreeTask.of(examples.trees.ids)
    return Task(
        kind="binary" if targets.task == "multilabel" else targets.task,
        labels=targets.values.shape[1],
        classes=len(targets.classes) if targets.task == "multiclass" else 1,
        missing=bool(np.isnan(targets.values).any()),
    )
