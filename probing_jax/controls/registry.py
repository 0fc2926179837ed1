"""All controls, and what they say together. The tables and the report name none of them."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd

from probing_jax.controls.all_layers import AllLayers
from probing_jax.controls.base import Control, Look
from probing_jax.controls.baselines import Baselines
from probing_jax.controls.control_task import ControlTask
from probing_jax.controls.erasure import Erasure
from probing_jax.controls.few_shot import FewShot
from probing_jax.controls.mdl import DescriptionLength
from probing_jax.controls.planted import Planted
from probing_jax.controls.shuffled import Shuffled
from probing_jax.controls.single_span import SingleSpan
from probing_jax.controls.untrained import Untrained
from probing_jax.errors import InputError
from probing_jax.scores import metrics
from probing_jax.scores.records import Evaluation, Run, remembered
from probing_jax.scores.tables import FIT, results_table, stacked, with_optional
from probing_jax.stats.comparison import Comparison, compare
from probing_jax.stats.comparison_table import comparisons_table
from probing_jax.stats.estimates import Side
from probing_jax.train.plan import Plan

CONTROLS = [
    Baselines(),
    SingleSpan(),
    Shuffled(),
    DescriptionLength(),
    Erasure(),
    ControlTask(),
    Untrained(),
    Planted(),
]
CONTROLS += [AllLayers(), FewShot()]

_NOT_FOR_TREES = (
    "needs a label for each example, and a tree has none. The controls for trees are baselines and untrained."
)


def chosen(named: Sequence[str], everything: bool, plan: Plan) -> list[Control]:
    """The controls of a plan. One that cannot work there is refused if it was named, and else left out."""
    known = [control.name for control in CONTROLS if not control.flag]
    if unknown := [name for name in named if name not in known]:
        raise InputError(f"Unknown controls {unknown}. Choose controls (--controls) among {', '.join(known)}.")
    found = []
    for control in CONTROLS:
        asked = everything or control.name in named or (control.is_baseline(plan) and "baselines" in named)
        if not (getattr(plan, control.flag) if control.flag else asked):
            continue
        fits_task = control.takes_trees or plan.task.kind != "tree"
        if not (obstacle := control.obstacle(plan) if fits_task else _NOT_FOR_TREES):
            found.append(control)
        elif control.flag:
            raise InputError(f"{control.flag} (--{control.flag}) {obstacle}")
        elif control.name in named:
            raise InputError(f"The {control.name} control {obstacle}")
    return found


def of_plan(plan: Plan) -> list[Control]:
    return [control for control in CONTROLS if control.name in plan.controls]


def of_evaluation(run: Run, e: Evaluation) -> list[Control]:
    """Those that have scores for it."""
    return [control for control in CONTROLS if any(run.control(e, role) for role in control.roles)]


def control_of(role: str) -> Control:
    """A role that no control here knows, as in a folder from an extended copy of the package, has nothing to say."""
    return next((control for control in CONTROLS if role in control.roles), Control())


def look_of(e: Evaluation, probe: str) -> Look | None:
    return control_of(e.control).look(e.control, probe) if e.control else Look(probe, "-")


def is_blind(run: Run, e: Evaluation, a: str, b: str) -> bool:
    return any(control.is_blind(run, e, a, b) for control in CONTROLS)


def rivals(run: Run, e: Evaluation) -> dict[str, Side]:
    return {name: side for control in CONTROLS for name, side in control.rivals(run, e).items()}


def compare_probes(run: Run, evaluations: Sequence[Evaluation], a: str, b: str) -> Comparison:
    """With the doubts that the run's controls raise."""
    return compare(evaluations, a, b, blind=partial(is_blind, run))


@remembered
def comparisons(run: Run) -> pd.DataFrame:
    further = [(control.name, e, c) for e in run.real for control in CONTROLS for c in control.comparisons(run, e)]
    return comparisons_table(run, partial(is_blind, run), further)


def controls_table(run: Run) -> pd.DataFrame:
    """The controls' rows. `selectivity` is the real fit's accuracy (or r2) minus the row's, where that applies."""
    parts = []
    for e in (e for e in run.evaluations if e.control and not control_of(e.control).flag):
        table = results_table([e]).assign(selectivity=np.nan)
        if control_of(e.control).selectivity and (real := run.control(e, "")):
            fit, metric = with_optional(FIT, table), "r2" if e.task == "regression" else "accuracy"
            table["selectivity"] = table[fit].merge(results_table([real]), how="left")[metric] - table[metric]
        table.insert(0, "control", e.control)
        parts.append(table)
    return stacked(parts or [pd.DataFrame(columns=["control", *FIT, *metrics.CLASSIFICATION, "selectivity"])])
