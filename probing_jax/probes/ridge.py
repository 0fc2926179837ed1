"""Penalised least squares."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from probing_jax.probes.base import Traits
from probing_jax.probes.closed_form import ClosedForm
from probing_jax.solvers.fits import Task
from probing_jax.solvers.losses import known, one_hot
from probing_jax.solvers.moments import Moments


@dataclass(frozen=True)
class Ridge(ClosedForm):
    """Scikit-learn's `Ridge(alpha)`, or `RidgeClassifier(alpha)`, after the preprocessing that `scaling` names.

    It minimises `|X w + b - y|^2 + alpha |w|^2`. For classes the scores are fits to -1 and 1, not logits.

    Attributes:
        alpha: the penalty. None chooses it for each fit and label, on the inner split.

    >>> import probing_jax
    >>> probe = probing_jax.Ridge(alpha=100.0)
    """

    kind = "ridge"
    traits = Traits(validation=True, calibrated=False)

    alpha: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_between("alpha", 0)

    @property
    def penalties(self) -> tuple[float, ...]:
        return tuple(10 ** (power / 2) for power in range(-8, 13)) if self.alpha is None else (self.alpha,)

    def candidates(self, variance: Array) -> Array:
        return super().candidates(variance) * (variance if self.alpha is None else 1)

    def solve(self, task: Task, rows: Moments, y: Array, penalty: Array) -> tuple[Array, Array]:
        targets, mask = _targets(task, y).T, rows.mask[:, None]
        mean = (targets * mask).sum(0) / mask.sum()
        return rows.ridge((targets - mean[None]) * mask, penalty), mean

    def validation_loss(self, task: Task, logits: Array, y: Array) -> Array:
        return jnp.square(logits - _targets(task, y)).mean(0) @ known(y) / known(y).sum()


def _targets(task: Task, y: Array) -> Array:
    return jnp.nan_to_num(y)[None] if task.kind == "regression" else 2 * one_hot(task, y)[-task.classes :] - 1
