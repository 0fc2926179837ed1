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

    def dot(first: _Vector, second: _Vector) -> Array:
        """Of the weights that they stand for."""
        return jnp.vdot(first.w, second.scores if dual else second.w)

    def step(state: _State) -> _State:
        point = state.point
        pull = state.residual * weight[None]
        w = (pull if dual else pull @ z) + point.w / c
        bias_slope = state.residual @ weight

        # The bias is scaled to curve about as much as a principal component does.
        curvature = (jnp.abs(state.residual) @ weight).mean() / 2
        descent = _Vector(w, w @ to_scores, bias_slope * (1 / (c * curvature + 1e-12) + spread / 16))

        def slope(along: _Vector) -> Array:
            return dot(along, descent) + bias_slope @ along.b

        # Polak-Ribiere, restarted when it would not lead downhill.
        decrement = slope(descent)
        beta = jnp.maximum((decrement - slope(state.descent)) / state.decrement, 0)
        beta = jnp.where(beta * slope(state.direction) < decrement / 2, beta, 0)
        direction = jax.tree.map(jnp.negative, descent).plus(beta, state.direction)

        # The objective is strongly convex, so no weight is further from the optimum than `c` times the gradient.
        converged = c * c * decrement <= _TOLERANCE**2 * dot(point, point)
        line = Line(
            point.scores + point.b[:, None],
            direction.scores + direction.b[:, None],
            slope=slope(direction),
            penalty_slope=dot(point, direction) / c,
            penalty_curvature=dot(direction, direction) / c,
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
