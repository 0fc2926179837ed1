"""The plan of a sweep: k folds, or one hold-out, of one dataset."""

import numpy as np
import pandas as pd

from probing_jax.data.examples import Examples, Rows
from probing_jax.data.splits import assign_folds
from probing_jax.errors import InputError
from probing_jax.flags.study import Study
from probing_jax.plans.planning import own_view, write_plan
from probing_jax.train.plan import Plan


def plan_sweep(examples: Examples, study: Study) -> Plan:
    rows, recipe = np.arange(len(examples)), study.chosen_recipe
    if study.holdout is not None:
        test = examples.hold_out(rows, study.holdout, recipe.stratify, study.seed)
        view = own_view(examples, test, np.zeros_like(test))
        return write_plan("sweep", study, [examples], {0: (np.setdiff1d(rows, test), test)}, [view])
    asked = recipe.folds if study.folds is None else study.folds
    if isinstance(asked, int):
        values, task = examples.targets.values, examples.targets.task
        folds = assign_folds(values, task, asked, groups=examples.together, seed=study.seed, stratify=recipe.stratify)
    else:
        folds = _given_folds(asked, examples)
    splits = {int(fold): (rows[folds != fold], rows[folds == fold]) for fold in np.unique(folds)}
    return write_plan("sweep", study, [examples], splits, [own_view(examples, rows, folds)])


def _given_folds(ids: np.ndarray, examples: Examples) -> Rows:
    if ids.shape != (len(examples),) or pd.isna(ids).any():
        raise InputError(
            f"folds must be a whole number, or one fold id for each of {len(examples)} examples with none missing, "
            f"but has shape {list(ids.shape)}."
        )
    whole = ids.dtype.kind in "iuf" and (ids == ids.round()).all()
    folds = ids.astype(np.int64) if whole else pd.factorize(ids, sort=True)[0]
    if len(np.unique(folds)) < 2:
        raise InputError("folds puts every example in one fold. Cross-validation needs at least two.")
    if straddling := int((pd.Series(folds).groupby(examples.together).nunique() > 1).sum()):
        raise InputError(
            f"{straddling} groups lie in more than one of the given folds, but a group must share a fold. "
            "Give a number of folds, or leave out groups."
        )
    return folds
