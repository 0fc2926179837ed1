"""Many logistic regressions with an L1 penalty on one `x`, by L-BFGS within an orthant.

Each problem minimises, over weights w on its own preprocessed rows z and an unpenalised bias b,

    sum_i weight_i loss(w . z_i + b, y_i) + strength (l1_ratio |w|_1 + (1 - l1_ratio) / 2 |w|^2).

While no weight changes its sign, this is smooth. So a step is a quasi-Newton step in the weights that are free to move,
and one that would cross zero stops there exactly. A step costs two products with `x`, for all problems together. After
Andrew and Gao, "Scalable Training of L1-Regularized Log-Linear Models".
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from probing_jax.solvers import conjugate
from probing_jax.solvers.conjugate import Point, Solution
from probing_jax.solvers.endings import Ending
from probing_jax.solvers.features import Features
from probing_jax.solvers.fits import Fits
from probing_jax.solvers.losses import example_loss
from probing_jax.solvers.ops import select
from probing_jax.solvers.penalties import Masks, Regressions

MEMORY = 10
# The slope that may be left, as a share of the penalty's.
_TOLERANCE, _SEARCH_TOLERANCE = 1e-3, 3e-2


class _Seen(NamedTuple):
    """Vectors are [..., classes * (width + 1)], with each class's bias after its weights."""

    point: Array
    value: Array
    gradient: Array  # Of all but the L1 term.
    rounding: Array  # A slope below this is noise.


class _OrthantState(NamedTuple):
    at: _Seen
    moves: Array  # [MEMORY, ...], the latest first
    changes: Array  # Of the gradient, in those moves.
    length: Array
    steps: Array
    active: Array
    converged: Array


class ElasticNets(Regressions):
    """`Regressions` in which the share `l1_ratio` of the penalty is L1. The other arguments and shapes are theirs."""

    def __init__(self, x: Features, fits: Fits, balanced: bool, max_steps: int, scaling: str, l1_ratio: float) -> None:
        super().__init__(x, fits, balanced, max_steps, scaling)
        self.l1_ratio = l1_ratio

    def solve(
        self, mask: Masks, c: Array, start: Point, wanted: Array, last: Array | bool, rough: float = 0
    ) -> Solution:
        """Minimises this file's objective. The arguments are those of `Regressions.solve`, but `rough` is unused."""
        problems = self.problems(mask, c)
        enough = jnp.where(last, _TOLERANCE, _SEARCH_TOLERANCE) * jnp.minimum(problems.strength, 1e-2)

        def flat(w: Array, b: Array) -> Array:
            return jnp.concatenate([w, b[..., None]], axis=-1).reshape(*wanted.shape, -1)

        def unflat(vector: Array) -> Point:
            each = vector.reshape(*start.b.shape, -1)
            return Point(each[..., :-1], each[..., -1])

        def logits_of(vector: Array) -> Array:
            return problems.logits(self.x, unflat(vector))

        penalty = problems.strength[..., None] * flat(jnp.ones_like(start.w), jnp.zeros_like(start.b))
        l1 = self.l1_ratio * penalty
        l2 = (1 - self.l1_ratio) * penalty

        def look(vector: Array) -> _Seen:
            logits = lax.optimization_barrier(logits_of(vector))
            value = (problems.weight * example_loss(self.task, logits, self.y)).sum(-1)
            value += (l1 * jnp.abs(vector) + l2 / 2 * jnp.square(vector)).sum(-1)
            residual = conjugate.residuals(self.task, logits, self.y)
            gradient = flat(*problems.loss_gradient(self.x, residual)) + l2 * vector
            rounding = 2e-6 * (problems.weight[..., None, :] * jnp.abs(residual)).sum(-1).max(-1)
            return _Seen(vector, value, gradient, rounding)

        def step(state: _OrthantState) -> _OrthantState:
            w, g = state.at.point, state.at.gradient
            slope = jnp.where(w == 0, g - jnp.clip(g, -l1, l1), g + l1 * jnp.sign(w))
            converged = jnp.abs(slope).max(-1) <= enough + state.at.rounding
            active = state.active & ~converged & (state.steps < self.max_steps) & (state.length > 1e-10)
            sign = jnp.sign(jnp.where(w == 0, -slope, w))
            free = jnp.abs(sign)[None]
            trial = w - state.length[..., None] * _newton(slope, state.moves * free, state.changes * free)
            new = look(jnp.where((trial * sign > 0) | (l1 == 0), trial, 0))
            move, change = new.point - w, new.gradient - g
            # Near the optimum, float32 cannot see the loss fall. The slopes at both ends of the step still can.
            fall = -(slope * move).sum(-1)
            bend = (change * move).sum(-1)
            taken = active & (fall > 0.6 * bend) & (new.value <= 1.001 * state.at.value)
            moves, changes = (
                jnp.where(taken[None, ..., None], jnp.concatenate([latest[None], old[:-1]]), old)
                for latest, old in ((move, state.moves), (change, state.changes))
            )
            length = jnp.where(taken, 1, state.length * jnp.clip(fall / bend, 0.1, 0.5))
            steps = state.steps + active.astype(jnp.int32)
            return _OrthantState(select(taken, new, state.at), moves, changes, length, steps, active, converged)

        at = look(flat(*start))
        zero = jnp.zeros(wanted.shape, jnp.int32)
        none = jnp.zeros((MEMORY, *at.point.shape), jnp.float32)
        state = _OrthantState(at, none, none, jnp.ones_like(at.value), zero, wanted, wanted)
        state = lax.while_loop(lambda state: state.active.any(), step, state)
        endings = [Ending.CONVERGED, Ending.OUT_OF_STEPS]
        ended = jnp.select([state.converged, state.steps >= self.max_steps], endings, Ending.STALLED)
        return Solution(unflat(state.at.point), logits_of(state.at.point), ended, state.steps)


def _newton(slope: Array, moves: Array, changes: Array) -> Array:
    """The two loops of L-BFGS. A pair that shows no curvature in the weights that are now free is passed over."""

    def dot(a: Array, b: Array) -> Array:
        return (a * b).sum(-1, keepdims=True)

    def down(rest: Array, pair: tuple[Array, ...]) -> tuple[Array, Array]:
        move, change, inverse = pair
        share = inverse * dot(move, rest)
        return rest - share * change, share

    def up(step: Array, pair: tuple[Array, ...]) -> tuple[Array, None]:
        move, change, inverse, share = pair
        return step + move * (share - inverse * dot(change, step)), None

    bends, sizes = dot(moves, changes), dot(changes, changes)
    sound = bends > 1e-3 * jnp.sqrt(sizes) * jnp.sqrt(dot(moves, moves))
    pairs = moves, changes, jnp.where(sound, 1 / bends, 0)
    rest, shares = lax.scan(down, slope, pairs)
    scale = jnp.where(sound.any(0), jnp.mean(bends / sizes, 0, where=sound), 0.1 * lax.rsqrt(dot(slope, slope) + 1e-30))
    return lax.scan(up, scale * rest, (*pairs, shares), reverse=True)[0]
