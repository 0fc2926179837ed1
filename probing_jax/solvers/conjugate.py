"""Preconditioned conjugate gradients for many penalised logistic regressions on one `x`.

Each problem minimises, over weights w on its own preprocessed rows z and an unpenalised bias b,

    sum_i weight_i loss(w . z_i + b, y_i) + strength / 2 |w|^2.

A step costs two products with `x`, for all problems together; the line search works on the logits alone.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from probing_jax.solvers.endings import Ending
from probing_jax.solvers.features import Features, Scaling
from probing_jax.solvers.fits import Task
from probing_jax.solvers.losses import one_hot
from probing_jax.solvers.ops import select
from probing_jax.solvers.preconditioner import Spectrum, precondition, recentre, sharpen

MANY_CLASSES = 16
_LINE_SEARCH_STEPS = 40
_NEARLY = 10  # Tolerances. From there, the last steps mostly cost less than sharpening would.


class Problems(NamedTuple):
    """The leading axes, written `...`, are the same for every field, or of length one."""

    y: Array  # [..., examples]
    weight: Array  # [..., examples], zero outside the training rows
    scale: Scaling  # [..., 1, width]
    shrink: Array  # [..., examples], as in `Preprocessing`
    strength: Array  # [...]

    def logits(self, x: Features, point: "Point") -> Array:
        """[..., classes, examples]. The preprocessing goes into the weights, so that all problems share `x`."""
        w = point.w * self.scale.inverse
        raw = x.project(w.reshape(-1, x.shape[1])).reshape(*point.b.shape, -1)
        centred = raw - (w * self.scale.mean).sum(-1, keepdims=True)
        return centred * self.shrink[..., None, :] + point.b[..., None]

    def loss_gradient(self, x: Features, residual: Array) -> "Point":
        """Without the penalty, from the `residuals` [..., classes, examples]."""
        weight = self.weight * self.shrink
        shrunk = residual * weight[..., None, :]
        raw = x.accumulate(shrunk.reshape(-1, x.shape[0])).reshape(*residual.shape[:-1], -1)
        centred = raw - _over_examples(residual, weight)[..., None] * self.scale.mean
        return Point(centred * self.scale.inverse, _over_examples(residual, self.weight))


class Point(NamedTuple):
    w: Array  # [..., classes, width]
    b: Array  # [..., classes]


class Solution(NamedTuple):
    point: Point
    logits: Array  # [..., classes, examples], for held-out rows too
    ended: Array
    steps: Array


def intercept_only(task: Task, y: Array, weight: Array, width: int) -> Point:
    """The optimum under an infinite penalty, as a start."""
    counts = (one_hot(task, y) * weight[..., None, :]).sum(-1)
    logs = jnp.log(jnp.maximum(counts, 1e-12))
    # Classes keep their common shift, so starting without one gives scikit-learn's logits.
    b = (
        logs - logs.mean(-1, keepdims=True, where=counts > 0)
        if task.kind == "multiclass"
        else logs[..., 1:] - logs[..., :1]
    )
    return Point(jnp.zeros((*b.shape, width), b.dtype), b)


def unscale(point: Point, scale: Scaling) -> Point:
    """The same probe on the features as they are stored."""
    w = point.w * scale.inverse
    return Point(w, point.b - (w * scale.mean).sum(-1))


def solve(
    task: Task,
    x: Features,
    shared: Spectrum,
    problems: Problems,
    start: Point,
    *,
    wanted: Array,
    tolerance: Array | float,
    max_steps: int,
    sharpen_at: Array | int,
) -> Solution:
    """Solves the `wanted` problems until a Newton step would move their logits by about `tolerance`.

    A problem that has converged or gone non-finite stands still, so no answer depends on the rest of the batch.
    The preconditioner is sharpened after `sharpen_at` steps, and again each time their number has tripled; up
    to half as many steps later where all problems have nearly converged.

    Args:
        task: binary or multiclass.
        x: the layer, [examples, width].
        shared: the preconditioner's view of it.
        problems: their labels, weights, preprocessing and penalties, with leading axes `...`.
        start: weights [..., classes, width] on the preprocessed rows, and biases [..., classes].
        wanted: [...]; the others stay at their start.
        tolerance: in logits.
        max_steps: a problem that needs more ends as `OUT_OF_STEPS`.
        sharpen_at: the steps before the preconditioner first uses each problem's own curvature.

    Returns:
        The optima, their logits [..., classes, examples], and each problem's `Ending` and steps [...].
    """
    strength = problems.strength[..., None, None]
    total = jnp.maximum(problems.weight.sum(-1), 1e-30)

    def curvatures(state: _DescentState) -> Array:
        return jnp.abs(state.residual) * (1 - jnp.abs(state.residual))

    def step(state: _DescentState) -> _DescentState:
        gradient = problems.loss_gradient(x, state.residual)
        gradient = gradient._replace(w=gradient.w + strength * state.point.w)

        curvature = jnp.maximum(_over_examples(curvatures(state), problems.weight).mean(-1), 1e-12 * total)
        descent = _descent(shared, gradient, curvature, problems.strength, state)
        decrement = _dot(gradient, descent)
        # The decrement understates the error by up to the condition number, which goes with the square of the steps.
        doubt = jnp.clip(jnp.square(state.steps.astype(jnp.float32) / 40), 1, 200)
        error = doubt * jnp.abs(decrement) / (tolerance**2 * curvature)  # Squared, in tolerances.
        converged = jnp.where(state.active, error <= 1, state.converged)
        active = state.active & ~converged & (decrement > 0) & (state.steps < max_steps) & (state.lost < 3)

        # Polak-Ribiere, which tolerates a changing preconditioner; restarted when it would not lead downhill.
        beta = jnp.maximum((decrement - _dot(state.gradient, descent)) / state.decrement, 0)
        beta = jnp.where(beta * _dot(gradient, state.direction) < decrement / 2, beta, 0)
        direction = _move(jax.tree.map(jnp.negative, descent), beta, state.direction)
        direction = select(active, direction, jax.tree.map(jnp.zeros_like, direction))

        change = lax.optimization_barrier(problems.logits(x, direction))  # Or each of its readers transposes it anew.
        line = Line(
            state.logits,
            change,
            slope=_dot(gradient, direction),
            penalty_slope=(strength * state.point.w * direction.w).sum((-2, -1)),
            penalty_curvature=(strength * jnp.square(direction.w)).sum((-2, -1)),
        )
        length, residual, lost = line_search(task, problems.y, problems.weight, line, state.residual, active)
        return state._replace(
            point=_move(state.point, length, direction),
            logits=state.logits + length[..., None, None] * change,
            residual=residual,
            gradient=gradient,
            direction=direction,
            decrement=decrement,
            active=active,
            converged=converged,
            nearly=(~active | (error <= _NEARLY**2)).all(),
            steps=state.steps + active.astype(jnp.int32),
            lost=state.lost + lost.astype(jnp.int32),
        )

    def phase(carry: tuple[_DescentState, Array]) -> tuple[_DescentState, Array]:
        state, until = carry

        def goes_on(state: _DescentState) -> Array:
            return state.active.any() & (state.steps.max() < until + state.nearly * (until // 2))

        state = lax.while_loop(goes_on, step, state)
        penalty, on = (jnp.broadcast_to(a[..., None], start.b.shape).ravel() for a in (problems.strength, state.active))
        rows = (problems.weight[..., None, :] * curvatures(state)).reshape(-1, x.shape[0])
        rough = partial(recentre, shared, rows, penalty)
        sharp = partial(sharpen, shared, rows, penalty, on)
        inverses = lax.cond(until < 27, rough, sharp) if task.classes >= MANY_CLASSES else sharp()
        return state._replace(direction=zero, sharp=jnp.array(True), inverses=inverses), 3 * until

    logits = problems.logits(x, start)
    zero = jax.tree.map(jnp.zeros_like, start)
    state = _DescentState(
        start,
        logits,
        residuals(task, logits, problems.y),
        gradient=zero,
        direction=zero,
        decrement=jnp.ones(wanted.shape, jnp.float32),
        active=wanted,
        converged=jnp.zeros_like(wanted),
        nearly=jnp.array(False),
        steps=jnp.zeros(wanted.shape, jnp.int32),
        lost=jnp.zeros(wanted.shape, jnp.int32),
        sharp=jnp.array(False),
        inverses=jnp.zeros((start.b.size, len(shared.values), len(shared.values)), jnp.float32),
    )
    state = lax.while_loop(lambda carry: carry[0].active.any(), phase, (state, jnp.int32(sharpen_at)))[0]
    ended = jnp.select(
        [state.converged, state.steps >= max_steps], [Ending.CONVERGED, Ending.OUT_OF_STEPS], Ending.STALLED
    )
    return Solution(state.point, state.logits, ended, state.steps)


class _DescentState(NamedTuple):
    point: Point
    logits: Array
    residual: Array
    gradient: Point
    direction: Point
    decrement: Array
    active: Array
    converged: Array
    nearly: Array  # Whether all problems are within `_NEARLY` tolerances.
    steps: Array
    lost: Array  # Line searches that found no step, since rounding outweighs the gradient.
    sharp: Array
    inverses: Array


class Line(NamedTuple):
    """The objective at `logits + length * change`, which are [..., classes, examples]. The other fields are [...]."""

    logits: Array
    change: Array
    slope: Array  # Of the whole objective, at the start.
    penalty_slope: Array
    penalty_curvature: Array


def _dot(a: Point, b: Point) -> Array:
    return (a.w * b.w).sum((-2, -1)) + (a.b * b.b).sum(-1)


def _over_examples(values: Array, weight: Array) -> Array:
    """The weighted sums [..., classes]. As a product, it takes a CPU a quarter of the time of `sum`."""
    return (values @ weight[..., None])[..., 0]


def _over_classes(values: Array) -> Array:
    """The sums [..., examples], likewise."""
    if values.shape[-2] < MANY_CLASSES:
        return values.sum(-2)
    return (jnp.ones((*values.shape[:-2], 1, values.shape[-2]), values.dtype) @ values)[..., 0, :]


def _move(point: Point, length: Array, direction: Point) -> Point:
    return Point(point.w + length[..., None, None] * direction.w, point.b + length[..., None] * direction.b)


def _descent(shared: Spectrum, gradient: Point, curvature: Array, strength: Array, state: _DescentState) -> Point:
    """Classes are preconditioned as problems of their own. Their common shift changes nothing, and is left out."""
    curvature, strength = (jnp.broadcast_to(a[..., None], gradient.b.shape).ravel() for a in (curvature, strength))
    flat = gradient.w.reshape(gradient.b.size, -1), gradient.b.ravel()
    w, b = precondition(shared, *flat, curvature, strength, state.sharp, state.inverses)
    w, b = w.reshape(gradient.w.shape), b.reshape(gradient.b.shape)
    return Point(w, b) if b.shape[-1] == 1 else Point(w - w.mean(-2, keepdims=True), b - b.mean(-1, keepdims=True))


def residuals(task: Task, logits: Array, y: Array) -> Array:
    """p - y, without subtracting from one: on separable data the digits that this would lose are all there is."""
    if task.kind == "binary":
        sign = jnp.where(y == 1, -1.0, 1.0).astype(logits.dtype)[..., None, :]
        return sign * jax.nn.sigmoid(sign * logits)
    truth = one_hot(task, y) > 0
    top = logits.max(-2, keepdims=True)
    others = jnp.where(truth, 0, jnp.exp(logits - top))
    rest = _over_classes(others)[..., None, :]
    own = jnp.exp(jnp.take_along_axis(logits, _classes(y, logits), axis=-2, mode="promise_in_bounds") - top)
    return jnp.where(truth, -rest, others) * (1 / (rest + own))


def _classes(y: Array, logits: Array) -> Array:
    """Each example's class, as an index into its logits."""
    return jnp.broadcast_to(jnp.nan_to_num(y).astype(jnp.int32)[..., None, :], logits[..., :1, :].shape)


