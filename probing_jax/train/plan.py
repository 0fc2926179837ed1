"""A plan of fits. Folds, hold-outs, transfer, controls and learning curves differ only in rows and targets."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from jaxtyping import Float

from probing_jax.data.dataset import Dataset, Rows
from probing_jax.data.targets import narrowed
from probing_jax.data.trees import Trees
from probing_jax.errors import InputError
from probing_jax.probes.base import Probe
from probing_jax.solvers.fits import Task
from probing_jax.support.findings import Finding

SAVED_ROLES = ("real", "refit")


@dataclass(frozen=True, eq=False, kw_only=True)
class Fit:
    """Rows and a target, on which every probe is fitted at every layer.

    Attributes:
        role: what the experiment wants it for. Weights are kept for the `SAVED_ROLES`.
        validation: the part of `train` that forms the inner split.
        target: an index into the plan's targets.
        fold, seed: with the layer and the kind of probe, they determine the random stream.
    """

    role: str = "real"
    train: Rows
    validation: Rows
    test: Rows
    target: int = 0
    fold: int = 0
    seed: int = 0


@dataclass(frozen=True, eq=False)
class View:
    """An evaluation set.

    Attributes:
        dataset: an index into the plan's datasets.
        rows, folds: those of its examples that are scored, and the fold of the fit that scores each.
        labels: pairs of its own label column and the training label that predicts it.
    """

    dataset: int
    rows: Rows
    folds: Rows
    labels: Sequence[tuple[int, int]]
    warnings: Sequence[Finding] = ()


@dataclass(frozen=True, eq=False, kw_only=True)
class Plan:
    """Probes x fits, for any layer of any model. The trainer reads the first five fields; the rest name its scores.

    Attributes:
        targets: NaN where missing. They are float64 for regression, and otherwise float32.
        folds: each example's fold, for class weights that are averaged over folds.
        datasets: rows are counted through these in order. The first is trained on.
        views: the first is the held-out part of the training set.
        validation, stratify: the share of a fit's training rows in its inner split, if any, and how it is drawn.
        control_column: the column for whose values the control task draws labels; by default for each word.
        unscored: why datasets that were to be scored are not, by their names.
        all_layers, shots, draws: the settings of those names.
        keeps_scores: false where each layer's held-out scores are measured and then dropped.
    """

    probes: Mapping[str, Probe]
    fits: Sequence[Fit]
    targets: Float[np.ndarray, "targets examples labels"]
    task: Task
    folds: Rows
    experiment: str = "sweep"
    datasets: Sequence[Dataset] = ()
    views: Sequence[View] = ()
    controls: Sequence[str] = ()
    validation: float = 0.0
    stratify: bool = True
    control_column: str | None = None
    unscored: Mapping[str, str] = field(default_factory=dict)
    all_layers: Sequence[str] = ()
    shots: Sequence[int] = ()
    draws: int = 10
    keeps_scores: bool = True

    @property
    def train(self) -> Dataset:
        return self.datasets[0]

    @property
    def seeds(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(fit.seed for fit in self.fits))

    @property
    def splits(self) -> list[Fit]:
        """One real fit for each fold."""
        return [fit for fit in self.fits if fit.role == "real" and fit.seed == self.fits[0].seed]

    def new_fit(self, role: str, fold: int, train: Rows, test: Rows, seed: int) -> Fit:
        """With its inner split, and without the training rows that are identical to a test row."""
        data = self.train
        if data.identical is not None:
            train = train[~np.isin(data.identical[train], data.identical[test[test < len(data)]])]
        if not len(train):
            raise InputError(
                f"Every training row of {data.name} is identical to a held-out one. Give folds and groups that keep "
                "copies together, or none; or, if the rows are rightly alike, set group_copies (--group_copies=none)."
            )
        held = (
            data.hold_out(train, self.validation, self.stratify, seed, fold % 2**32) if self.validation else train[:0]
        )
        return Fit(role=role, train=train, validation=held, test=test, fold=fold, seed=seed)

    def refitted(self, role: str, labels: np.ndarray | None = None) -> "Plan":
        """The real fits again, perhaps on other labels. Its shapes are the same, so it needs no new compilation."""
        targets = self.targets[:1].copy()
        if labels is not None:
            targets[0, : len(labels)] = labels
        return replace(self, fits=[replace(self.fits[i], role=role) for i in self.with_role("real")], targets=targets)

    def with_role(self, *roles: str) -> list[int]:
        return [i for i, fit in enumerate(self.fits) if fit.role in roles]

    @cached_property
    def training_rows(self) -> np.ndarray:
        """The rows that some fit trains on. The solvers never see the others."""
        return np.unique(np.concatenate([fit.train for fit in self.fits]))

    @cached_property
    def trees(self) -> Trees:
        """Of all rows, in a tree task."""
        return Trees(*map(np.concatenate, zip(*(data.trees for data in self.datasets), strict=True)))

    @cached_property
    def learnable(self) -> np.ndarray:
        """[fits, labels]: whether a label takes more than one value on the training rows."""
        seen = (self.targets[fit.target, fit.train] for fit in self.fits)
        return np.array([np.fmax.reduce(y) > np.fmin.reduce(y) for y in seen])

    @cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        """What differs between fits, padded and stacked for the device."""
        rows, fits = self.training_rows, self.fits

        def positions(lists: list[np.ndarray]) -> np.ndarray:
            return _stack([np.searchsorted(rows, each) for each in lists], len(rows))

        return {
            "train": positions([fit.train for fit in fits]),
            "inner": positions([np.setdiff1d(fit.train, fit.validation) for fit in fits]),
            "validation": positions([fit.validation for fit in fits]),
            "test": _stack([fit.test for fit in fits], 0),
            "target": np.array([fit.target for fit in fits], np.int32),
            "identity": np.array([(fit.seed, fit.fold) for fit in fits]).astype(np.uint32),
            "positive_weight": np.array([self._positive_weight(fit) for fit in fits], np.float32),
        }

    def fingerprints(self) -> dict[str, str]:
        """Hashes of the labels and of the splits, by which a resumed run knows that they are the same."""
        splits = [self.training_rows, *self.arrays.values()]
        labels = narrowed(np.concatenate(self.targets))
        trees = self.trees if self.task.kind == "tree" else ()
        return {"labels": _hash([np.nan_to_num(labels, nan=np.inf), *trees]), "splits": _hash(splits)}

    def _positive_weight(self, fit: Fit) -> np.ndarray:
        y, folds = self.targets[fit.target, fit.train], self.folds[fit.train]
        counts = [[(y[folds == fold] == value).sum(0) for value in (0, 1)] for fold in np.unique(folds)]
        return np.mean([np.where(yes < 5, 0, no / np.maximum(yes, 1)) for no, yes in counts], axis=0)


def _stack(lists: Sequence[np.ndarray], padding: int) -> np.ndarray:
    stacked = np.full((len(lists), max(1, *map(len, lists))), padding, np.int32)
    for row, values in zip(stacked, lists, strict=True):
        row[: len(values)] = values
    return stacked


def _hash(arrays: Sequence[np.ndarray]) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]
