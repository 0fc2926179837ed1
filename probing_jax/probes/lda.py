"""Linear discriminant analysis."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from probing_jax.backend.linalg import solve
from probing_jax.probes.closed_form import ClosedForm, as_logits, class_means
from probing_jax.solvers.fits import Task
from probing_jax.solvers.moments import Moments

_SHRINKAGES = (1e-7, 1e-5, 1e-3, 0.01, 0.03, 0.1, 0.3, 0.6, 0.9, 0.99)


@dataclass(frozen=True)
class LDA(ClosedForm):
    """Scikit-learn's `LinearDiscriminantAnalysis("lsqr", shrinkage)`, after the preprocessing that `scaling` names.

    Each class is a Gaussian with the covariance `(1 - shrinkage) S + shrinkage mean(diag(S)) I`, where S is the
    covariance within the classes.

    Attributes:
        shrinkage: between 0 and 1. None chooses it for each fit and label, on the inner split.

    >>> import probing_jax
    >>> probe = probing_jax.LDA(shrinkage=0.1)
    """

    kind = "lda"
    tasks = ("binary", "multiclass")

    shrinkage: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_between("shrinkage", 0, 1)

    @property
    def penalties(self) -> tuple[float, ...]:
        return _SHRINKAGES if self.shrinkage is None else (self.shrinkage,)

    def solve(self, task: Task, rows: Moments, y: Array, penalty: Array) -> tuple[Array, Array]:
        # The covariance within classes is the total, which all labels share, less that of the means. Woodbury's
        # identity turns the inverse of the one into the inverse of the other.
        average, shares = class_means(task, rows.mask, y)
        count = rows.mask.sum()
        means = rows.features.accumulate(average.T).T
        variance = rows.squares / count
        within = jnp.maximum(variance - jnp.square(means).sum(0) @ shares, 1e-4 * variance + 1e-30) / len(means)
        total = count * rows.ridge(average, count * penalty / (1 - penalty) * within)
        correction = jnp.eye(len(shares), dtype=y.dtype) - shares[:, None] * (means.T @ total)
        kernel = solve(correction.T, total.T).T / (1 - penalty)
        return as_logits(task, kernel, -(means * kernel).sum(0) / 2, shares)
