"""Logistic regression, solved to its optimum."""

from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from operator import itemgetter
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from probing_jax.probes.base import Probe, Shape
from probing_jax.solvers import conjugate
from probing_jax.solvers.conjugate import Point, Problems, Solution
from probing_jax.solvers.features import Features, Scaling
from probing_jax.solvers.fits import Fits, Fitted, row_mask
from probing_jax.solvers.losses import balanced_weights, known, mean_loss, one_hot
from probing_jax.solvers.ops import select
from probing_jax.solvers.preconditioner import BLOCK, RANK, spectrum

_PATH = np.logspace(-4, 3, 15, dtype=np.float32)
_FALLBACK = 8  # C = 1, for a label whose validation rows are too few to choose by.
_FEWEST_TO_CHOOSE = 10
_TOLERANCE = 1e-4  # Along the path too: a rougher solve would let the preconditioner, and so held-out rows, pick C.


@dataclass(frozen=True)
class Logistic(Probe):
    """Scikit-learn's `LogisticRegression(C)`, with a bias, on features standardised by the training rows.

    Labels are fitted independently, each on the rows where it is known; classes jointly, by softmax.

    Attributes:
        C: the inverse of the L2 penalty. None chooses it for each fit and label by the log loss on the inner split.
        class_weight: None or "balanced", as in scikit-learn.
        max_steps: a fit that needs more is reported as not converged.

    >>> import probing_jax
    >>> path = [probing_jax.Logistic(C=c) for c in (0.01, 1.0)]  # In one sweep, they share their work.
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
        (examples, width, outputs), rank = shape, min(RANK, shape.width)
        return (examples + 4 * RANK) * (width + RANK), outputs * (
            12 * examples + 16 * width + rank * (BLOCK + 5 * rank)
        )

    @classmethod
    def fit_layer(cls, probes: Sequence[Self], x: Features, fits: Fits) -> list[Fitted]:
        setup = _Setup(probes[0], x, fits)
        if penalties := [probe.C for probe in probes if probe.C is not None]:
            return setup.with_penalties(penalties)
        return [setup.choose_penalty()] * len(probes)


class _Best(NamedTuple):
    point: Point
    loss: Array
    stage: Array


class _Path(NamedTuple):
    stage: Array
    solution: Solution
    best: _Best
    walking: Array
    done: Array


class _Setup:
    """The problems of a batch, with leading axes [fits, labels]."""

    def __init__(self, probe: Logistic, x: Features, fits: Fits) -> None:
        self.probe, self.x, self.fits, self.task, self.y = probe, x, fits, fits.task, fits.y
        self.shape, self.train = fits.y.shape[:2], self._mask(fits.train)
        scale = x.scaling(self.train if self.task.missing else self.train[:, :1])
        self.scale = Scaling(scale.mean[..., None, :], scale.inverse[..., None, :])
        self.shared = spectrum(x)
        self.solvable = self._has_two_classes(self.train, 1)
        self.start = conjugate.intercept_only(self.task, self.y, self._weigh(self.train, self.train), x.shape[1])

    def with_penalties(self, penalties: Sequence[float]) -> list[Fitted]:
        """From the strongest to the weakest, each starting at the last solution."""

        def advance(start: Point, c: Array) -> tuple[Point, Fitted]:
            c = jnp.full(self.shape, c)
            solution = self._solve(self.train, c, start, self.solvable, last=True)
            return solution.point, self._fitted(solution, jnp.full_like(c, jnp.nan), c)

        rising = sorted(set(penalties))
        fitted = lax.scan(advance, self.start, jnp.array(rising, jnp.float32))[1]
        return [jax.tree.map(itemgetter(rising.index(c)), fitted) for c in penalties]

    def choose_penalty(self) -> Fitted:
        """Walks from strong penalties to weak ones on the inner split, then refits the best on all training rows.

        Past C = 1, a problem leaves the path once its loss is clearly above its best, which spares it the penalties
        that are slowest to solve. A loss that is merely flat proves nothing: while a few strong directions hide the
        concept, it stays flat for decades. The refit is the last turn of the same loop, which compiles the solver once.
        """
        grid, inner, validation = jnp.asarray(_PATH), self._mask(self.fits.inner), self._mask(self.fits.validation)
        enough = self._has_two_classes(validation, _FEWEST_TO_CHOOSE)
        validation = self._weigh(validation, self.train)

        def advance(path: _Path) -> _Path:
            refit = ~path.walking.any()
            solution = self._solve(
                jnp.where(refit, self.train, inner),
                grid[jnp.where(refit, path.best.stage, path.stage)],
                select(refit, path.best.point, path.solution.point),
                jnp.where(refit, self.solvable, path.walking),
                last=refit,
            )
            loss = mean_loss(self.task, solution.logits, self.y, validation)
            better = path.walking & (~enough | (loss < 0.999 * path.best.loss))
            best = select(better, _Best(solution.point, loss, jnp.full(self.shape, path.stage)), path.best)
            hopeful = enough & (loss < 1.1 * best.loss) & (path.stage < len(grid) - 1)
            walking = path.walking & (hopeful | (path.stage < _FALLBACK))
            return _Path(path.stage + 1, solution, best, walking, done=refit)

        zero = jnp.zeros(self.shape, jnp.int32)
        path = _Path(
            jnp.int32(0),
            Solution(self.start, jnp.zeros((*self.start.b.shape, self.x.shape[0])), zero, zero),
            _Best(self.start, jnp.full(self.shape, jnp.inf, jnp.float32), zero + _FALLBACK),
            walking=self._has_two_classes(inner, 1),
            done=jnp.array(False),
        )
        path = lax.while_loop(lambda path: ~path.done, advance, path)
        loss = jnp.where(jnp.isfinite(path.best.loss), path.best.loss, jnp.nan)
        return self._fitted(path.solution, loss, grid[path.best.stage])

    def _mask(self, rows: Array) -> Array:
        return row_mask(rows, self.x.shape[0])[:, None] * known(self.y)

    def _has_two_classes(self, mask: Array, examples_each: int) -> Array:
        return ((one_hot(self.task, self.y) * mask[..., None, :]).sum(-1) >= examples_each).sum(-1) > 1

    def _weigh(self, mask: Array, counted: Array) -> Array:
        return mask * balanced_weights(self.task, self.y, counted) if self.probe.class_weight else mask

    def _solve(self, mask: Array, c: Array, start: Point, wanted: Array, last: Array | bool) -> Solution:
        count = jnp.maximum(mask.sum(-1), 1)
        problems = Problems(self.y, self._weigh(mask, mask) / count[..., None], self.scale, 1 / (c * count))
        return conjugate.solve(
            self.task,
            self.x,
            self.shared,
            problems,
            start,
            wanted=wanted,
            tolerance=_TOLERANCE,
            max_steps=self.probe.max_steps,
            sharpen_at=jnp.where(last, 9, 27),  # It costs ten steps, which a stage of the path seldom wins back.
        )

    def _fitted(self, solution: Solution, inner_loss: Array, c: Array) -> Fitted:
        w, b = conjugate.unscale(solution.point, self.scale)
        shape = (len(c), self.task.outputs)
        weights = {"kernel": w.reshape(*shape, -1).swapaxes(1, 2), "bias": b.reshape(shape)}
        return Fitted(weights, solution.ended, solution.steps, inner_loss, c)
