"""The splits of a transfer: train on one dataset, and score on its held-out part and on the others."""

from collections.abc import Mapping, Sequence

import numpy as np

from probing_jax.data.dataset import Dataset, Rows
from probing_jax.data.targets import only_order_pairs
from probing_jax.errors import InputError
from probing_jax.settings.kinds import DEV
from probing_jax.settings.stages import SplitSettings
from probing_jax.studies.experiments.sweep import official_split
from probing_jax.studies.planning import Design, own_view
from probing_jax.support.findings import Finding
from probing_jax.support.phrases import listed
from probing_jax.train.plan import View

_HELD_OUT = 0.2
_FEWEST_SHARED = 2  # Of identity groups, as in the concepts paper.


def split_for_transfer(
    source: Dataset, others: Sequence[Dataset], settings: SplitSettings, shared: Mapping[str, Rows] | None = None
) -> Design:
    """Nothing that is trained on is scored. `shared` has ids for each dataset, equal for identical examples."""
    train, test = _train_and_test(source, settings)
    seen = {source.text_keys[row] for row in train} if source.text_keys else set()

    def unseen(data: Dataset, rows: Rows) -> tuple[Rows, list[Finding]]:
        known = np.array([data.text_keys[row] in seen for row in rows]) if data.text_keys else np.zeros(len(rows), bool)
        if shared and data is not source:
            known |= np.isin(shared[data.name][rows], shared[source.name][train])
        what = "text" if data.texts else "example"
        if known.all():
            raise InputError(f"Every {what} of {data.name} is among the training {what}s of {source.name}. Remove one.")
        note = Finding(
            "not_scored", {"count": int(known.sum()), "unit": what, "dataset": data.name, "train": source.name}
        )
        return rows[~known], [note] if known.any() else []

    test, notes = unseen(source, test)
    datasets, views, scored, unscored = [source], [own_view(source, test, np.zeros_like(test), notes)], [test], {}
    for data in others:
        labels, names = _shared_labels(source, data), data.label_names
        if not labels:
            unscored[data.name] = (
                f"It shares fewer than {_FEWEST_SHARED} of its labels ({listed(names)}) with {source.name} "
                f"({listed(source.label_names)})."
            )
            continue
        whole = settings.eval_rows == "all"
        rows, notes = unseen(data, np.arange(len(data)) if whole else _train_and_test(data, settings)[1])
        if left := [name for i, name in enumerate(names) if i not in dict(labels)]:
            notes.append(Finding("labels_not_shared", {"labels": listed(left)}))
        # A transfer may cross concepts, so unlike a join it cannot refuse such classes.
        if source.task == "binary" and only_order_pairs(source.classes, data.classes):
            notes.append(Finding("classes_paired", {"ours": source.classes[1], "theirs": data.classes[1]}))
        views.append(View(len(datasets), rows, np.zeros_like(rows), labels, notes))
        scored.append(rows + sum(map(len, datasets)))
        datasets.append(data)
    return Design("transfer", datasets, lambda _: {0: (train, np.concatenate(scored))}, views, unscored)


def uses_own_split(data: Dataset, settings: SplitSettings) -> bool:
    """Whether a transfer takes the publisher's split of this dataset."""
    return data.split is not None and {"train", _scored_part(settings)} <= set(data.split) and settings.holdout is None


def _scored_part(settings: SplitSettings) -> str:
    return DEV if isinstance(settings.folds, str) and settings.folds == DEV else "test"


def _train_and_test(data: Dataset, settings: SplitSettings) -> tuple[Rows, Rows]:
    if uses_own_split(data, settings):
        return official_split(data, _scored_part(settings))
    rows = np.arange(len(data))
    test = data.hold_out(rows, settings.holdout or _HELD_OUT, settings.stratify, settings.seed)
    return np.setdiff1d(rows, test), test


def _shared_labels(source: Dataset, data: Dataset) -> list[tuple[int, int]]:
    ours, theirs = source.targets, data.targets
    opposite = zip(ours.classes, theirs.classes[::-1], strict=False)
    swapped = ours.task == "binary" and any(a.casefold() == b.casefold() for a, b in opposite)
    if ours.task != theirs.task or swapped or (ours.task == "multiclass" and ours.classes != theirs.classes):
        raise InputError(
            f"A probe for {source.name} ({ours.task}: {', '.join(ours.classes or ours.label_names)}) cannot be scored "
            f"on {data.name} ({theirs.task}: {', '.join(theirs.classes or theirs.label_names)}). Give datasets with "
            "one kind of label and the same positive class; NAME:groups labels any dataset by its identity groups."
        )
    if ours.task != "multilabel" and len(ours.label_names) == len(theirs.label_names) == 1:
        return [(0, 0)]
    names = enumerate(theirs.label_names)
    shared = [(i, ours.label_names.index(name)) for i, name in names if name in ours.label_names]
    return shared if len(shared) >= _FEWEST_SHARED else []
