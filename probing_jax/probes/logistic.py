"""Logistic regression, solved to its optimum."""

from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from probing_jax.probes.base import Probe, Shape
from probing_jax.solvers import conjugate
from probing_jax.solvers.conjugate import Point, Problems, Solution
from probing_jax.solvers.fits import Fits, Fitted, row_mask
from probing_jax.solvers.losses import balanced_weights, known, mean_loss, one_hot
from probing_jax.solvers.ops import Scaling, scaling, select

_PATH = np.logspace(-4, 3, 15, dtype=np.float32)
_FALLBACK = 8  # C = 1, for a label whose validation rows are too few to choose by.
_FEWEST_TO_CHOOSE = 5
_TOLERANCE = 5e-5
_PATH_TOLERANCE = 5e-3  # Enough to rank penalties.


@dataclass(frozen=True)
class Logistic(Probe):
    """Scikit-learn's `LogisticRegression(C)`, with a bias, on features standardised by the training rows.

    Labels are fitted independently, each on the rows where it is known; classes jointly, by softmax.

    Attributes:
        C: the inverse of the L2 penalty. None chooses it for each fit and label by the log loss on the inner split.
        class_weight: None or "balanced", as in scikit-learn.
        max_steps: a fit that needs more is reported as not converged.
    """

    kind = "logistic"
    tasks = ("binary", "multiclass")

    C: float | None = None
    _: KW_ONLY
    class_weight: str | None = None
    max_steps: int = 5000

    def __post_init__(self) -> None:
        if self.C is not None:
            self._require_between("C", 0)
        self._require_choice("class_weight", None, "balanced")
        self._require_count("max_steps", 1)

    @property
    def shares_work(self) -> Hashable:
        return self if self.C is None else replace(self, C=1.0)

    @property
    def needs_validation(self) -> bool:
        return self.C is None

    def floats(self, shape: Shape) -> tuple[int, int]:
        examples, width, outputs = shape
        return (examples + 4 * conjugate.RANK) * width, outputs * (12 * examples + 16 * width)

    @classmethod
    def fit(cls, probes: Sequence[Self], x: Array, fits: Fits) -> list[Fitted]:
        setup = _Setup(probes[0], x, fits)
        if probes[0].C is None:
            return [setup.choose_penalty()] * len(probes)
        return setup.with_penalties([probe.C for probe in probes])


class _Path(NamedTuple):
    stage: Array
    solution: Solution
    best: Point
    best_loss: Array
    best_stage: Array
    walking: Array
    done: Array


class _Setup:
    """The problems of a batch, with leading axes [penalties, fits, labels]."""

    def __init__(self, probe: Logistic, x: Array, fits: Fits) -> None:
        self.probe, self.x, self.fits, self.task = probe, x, fits, fits.task
        self.y = fits.y[None]
        self.train = self._mask(fits.train)
        scale = scaling(x, self.train if self.task.missing else self.train[:, :, :1])
        self.scale = Scaling(scale.mean[..., None, :], scale.inverse[..., None, :])
        self.shared = conjugate.preconditioner(x)
        self.solvable = (self._class_counts(self.train) > 0).sum(-1) > 1

    def with_penalties(self, penalties: list[float | None]) -> list[Fitted]:
        shape = (len(penalties), *self.y.shape[1:3])
        c = jnp.broadcast_to(jnp.array(penalties, jnp.float32)[:, None, None], shape)
        problems = self._problems(self.train, c)
        start = conjugate.intercept_only(self.task, problems, shape)
        solution = self._solve(problems, start, jnp.broadcast_to(self.solvable, shape), _TOLERANCE)
        return self._unstack(solution, jnp.full(shape, jnp.nan, jnp.float32), c)

    def choose_penalty(self) -> Fitted:
        """Walks from strong penalties to weak ones, each from the last solution, then refits the best on all rows.

        A problem leaves the path once two penalties in a row were worse, which spares it the weak ones, the slowest
        to solve. The refit is the last turn of the same loop, so that the solver is compiled once.
        """
        shape, grid = self.solvable.shape, jnp.asarray(_PATH)
        inner, validation = self._mask(self.fits.inner), self._mask(self.fits.validation)
        enough = (self._class_counts(validation) >= _FEWEST_TO_CHOOSE).sum(-1) > 1
        validation = self._weigh(validation, self.train)

        def advance(path: _Path) -> _Path:
            refit = ~path.walking.any()
            problems = self._problems(
                jnp.where(refit, self.train, inner), grid[jnp.where(refit, path.best_stage, path.stage)]
            )
            solution = self._solve(
                problems,
                select(refit, path.best, path.solution.point),
                jnp.where(refit, self.solvable, path.walking),
                jnp.where(refit, jnp.float32(_TOLERANCE), _PATH_TOLERANCE),
            )
            loss = mean_loss(self.task, solution.logits, self.y, validation)
            better = path.walking & (~enough | (loss < path.best_loss - 1e-6))
            best = select(better, (solution.point, loss, jnp.full(shape, path.stage)), path[2:5])
            going = jnp.where(enough, (path.stage - best[2] < 2) & (path.stage < len(grid) - 1), path.stage < _FALLBACK)
            return _Path(path.stage + 1, solution, best[0], best[1], best[2], path.walking & going, refit)

        start = conjugate.intercept_only(self.task, self._problems(self.train, jnp.ones(shape, jnp.float32)), shape)
        zero = jnp.zeros(shape, jnp.int32)
        empty = Solution(start, jnp.zeros((*start.b.shape, len(self.x)), jnp.float32), zero > 0, zero)
        walking = (self._class_counts(inner) > 0).sum(-1) > 1
        infinite = jnp.full(shape, jnp.inf, jnp.float32)
        path = _Path(jnp.int32(0), empty, start, infinite, jnp.where(enough, zero, _FALLBACK), walking, jnp.array(False))
        path = lax.while_loop(lambda path: ~path.done, advance, path)
        loss = jnp.where(jnp.isfinite(path.best_loss), path.best_loss, jnp.nan)
        return self._unstack(path.solution, loss, grid[path.best_stage])[0]

    def _mask(self, rows: Array) -> Array:
        return row_mask(rows, len(self.x))[None, :, None] * known(self.y)

    def _class_counts(self, mask: Array) -> Array:
        return (one_hot(self.task, self.y) * mask[..., None, :]).sum(-1)

    def _weigh(self, mask: Array, counted: Array) -> Array:
        return mask * balanced_weights(self.task, self.y, counted) if self.probe.class_weight else mask

    def _problems(self, mask: Array, c: Array) -> Problems:
        count = jnp.maximum(mask.sum(-1), 1)
        return Problems(self.y, self._weigh(mask, mask) / count[..., None], self.scale, 1 / (c * count))

    def _solve(self, problems: Problems, start: Point, wanted: Array, tolerance: Array | float) -> Solution:
        limit = self.probe.max_steps
        return conjugate.solve(
            self.task, self.x, self.shared, problems, start, wanted=wanted, tolerance=tolerance, max_steps=limit
        )

    def _unstack(self, solution: Solution, inner_loss: Array, c: Array) -> list[Fitted]:
        w, b = conjugate.unscale(solution.point, self.scale)
        shape = (*c.shape[:2], self.task.outputs)
        weights = {"kernel": w.reshape(*shape, -1).swapaxes(-1, -2), "bias": b.reshape(shape)}
        fitted = Fitted(weights, solution.converged, solution.steps, inner_loss, c)
        return [jax.tree.map(lambda a, i=i: a[i], fitted) for i in range(len(c))]
