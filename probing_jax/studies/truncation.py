"""Leaving out the examples whose span or role a model lost to truncation."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from probing_jax.data.dataset import Dataset, Rows
from probing_jax.data.trees import whole_sentences
from probing_jax.errors import InputError
from probing_jax.support.findings import Finding
from probing_jax.train.plan import Fit, Plan, View

Lost = Mapping[str, Rows]
"""Positions among the examples, by the name of their dataset."""


def _usable(data: Dataset, lost: Rows) -> np.ndarray:
    """A mask of the examples that are left. A tree that has lost a word is left out whole."""
    left = ~np.isin(np.arange(len(data)), lost)
    return whole_sentences(data.trees.ids, left) if data.task == "tree" else left


def without(plan: Plan, lost: Lost, lost_by_any: Lost) -> Plan:
    """The plan for activations that have no rows for `lost`, and that are to be compared with others.

    Every model keeps the same folds and is scored on the same examples. Each trains on all that it has, so that its
    checkpoints do not depend on which other models ran.
    """
    if not any(len(lost_by_any[data.name]) for data in plan.datasets):
        return plan
    masks = [~np.isin(np.arange(len(data)), lost[data.name]) for data in plan.datasets]
    kept = np.concatenate(masks)
    usable = np.concatenate([_usable(data, lost[data.name]) for data in plan.datasets])
    positions = np.cumsum(kept) - 1

    def fit(old: Fit) -> Fit:
        parts = old.train, old.validation, old.test
        train, validation, test = (positions[rows[usable[rows]]] for rows in parts)
        return replace(old, train=train, validation=validation, test=test)

    def view(old: View) -> View:
        name, mask = plan.datasets[old.dataset].name, masks[old.dataset]
        scored = _usable(plan.datasets[old.dataset], lost_by_any[name])[old.rows]
        warnings = list(old.warnings)
        if others := mask[old.rows].sum() - scored.sum():
            kind = "sentences_lost" if plan.task.kind == "tree" else "lost_by_others"
            warnings.append(Finding(kind, {"dataset": name, "count": int(others)}))
        return replace(old, rows=(np.cumsum(mask) - 1)[old.rows[scored]], folds=old.folds[scored], warnings=warnings)

    fits, views = list(map(fit, plan.fits)), list(map(view, plan.views))
    emptied = any(set(new.folds) != set(old.folds) for new, old in zip(views, plan.views, strict=True))
    if emptied or not all(len(each.train) for each in fits):
        raise InputError(
            f"So many examples were lost to truncation that a split of {plan.train.name} is empty. Raise max_length "
            "(--max_length), or change truncate (--truncate)."
        )
    datasets = list(map(Dataset.take, plan.datasets, masks))
    return replace(
        plan, fits=fits, views=views, datasets=datasets, targets=plan.targets[:, kept], folds=plan.folds[kept]
    )
