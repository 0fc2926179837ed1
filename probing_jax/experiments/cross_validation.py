"""The sweep: k folds, or one hold-out, of one dataset."""

from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from probing_jax.data.splits import assign_folds
from probing_jax.errors import InputError
from probing_jax.experiments.design import Design, Examples
from probing_jax.experiments.trial import Split, Trial, own_view


def cross_validation(examples: Examples, design: Design) -> Trial:
    rows, recipe = np.arange(len(examples)), design.recipe
    if design.holdout is not None:
        if not isinstance(design.folds, Integral | None):
            raise InputError("holdout takes the place of folds. Give fold ids or a share to hold out, but not both.")
        test = examples.hold_out(rows, design.holdout, recipe, design.seed)
        splits, view = [Split(0, np.setdiff1d(rows, test), test)], own_view(examples, test, np.zeros_like(test))
        return Trial("sweep", design, [examples], splits, [view])
    asked = recipe.folds if design.folds is None else design.folds
    if isinstance(asked, Integral):
        values, task = examples.targets.values, examples.targets.task
        groups = examples.together
        folds = assign_folds(values, task, int(asked), groups=groups, seed=design.seed, stratify=recipe.stratify)
    else:
        folds = _given_folds(asked, examples)
    splits = [Split(int(fold), rows[folds != fold], rows[folds == fold]) for fold in np.unique(folds)]
    return Trial("sweep", design, [examples], splits, [own_view(examples, rows, folds)])


def _given_folds(given: Any, examples: Examples) -> np.ndarray:
    ids = np.asarray(given)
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
