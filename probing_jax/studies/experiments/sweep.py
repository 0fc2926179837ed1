"""The splits of a sweep: k folds, one hold-out or the official split of one dataset."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import pandas as pd

from probing_jax.data.dataset import Dataset, Rows
from probing_jax.data.splits import assign_folds
from probing_jax.errors import InputError
from probing_jax.settings.kinds import DEV
from probing_jax.settings.stages import SplitSettings
from probing_jax.studies.planning import Design, Splits, own_view
from probing_jax.support.findings import Finding


def split_for_sweep(examples: Dataset, settings: SplitSettings) -> Design:
    rows = np.arange(len(examples))
    asked = settings.folds
    if settings.resplit and (settings.holdout is not None or not isinstance(asked, int)):
        raise InputError("resplit (--resplit) draws new folds, so it needs a number of folds. Give one, or remove it.")
    if settings.holdout is not None:
        test = examples.hold_out(rows, settings.holdout, settings.stratify, settings.seed)
        return _one_split(examples, np.setdiff1d(rows, test), test)
    if isinstance(asked, str):
        train, test = official_split(examples, DEV if asked == DEV else None)
        related = np.count_nonzero(examples.split == "train") - len(train)
        note = Finding("left_out_of_training", {"dataset": examples.name, "count": int(related)})
        return _one_split(examples, train, test, [note] if related else [])

    @cache
    def folds(seed: int) -> Rows:
        if not isinstance(asked, int):
            return _given_folds(asked, examples)
        values, task = examples.targets.values, examples.task
        return assign_folds(values, task, asked, groups=examples.together, seed=seed, stratify=settings.stratify)

    def splits(seed: int) -> Splits:
        ids = folds(seed if settings.resplit else settings.seed)
        return {int(fold): (rows[ids != fold], rows[ids == fold]) for fold in np.unique(ids)}

    return Design("sweep", [examples], splits, [own_view(examples, rows, folds(settings.seed))])


def official_split(data: Dataset, part: str | None = None) -> tuple[Rows, Rows]:
    """The publisher's training rows, and those of `part`: by default its test rows, or else its dev rows."""
    parts = set() if data.split is None else set(data.split)
    scored = part or ("test" if "test" in parts else DEV)
    if not {"train", scored} <= parts:
        raise InputError(
            f"{data.name} has no official split into train, and {part or 'test or dev'}. Name its column with "
            "split_column (--split_column), or give a number of folds (--folds)."
        )
    test = data.split == scored
    if _varies(data.targets.values) and not _varies(data.targets.values[test]):
        other = f"Score its dev rows (--folds={DEV}), or split" if DEV in parts - {scored} else "Split"
        raise InputError(
            f"The {scored} rows of {data.name} all have one {'class' if data.classes else 'value'}, as where a "
            f"publisher hides the labels behind a placeholder. {other} the labelled rows afresh: remove the {scored} "
            "rows from the file, and give a number of folds (--folds) or a share to hold out (--holdout)."
        )
    # The test set stays whole, and what is related to it leaves the training rows.
    train = (data.split == "train") & ~np.isin(data.together, data.together[test])
    if not train.any():
        raise InputError(
            f"Every training row of {data.name} shares a group with a test row. Set --holdout=0.2 to split it "
            "afresh, or --nokeep_groups to keep its split."
        )
    return np.flatnonzero(train), np.flatnonzero(test)


def _varies(labels: np.ndarray) -> bool:
    """Whether some label takes two values."""
    return bool((np.fmax.reduce(labels) > np.fmin.reduce(labels)).any())


def _one_split(examples: Dataset, train: Rows, test: Rows, notes: Sequence[Finding] = ()) -> Design:
    if _varies(examples.targets.values[train]) and not _varies(examples.targets.values[test]):
        raise InputError(
            f"The held-out rows of {examples.name} all have one class, so no score could tell a good probe from a bad "
            "one. Hold out a larger share (--holdout), or give a number of folds (--folds)."
        )
    view = own_view(examples, test, np.zeros_like(test), notes)
    return Design("sweep", [examples], lambda _: {0: (train, test)}, [view])


def _given_folds(ids: np.ndarray, examples: Dataset) -> Rows:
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
