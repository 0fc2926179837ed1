"""From an experiment's splits to its plan: the probes, the inner splits, and the fits of the controls."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from probing_jax.data.examples import Examples, Rows
from probing_jax.errors import InputError
from probing_jax.flags.study import Study
from probing_jax.plans.controls import online_blocks, shuffled_within
from probing_jax.probes.erased import Erased
from probing_jax.probes.recipes import choose_probes
from probing_jax.solvers.fits import Task
from probing_jax.train.plan import Fit, Plan, View

_NO_ROWS = np.zeros(0, np.int64)


def write_plan(
    experiment: str,
    study: Study,
    datasets: Sequence[Examples],
    splits: Mapping[int, tuple[Rows, Rows]],
    views: Sequence[View],
) -> Plan:
    """`splits` holds the training and the test rows of each fold."""
    source, recipe, controls, seed = datasets[0], study.chosen_recipe, study.chosen_controls, study.seed
    own, task = np.arange(len(source)), _task(source)
    probes = choose_probes(recipe, study.probes, source.targets.task, study.probe_settings)
    for probe in probes.values():
        probe.check_task(task.kind)
    inner = "baselines" in controls or any(probe.needs_validation for probe in probes.values())

    def fit(role: str, fold: int, train: Rows, test: Rows, seed: int) -> Fit:
        held = source.hold_out(train, recipe.validation, recipe.stratify, seed, fold % 2**32) if inner else _NO_ROWS
        return Fit(role=role, train=train, validation=held, test=test, fold=fold, seed=seed)

    folds = np.zeros(sum(map(len, datasets)), np.int64)
    folds[views[0].rows] = views[0].folds
    targets = [source.targets.values]
    fits = [fit("real", fold, *rows, each) for each in study.seeds for fold, rows in splits.items()]
    if {"shuffled", "erasure"} & set(controls):
        targets.append(targets[0][shuffled_within(np.where(np.isin(own, views[0].rows), folds[own], -1), seed)])
    if "shuffled" in controls:
        fits += [replace(each, role="shuffled", target=1) for each in fits]
    if "mdl" in controls and experiment == "sweep":
        if task.kind == "regression":
            raise InputError("The mdl control counts bits for classes. Remove it from controls (--controls).")
        fits += [fit("online", i, *block, seed) for i, block in enumerate(online_blocks(source.together, seed))]
    if study.refit:
        fits.append(fit("refit", -1, own, _NO_ROWS, seed))

    plan = Plan(
        probes=probes,
        fits=fits,
        targets=np.pad(targets, [(0, 0), (0, len(folds) - len(own)), (0, 0)], constant_values=np.nan),
        task=task,
        folds=folds,
        experiment=experiment,
        datasets=datasets,
        views=views,
        controls=controls,
    )
    if not plan.learnable[plan.with_role("real")].any():
        raise InputError(
            f"The training rows of {source.name} hold one class only, in every fold. Add examples of the other "
            "class, or choose folds and groups that do not follow the labels."
        )
    return plan


def with_erasure(plan: Plan) -> dict[str, Plan]:
    """By the name of their folder. Erasure is a plan of its own, since each fit has its own copy of the layer."""
    if "erasure" not in plan.controls:
        return {"probes": plan}
    real = [plan.fits[index] for index in plan.with_role("real")]
    fits = [replace(fit, role=role, target=i) for i, role in enumerate(["erased", "erased_shuffled"]) for fit in real]
    probes = {name: Erased(probe) for name, probe in plan.probes.items()}
    return {"probes": plan, "erasure": replace(plan, probes=probes, fits=fits)}


def left_undone(plan: Plan) -> Iterator[str]:
    """Sentences on what was asked for and cannot be had."""
    if any(getattr(probe, "class_weight", None) == "folds" for probe in plan.probes.values()):
        ignored = (plan.arrays["positive_weight"][plan.with_role("real")] == 0).any(axis=0)
        if names := [name for name, zero in zip(plan.train.targets.label_names, ignored, strict=True) if zero]:
            yield (
                f"In {plan.train.name}, the concepts paper's class weights are zero in some folds for labels with "
                f"too few positives ({', '.join(names)}). Their scores are those of a probe that learnt none."
            )
    if "mdl" in plan.controls and plan.experiment != "sweep":
        yield "Description length is measured in a sweep only, and not in a transfer."
    elif "mdl" in plan.controls and (names := [name for name, probe in plan.probes.items() if not probe.calibrated]):
        yield f"Description length is not measured for {', '.join(names)}, whose scores are not logits."


def probe_fingerprints(study: Study, plan: Plan, width: int) -> dict[str, str]:
    """A spec's settings, and what a builder builds, are not among the flags."""
    if all(isinstance(probe, str) and ":" not in probe for probe in study.probes or ()):
        return {}
    where = f"on {plan.train.name} at width {width}"
    return {f"probe {name} {where}": probe.identity(width, plan.task) for name, probe in plan.probes.items()}


def own_view(examples: Examples, rows: Rows, folds: Rows, warnings: Sequence[str] = ()) -> View:
    return View(0, rows, folds, [(i, i) for i in range(len(examples.targets.label_names))], warnings)


def _task(examples: Examples) -> Task:
    targets = examples.targets
    return Task(
        kind="binary" if targets.task == "multilabel" else targets.task,
        labels=targets.values.shape[1],
        classes=len(targets.classes) if targets.task == "multiclass" else 1,
        missing=bool(np.isnan(targets.values).any()),
    )
