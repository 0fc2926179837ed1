"""Logistic regression on a few rows, solved in the space that they span.

The optimum is a combination of the training rows (the representer theorem). With fewer rows than features, the unknowns
are therefore one coefficient for each row and class, and a step costs one product with the rows' Gram matrix.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from probing_jax.solvers.conjugate import Line, Point, intercept_only, line_search, residuals
from probing_jax.solvers.endings import Ending
from probing_jax.solvers.fits import Task

_TOLERANCE = 1e-2  # A bound on the error of the weights, as a share of their norm.
_DIRECTIONS = 64  # About as many share the variance of activations.


class _Vector(NamedTuple):
    w: Float[Array, "classes unknowns"]
    scores: Float[Array, "classes rows"]  # What `w` adds to the logits.
    b: Float[Array, " classes"]

    def plus(self, length: Array, other: "_Vector") -> "_Vector":
        return jax.tree.map(lambda ours, theirs: ours + length * theirs, self, other)


class _State(NamedTuple):
    point: _Vector
    residual: Float[Array, "classes rows"]
    descent: _Vector
    direction: _Vector
    decrement: Array
    ended: Array
    steps: Array


def solve(
    task: Task,
    z: Float[Array, "rows width"],
    y: Float[Array, " rows"],
    weight: Float[Array, " rows"],
    c: Array,
    max_steps: int,
) -> tuple[Point, Array, Array]:
    """Minimises `sum_i weight_i loss(w . z_i + b, y_i) + |w|^2 / (2 c)` by conjugate gradients.

    Args:
        task: binary or multiclass, with one label.
        z: the centred training rows.
        y: their classes.
        weight: zero for padding.
        c: the inverse of the penalty.
        max_steps: a fit that needs more ends as `OUT_OF_STEPS`.

    Returns:
        The weights [classes, width] and biases [classes], the `Ending`, and the number of steps.
    """
    rows, width = z.shape
    dual = rows <= width  # More rows span all of the features.
    to_scores = z @ z.T if dual else lax.optimization_barrier(z.T)
    spread = weight @ jnp.square(z).sum(1) / weight.sum()

    def dot(first: _Vector, second: _Vector) -> Float[Array, " classes"]:
        """Of the weights that they stand for."""
        return (first.w * (second.scores if dual else second.w)).sum(1)

    def descent_at(state: _State) -> tuple[_Vector, Array]:
        """The preconditioned gradient; and the gradient's squared norm, with each bias at its optimum.

        A class's loss curves only at the few rows near its boundary. About their mean, its weights and its bias are
        independent, and its weights are scaled by that curvature. This halves the steps, and takes no further product.
        """
        bend = jnp.abs(state.residual) * (1 - jnp.abs(state.residual)) * weight[None]
        curvature = bend.sum(1) + 1e-6 / (c * spread + 1)
        bias_step = state.residual @ weight / curvature
        pull = state.residual * weight[None] - bend * bias_step[:, None]
        w = (pull if dual else pull @ z) + state.point.w / c
        scores = w @ to_scores
        gradient = _Vector(w, scores, -(bend * scores).sum(1) / curvature)
        squares = dot(gradient, gradient).sum() + curvature @ jnp.square(bias_step) / c

        scale = c / (1 + c * curvature * spread / _DIRECTIONS)
        descent = _Vector(scale[:, None] * w, scale[:, None] * scores, scale * gradient.b + bias_step)
        if task.kind == "multiclass":  # A shift of all classes changes nothing.
            descent = jax.tree.map(lambda a: a - (jnp.ones(len(a), a.dtype) @ a / len(a))[None], descent)
        return descent, squares

    def step(state: _State) -> _State:
        point = state.point
        descent, squares = descent_at(state)

        def slope(along: _Vector) -> Array:
            return ((state.residual * (along.scores + along.b[:, None])) @ weight + dot(point, along) / c).sum()

        # Polak-Ribiere, restarted when it would not lead downhill.
        decrement, onwards = slope(descent), slope(state.direction)
        beta = jnp.maximum((decrement - slope(state.descent)) / state.decrement, 0)
        beta = jnp.where(beta * onwards < decrement / 2, beta, 0)
        direction = jax.tree.map(jnp.negative, descent).plus(beta, state.direction)

        # The objective is strongly convex, so no weight is further from the optimum than `c` times the gradient.
        converged = (c * c * squares <= _TOLERANCE**2 * dot(point, point).sum()) | (spread == 0)
        line = Line(
            point.scores + point.b[:, None],
            direction.scores + direction.b[:, None],
            slope=beta * onwards - decrement,
            penalty_slope=dot(point, direction).sum() / c,
            penalty_curvature=dot(direction, direction).sum() / c,
        )
        length, residual, lost = line_search(task, y, weight, line, state.residual, ~converged)
        steps = state.steps + ~converged
        ended = jnp.select(
            [converged, lost | ~jnp.isfinite(length), steps >= max_steps],
            [Ending.CONVERGED, Ending.STALLED, Ending.OUT_OF_STEPS],
        )
        return _State(point.plus(length, direction), residual, descent, direction, decrement, ended, steps)

    w, b = intercept_only(task, y, weight, min(rows, width))
    start = _Vector(w, jnp.zeros((len(b), rows), jnp.float32), b)
    zero = start._replace(b=jnp.zeros_like(b))
    residual = residuals(task, start.scores + b[:, None], y)
    state = _State(start, residual, zero, zero, jnp.float32(1), jnp.int32(0), jnp.int32(0))
    state = lax.while_loop(lambda state: state.ended == 0, step, state)
    return Point(state.point.w @ z if dual else state.point.w, state.point.b), state.ended, state.steps
