"""A trial: the plans for one training dataset, and how to read their scores. It does not depend on the model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from probing_jax.data.targets import Targets
from probing_jax.errors import InputError
from probing_jax.experiments.baselines import baseline_scores
from probing_jax.experiments.controls import online_blocks, shuffled_within
from probing_jax.experiments.design import Design, Examples
from probing_jax.probes.erased import Erased
from probing_jax.probes.recipes import choose_probes
from probing_jax.solvers.fits import Task
from probing_jax.train.plan import Fit, Plan

_NO_ROWS = np.zeros(0, np.int64)


class Split(NamedTuple):
    fold: int
    train: np.ndarray
    test: np.ndarray


@dataclass(frozen=True, eq=False)
class View:
    """An evaluation set.

    Attributes:
        dataset: an index into the trial's datasets.
        rows, folds: those of its examples that are scored, and the fold of the fit that scores each.
        labels: pairs of its own label column and the training label that predicts it.
    """

    dataset: int
    rows: np.ndarray
    folds: np.ndarray
    labels: Sequence[tuple[int, int]]
    notes: Sequence[str] = ()


class Trial:
    """Rows are counted through `datasets` in order. The first is trained on, and `views[0]` is its held-out part."""

    def __init__(
        self,
        experiment: str,
        design: Design,
        datasets: Sequence[Examples],
        splits: Sequence[Split],
        views: Sequence[View],
    ) -> None:
        self.experiment, self.design, self.datasets, self.splits, self.views = (
            experiment,
            design,
            datasets,
            splits,
            views,
        )
        self.train, self.starts = datasets[0], np.cumsum([0, *map(len, datasets)])
        targets = self.train.targets
        self.task = task_of(targets)
        self.probes = choose_probes(design.recipe, design.probes, targets.task, design.overrides)
        for probe in self.probes.values():
            probe.check_task(self.task.kind)
        folds = np.zeros(self.starts[-1], np.int64)
        folds[views[0].rows] = views[0].folds
        self.plans = self._write_plans(folds)
        main = self.plans["probes"]
        if not main.learnable[main.with_role("real")].any():
            raise InputError(
                f"The training rows of {self.train.name} hold one class only, in every fold. Add examples of the other "
                "class, or choose folds and groups that do not follow the labels."
            )

    @cached_property
    def notes(self) -> list[str]:
        """What the design leaves undone on this data."""
        plan, notes = self.plans["probes"], []
        if any(getattr(probe, "class_weight", None) == "folds" for probe in self.probes.values()):
            ignored = (plan.arrays["positive_weight"][plan.with_role("real")] == 0).any(axis=0)
            if names := [name for name, zero in zip(self.train.targets.label_names, ignored, strict=True) if zero]:
                notes.append(
                    f"In {self.train.name}, the concepts paper's class weights are zero in some folds for labels with "
                    f"too few positives ({', '.join(names)}). Their scores are those of a probe that learnt none."
                )
        if "mdl" in self.design.controls and self.experiment != "sweep":
            notes.append("Description length is measured in a sweep only, and not in a transfer.")
        return notes

    @cached_property
    def baselines(self) -> dict[str, np.ndarray]:
        """Logits [examples, outputs] that need no model."""
        plan, texts = self.plans["probes"], None
        if self.train.texts is not None:
            texts = [text for data in self.datasets for text in data.texts or ()]
        fits = [fit for fit in plan.fits if fit.role == "real" and fit.seed == self.design.seed]
        with threadpool_limits(1):  # Threads slow these small fits down several times.
            return baseline_scores(self.task, plan.targets[0], fits, texts)

    def _write_plans(self, folds: np.ndarray) -> dict[str, Plan]:
        design, own = self.design, np.arange(len(self.train))
        values = np.full((self.starts[-1], self.task.labels), np.nan, np.float32)
        values[own] = self.train.targets.values
        targets = [values]
        real = [self._fit("real", *split, seed) for seed in design.seeds for split in self.splits]
        fits, shuffled = list(real), []
        if {"shuffled", "erasure"} & set(design.controls):
            parts = np.where(np.isin(own, self.views[0].rows), folds[own], -1)
            targets.append(np.concatenate([values[shuffled_within(parts, design.seed)], values[len(own) :]]))
            shuffled = [replace(fit, role="shuffled", target=1) for fit in real]
        if "shuffled" in design.controls:
            fits += shuffled
        if "mdl" in design.controls and self.experiment == "sweep":
            if self.task.kind == "regression":
                raise InputError("The mdl control counts bits for classes. Remove it from controls (--controls).")
            blocks = online_blocks(self.train.together, design.seed)
            fits += [self._fit("online", i, *block, design.seed) for i, block in enumerate(blocks)]
        if design.refit:
            fits.append(self._fit("refit", -1, own, _NO_ROWS, design.seed))

        plan = Plan(probes=self.probes, fits=fits, targets=np.stack(targets), task=self.task, folds=folds)
        if "erasure" not in design.controls:
            return {"probes": plan}
        erased = [replace(fit, role="erased_shuffled" if fit.target else "erased") for fit in real + shuffled]
        probes = {name: Erased(probe) for name, probe in self.probes.items()}
        return {"probes": plan, "erasure": replace(plan, probes=probes, fits=erased)}

    def _fit(self, role: str, fold: int, train: np.ndarray, test: np.ndarray, seed: int) -> Fit:
        validation, recipe = _NO_ROWS, self.design.recipe
        if "baselines" in self.design.controls or any(probe.needs_validation for probe in self.probes.values()):
            validation = self.train.hold_out(train, recipe.validation, recipe, seed, fold % 2**32)
        return Fit(role=role, train=train, validation=validation, test=test, fold=fold, seed=seed)


def task_of(targets: Targets) -> Task:
    return Task(
        kind="binary" if targets.task == "multilabel" else targets.task,
        labels=targets.values.shape[1],
        classes=len(targets.classes) if targets.task == "multiclass" else 1,
        missing=bool(np.isnan(targets.values).any()),
    )


def own_view(examples: Examples, rows: np.ndarray, folds: np.ndarray, notes: Sequence[str] = ()) -> View:
    return View(0, rows, folds, [(i, i) for i in range(len(examples.targets.label_names))], notes)