def line_search(task: Task, y: Array, weight: Array, line: Line, residual: Array, active: Array) -> tuple[Array, ...]:
    """Newton's method on the step length, bisecting where it would leave the bracket. One pass is usually enough.

    Args:
        task: binary or multiclass.
        y, weight: [..., examples], as in `Problems`.
        line: the objective along a direction.
        residual: [..., classes, examples], the `residuals` at its start.
        active: [...]; the others take no step.

    Returns:
        The lengths [...], the residuals there, and which searches found no step [...].
    """
    change = line.change
    if task.kind == "multiclass":
        change -= jnp.take_along_axis(change, _classes(y, change), axis=-2, mode="promise_in_bounds")

    def refine(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, searching, length, low, high, slope, residual = state
        pull = residual * change
        bend = _over_classes(jnp.abs(pull * change)) - jnp.square(_over_classes(pull))
        curvature = (weight * bend).sum(-1) + line.penalty_curvature
        newton = length - slope / jnp.maximum(curvature, 1e-6 * jnp.abs(line.slope))
        length = jnp.where(searching, jnp.where((low < newton) & (newton < high), newton, (low + high) / 2), length)
        residual = residuals(task, line.logits + length[..., None, None] * line.change, y)
        slope = (weight * _over_classes(residual * change)).sum(-1)
        slope += line.penalty_slope + length * line.penalty_curvature
        searching &= jnp.abs(slope) > 0.1 * jnp.abs(line.slope)
        low, high = jnp.where(slope < 0, length, low), jnp.where(slope < 0, high, length)
        return count + 1, searching, length, low, high, slope, residual

    zero = jnp.zeros_like(line.slope)
    state: tuple[Array, ...] = (jnp.int32(0), active, zero, zero, zero + 1e7, line.slope, residual)
    state = lax.while_loop(lambda state: state[1].any() & (state[0] < _LINE_SEARCH_STEPS), refine, state)
    return state[2], state[-1], state[1]
