"""The one way from examples and activations to scores. `sweep`, `transfer`, `study` and the command line all end here.

examples -> leak guard -> plans -> fits and controls -> held-out scores
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from probing_jax.activations.aligned import Aligned
from probing_jax.activations.layers import Activations
from probing_jax.backend.compute import Compute
from probing_jax.copies.guard import LeakGuard, copies_across
from probing_jax.data.dataset import Dataset
from probing_jax.probes.base import Probe
from probing_jax.results.folder import OutputFolder
from probing_jax.scores.combining import joined
from probing_jax.scores.readout import Origin
from probing_jax.scores.records import Evaluation, Run
from probing_jax.settings.stages import ControlSettings, DataSettings, SplitSettings
from probing_jax.settings.study import Study
from probing_jax.studies.execution import execute
from probing_jax.studies.experiments.sweep import split_for_sweep
from probing_jax.studies.experiments.transfer import split_for_transfer, uses_own_split
from probing_jax.studies.planning import for_pooling, pairs_of, write_plan
from probing_jax.studies.truncation import Lost, without
from probing_jax.support.findings import Finding
from probing_jax.support.manifests import digest
from probing_jax.support.progress import Say
from probing_jax.train.plan import Plan

_FEWEST_GROUPS = 5
_LABELS = ("labels", "task", "label_names", "classes")


@dataclass(frozen=True, kw_only=True, eq=False)
class Reading:
    """One model's activations of every dataset, at one site and pooling.

    Attributes:
        activations, untrained: by the name of the dataset. The second are those of the model with random weights.
        origin: where those of a plan come from.
        pooling: "none" lets every probe read them.
    """

    activations: Mapping[str, Aligned]
    origin: Callable[[Plan], Origin]
    pooling: str = "none"
    untrained: Mapping[str, Aligned] = field(default_factory=dict)


class Driver:
    """Plans a study's sweeps and transfers, and fits them on each reading.

    The first plans need no activations, so that bad input is refused before a model runs. `observe` then shows the
    guards the activations, and plans again if those hold further copies.

    Args:
        datasets: by name, with the rows that take part.
        trained_on, scored_on: names; by default all. A sweep scores only what it trains on.
        relabelled: datasets whose labels take the place of their namesakes' in a transfer.
        experiments: of which "sweep", "intervene" and "transfer" have fits.
        probes_for: the probes for a kind of labels.
        splits, controls, columns, compute: the settings of the stages.
    """

    def __init__(
        self,
        datasets: Mapping[str, Dataset],
        trained_on: Sequence[str] | None = None,
        scored_on: Sequence[str] | None = None,
        relabelled: Sequence[Dataset] = (),
        *,
        experiments: Sequence[str],
        probes_for: Callable[[str], Mapping[str, Probe]],
        splits: SplitSettings,
        controls: ControlSettings,
        columns: DataSettings,
        compute: Compute,
    ) -> None:
        self._experiments = dict.fromkeys("sweep" if name == "intervene" else name for name in experiments)
        self._probes_for = probes_for
        self._splits = splits
        self._controls = controls
        self._columns = columns
        self._compute = compute
        self._trained_on = list(datasets) if trained_on is None else trained_on
        self._scored_on = self._trained_on if scored_on is None else scored_on
        self._relabelled = {data.name: data for data in relabelled}
        self._copies = splits.group_copies
        folds = splits.folds if isinstance(splits.folds, int) and splits.holdout is None else 0
        share = 1 / max(folds, _FEWEST_GROUPS)
        paired = {name: replace(data, pairs=pairs_of(data, probes_for(data.task))) for name, data in datasets.items()}
        self._guards = {name: LeakGuard(data, share, not controls.control_column) for name, data in paired.items()}
        self._shared: dict[str, np.ndarray] = {}
        self._lost_by_any: Lost = {name: np.zeros(0, int) for name in datasets}
        self._planned_for = ""
        self.plans: list[Plan] = []
        self._plan()

    @classmethod
    def for_study(cls, study: Study, datasets: Mapping[str, Dataset], *further: Any) -> Self:
        """With the settings of the stages that it runs. `further` are the arguments after `datasets`."""
        return cls(
            datasets,
            *further,
            experiments=study.run.experiment,
            probes_for=study.probes_for,
            splits=study.splits,
            controls=study.controls,
            columns=study.data,
            compute=study.machine.compute(study.progress),
        )

    @property
    def warnings(self) -> list[Finding | str]:
        """What is known to weaken the results before anything is fitted."""
        of_data = [text for plan in self.plans for data in plan.datasets for text in data.warnings]
        return [*of_data, *(finding for plan in self.plans for finding in plan.views[0].warnings)]

    def observe(self, models: Sequence[Reading]) -> None:
        """Takes one reading of each model that is to be fitted, since all must have the same folds."""
        for name, guard in self._guards.items():
            found = [reading.activations[name] for reading in models]
            self._lost_by_any = {**self._lost_by_any, name: np.concatenate([each.lost for each in found])}
            for each in found if self._copies != "none" else ():
                guard.observe(each)
        if "transfer" in self._experiments and self._copies != "none" and len(self._guards) > 1:
            datasets = [guard.data for guard in self._guards.values()]
            ids = copies_across(datasets, [[each.activations[name] for name in self._guards] for each in models])
            bounds = np.cumsum(list(map(len, datasets)))[:-1]
            self._shared = {} if ids is None else dict(zip(self._guards, np.split(ids, bounds), strict=True))
        self._plan()

    def jobs(self, reading: Reading) -> Iterator[tuple[Plan, Activations]]:
        """Each plan as it applies to this reading, with its activations."""
        lost = {name: found.lost for name, found in reading.activations.items()}
        for plan in self.plans:
            own = for_pooling(without(plan, lost, self._lost_by_any), reading.pooling)
            yield own, _joined(reading.activations, own)

    def fit(self, reading: Reading, folder: OutputFolder | None, say: Say) -> Run:
        """Fits every plan with its controls. With a folder, what is finished there is only read."""
        if folder:
            folder.keep_fits_of(self._planned_for)
        found = []
        for plan, x in self.jobs(reading):
            origin = reading.origin(plan)
            untrained = _joined(reading.untrained, plan) if reading.untrained else None
            say(f"{plan.experiment.capitalize()}: {origin.title} on {plan.train.name}")
            run = execute(plan, x, origin, self._compute, folder, untrained)
            found.append(replace(run, evaluations=_with_columns(run.evaluations, plan, self._columns)))
        datasets = (data for plan in self.plans for data in plan.datasets)
        notes = [finding for data in datasets for finding in _grouped(self._guards[data.name].data, data)]
        return joined([*found, Run(notes=notes)])

    def _plan(self) -> None:
        splits, experiments, near = self._splits, self._experiments, self._copies == "near"
        swept, transferred = {}, {}
        if "sweep" in experiments:
            drawn = splits.holdout is not None or isinstance(splits.folds, int)
            regroup = drawn or isinstance(splits.folds, str)
            swept = {
                name: self._guards[name].guarded(near=near and drawn, regroup=regroup) for name in self._trained_on
            }
        if "transfer" in experiments:
            for name in dict.fromkeys([*self._trained_on, *self._scored_on]):
                guard = self._guards[name]
                data = guard.guarded(near=near and not uses_own_split(guard.data, splits))
                labelled = self._relabelled.get(name, data)
                transferred[name] = replace(data, **{each: getattr(labelled, each) for each in _LABELS})

        copies = [ids for data in (*swept.values(), *transferred.values()) for ids in (data.together, data.identical)]
        found = digest([None if ids is None else ids.tolist() for ids in (*copies, *self._shared.values())])[:16]
        if found == self._planned_for:
            return
        self._planned_for, self.plans = found, []
        for experiment, name in itertools.product(experiments, self._trained_on):
            if experiment == "sweep":
                design = split_for_sweep(swept[name], splits)
            elif experiment == "transfer":
                others = [transferred[other] for other in self._scored_on if other != name]
                design = split_for_transfer(transferred[name], others, splits, self._shared)
            else:
                continue
            probes = self._probes_for(design.datasets[0].task)
            self.plans.append(write_plan(design, probes, splits, self._controls))


def _joined(activations: Mapping[str, Aligned], plan: Plan) -> Activations:
    return Activations.joined([activations[data.name].x for data in plan.datasets])


def _grouped(given: Dataset, guarded: Dataset) -> Iterator[Finding]:
    """What the leak guard has put together."""
    before, after = (pd.Series(data.together).groupby(data.together).transform("size") for data in (given, guarded))
    if (grown := (after > before).to_numpy()).any():
        counts = {"count": int(grown.sum()), "examples": len(given), "groups": len(set(guarded.together[grown]))}
        yield Finding("copies_grouped", {"dataset": given.name, **counts})


def _with_columns(evaluations: Sequence[Evaluation], plan: Plan, settings: DataSettings) -> list[Evaluation]:
    """Gives the real ones the columns that were asked for, as far as their datasets have them."""
    found = list(evaluations)
    for i, view in enumerate(plan.views):
        data = plan.datasets[view.dataset]
        held, asked = data.columns, dict.fromkeys([*settings.slice_columns, *data.slices])
        columns = {name: held[name][view.rows] for name in (*settings.keep_columns, *asked) if name in held}
        notes = [Finding("no_column", {"dataset": data.name, "column": name}) for name in asked if name not in held]
        sliced = [name for name in asked if name in held]
        found[i] = replace(found[i], columns=columns, sliced=sliced, notes=(*found[i].notes, *notes))
    return found
