"""Logistic regression, solved to its optimum."""

from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Real
from operator import itemgetter
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from probing_jax.probes.base import Cost, Probe, Shape, Traits
from probing_jax.solvers import conjugate, penalties
from probing_jax.solvers.conjugate import Point, Solution
from probing_jax.solvers.elastic_net import MEMORY, ElasticNets
from probing_jax.solvers.features import Features
from probing_jax.solvers.fits import Fits, Fitted
from probing_jax.solvers.penalties import Regressions
from probing_jax.solvers.preconditioner import BLOCK, RANK, SAMPLE, SMALL

_SEARCHES = {"halves": penalties.search_halves, "split": penalties.search_split}


@dataclass(frozen=True)
class Logistic(Probe):
    """Scikit-learn's `LogisticRegression(C)`, with a bias, after the preprocessing that `scaling` names.

    It minimises `C * (the sum of the rows' log losses) + (1 - l1_ratio) |w|^2 / 2 + l1_ratio |w|_1`. Labels are fitted
    independently, each on the rows where it is known; classes jointly, by softmax.

    Attributes:
        C: the inverse of the penalty. None chooses it for each fit and label, from its training rows.
        class_weight: None or "balanced", as in scikit-learn.
        max_steps: a fit that needs more is reported as not converged.
        search: how C is chosen. With "halves", each half of the training rows ranks the other; "split" goes by the
            log loss on the inner split.
        l1_ratio: the share of the penalty that is L1, which sets weights to exactly zero. The rest is L2.

    >>> import probing_jax
    >>> path = [probing_jax.Logistic(C=c) for c in (0.01, 1.0)]  # In one sweep, they share their work.
    """

    kind = "logistic"
    tasks = ("binary", "multiclass")

    C: float | None = None
    _: KW_ONLY
    class_weight: str | None = None
    max_steps: int = 5000
    search: str = "halves"
    l1_ratio: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_between("C", 0)
        self._require_choice("class_weight", None, "balanced")
        self._require_count("max_steps", 1)
        self._require_choice("search", *_SEARCHES)
        self._require("l1_ratio", isinstance(self.l1_ratio, Real) and 0 <= self.l1_ratio <= 1, "from 0 to 1")

    @property
    def traits(self) -> Traits:
        searches = self.C is None
        return Traits(validation=searches, halves=searches and self.search == "halves", sparse=self.l1_ratio > 0)

    @property
    def shares_work(self) -> Hashable:
        return self if self.C is None else replace(self, C=1.0)

    def cost(self, shape: Shape) -> Cost:
        examples, width, outputs = shape
        problems = outputs * (2 if self.traits.halves else 1)
        alone = outputs >= 32  # The products are wide enough, and the logits of several fits leave the cache.
        if self.l1_ratio:
            return Cost(0, problems * (12 * examples + 8 * MEMORY * width), alone)
        rank = min(RANK, width)
        rows = shape.block or examples
        spectrum = (2 * min(rows, SAMPLE) + 4 * rank) * width + 2 * rows * rank
        hessian = rank * (5 * rank + (examples if shape.whole and examples * rank <= SMALL else BLOCK))
        return Cost(spectrum, problems * (12 * examples + 16 * width + hessian), alone)

    @classmethod
    def fit_layer(cls, probes: Sequence[Self], x: Features, fits: Fits) -> list[Fitted]:
        first = probes[0]
        given = x, fits, first.class_weight == "balanced", first.max_steps, first.scaling
        regressions = ElasticNets(*given, first.l1_ratio) if first.l1_ratio else Regressions(*given)

        def fitted(solution: Solution, c: Array, inner_loss: Array) -> Fitted:
            w, b = conjugate.unscale(solution.point, regressions.scale)
            shape = (len(fits.y), fits.task.outputs)
            weights = {"kernel": w.reshape(*shape, -1).swapaxes(1, 2), "bias": b.reshape(shape)}
            return Fitted(weights, solution.ended[:, 0], solution.steps[:, 0], inner_loss[:, 0], c[:, 0])

        if first.C is None:
            solution, c, inner_loss = _SEARCHES[first.search](regressions)
            logits = solution.logits.reshape(len(fits.y), fits.task.outputs, -1).swapaxes(1, 2)
            inner = {"logits": jnp.take_along_axis(logits, fits.validation[..., None], axis=1, mode="clip")}
            return [fitted(solution, c, inner_loss)._replace(inner=inner)] * len(probes)

        def advance(start: Point, c: Array) -> tuple[Point, Fitted]:
            c = jnp.full(regressions.solvable.shape, c)
            solution = regressions.solve(regressions.train, c, start, regressions.solvable, last=True)
            return solution.point, fitted(solution, c, jnp.full_like(c, jnp.nan))

        rising = sorted({probe.C for probe in probes if probe.C})  # Each starts at the last solution.
        path = lax.scan(advance, regressions.start, jnp.array(rising, jnp.float32))[1]
        return [jax.tree.map(itemgetter(rising.index(probe.C or 0)), path) for probe in probes]
