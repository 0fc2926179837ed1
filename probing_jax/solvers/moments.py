"""The second moments of one set of training rows, gathered once for every closed-form probe, label and penalty."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from probing_jax.backend.linalg import GRAM_ROUNDING, gram_matrix, shifted_solver
from probing_jax.solvers.blocks import Selected
from probing_jax.solvers.features import Dense, Features, Scaling
from probing_jax.solvers.ops import column_sums
from probing_jax.solvers.preprocessing import Preprocessing

# Of a ridge fit's scores, relative to their size. The second is enough to compare penalties.
TOLERANCE, SEARCH_TOLERANCE = 2e-5, 5e-3
_FAILED = 1e-2
_MAX_STEPS = 1000
_LEAST_PENALTY = 1e-12  # As a share of the Gram matrix's trace. A weaker one would fit the rounding of float32 rows.


class Moments(NamedTuple):
    """The rows, and a solver for X'X or XX', whichever is smaller. The compiler drops whatever no probe reads."""

    features: Features  # Preprocessed and centred; zero where `mask` is.
    mask: Float[Array, " rows"]
    scale: Scaling
    mean: Float[Array, " width"]  # What centring took from the preprocessed rows.
    squares: Array  # The sum of the squares of `features`.
    inverse: Callable[[Array, Array], Array]  # The `shifted_solver` of the Gram matrix of these rows, or of most.
    tolerance: float = TOLERANCE

    @property
    def x(self) -> Array:
        """All rows as an array. A probe that reads `features` instead also works on a layer beyond memory."""
        return self.features.take()

    def ridge(self, targets: Float[Array, "rows outputs"], alpha: Array) -> Float[Array, "width outputs"]:
        """The w that minimises |X w - targets|^2 + alpha |w|^2, for centred targets. NaN if it cannot be found.

        A Gram matrix squares the rows' condition number, and in float32 knows nothing of their faint directions. So
        it only preconditions conjugate gradients on the rows themselves. On most layers, one or two steps are enough.

        Args:
            targets: [rows, outputs], zero off the mask.
            alpha: a scalar.

        Returns:
            w, [width, outputs].
        """
        alpha = jnp.maximum(alpha, _LEAST_PENALTY * self.squares)
        precondition = partial(self.inverse, alpha)
        start = jnp.zeros((self.features.shape[1], targets.shape[1]), jnp.float32)

        if self.features.shape[0] >= self.features.shape[1]:
            # The preconditioner understates an error in the directions that it cannot resolve.
            doubt = jnp.minimum(1 + GRAM_ROUNDING * self.squares / alpha, 100)

            def primal(w: Array) -> tuple[Array, Array]:
                return self.features.total(lambda x: Dense(x).accumulate(Dense(x).project(w.T))).T + alpha * w, w

            right = self.features.accumulate(targets.T).T
            return _conjugate_gradients(primal, precondition, right, start, self.tolerance**2 / doubt, dual=False)

        def dual(coefficients: Array) -> tuple[Array, Array]:
            w = (coefficients.T @ self.x).T
            return self.x @ w + alpha * coefficients, w

        return _conjugate_gradients(dual, precondition, targets, start, self.tolerance**2, dual=True)


def moments(
    x: Features,
    rows: Int[Array, " rows"],
    mask: Float[Array, " rows"],
    preprocessing: Preprocessing,
    most: Moments | None = None,
) -> Moments:
    """Preprocesses and centres some rows of a layer, and factorises their Gram matrix.

    Args:
        x: the layer, [examples, width].
        rows: a padded list of its rows.
        mask: one for those of the list that count, and zero for the others and the padding.
        preprocessing: of the layer, for one fit.
        most: the moments of most of these rows. Where there are plenty, their factorisation serves for all.
    """
    scale = preprocessing.scale
    shrink = jnp.take(preprocessing.shrink, rows, mode="clip") * mask
    shares = shrink / jnp.maximum(mask.sum(), 1)
    mean = (Selected(x, rows).accumulate(shares[None])[0] - shares.sum() * scale.mean) * scale.inverse
    x = x.select(rows)
    wide = x.shape[0] < x.shape[1]
    if wide:  # The rows then take less room than X'X would.
        x = Dense(x.take())
    x = x.mapped(lambda x, shrink, mask: scale(x) * shrink[:, None] - mask[:, None] * mean[None], shrink, mask)
    squares = x.total(lambda x: column_sums(jnp.square(x)).sum())
    if most is not None and most.features.shape[0] >= 2 * x.shape[1]:
        # Fewer rows have the smaller Gram matrix, so a solve overstates its error, and never stops early.
        return Moments(x, mask, scale, mean, squares, most.inverse)
    return Moments(
        x, mask, scale, mean, squares, shifted_solver(x.total(lambda x: x @ x.T if wide else gram_matrix(x)))
    )


class _RidgeState(NamedTuple):
    steps: Array
    weights: Array
    residual: Array
    direction: Array
    energy: Array  # The residual times its preconditioned self.
    error: Array


def _conjugate_gradients(
    multiply: Callable[[Array], tuple[Array, Array]],
    precondition: Callable[[Array], Array],
    right: Float[Array, "n outputs"],
    start: Float[Array, "width outputs"],
    tolerance: Array | float,
    dual: bool,
) -> Float[Array, "width outputs"]:
    """Solves each column until its squared error has fallen to `tolerance` of the first.

    `multiply` gives the system's matrix times a direction, and the change in the weights along it. The error in the
    scores goes with the residual of a `dual` system, and otherwise with its energy.
    """

    def dot(a: Array, b: Array) -> Array:
        return (a * b).sum(0, keepdims=True)

    def measured(steps: Array, weights: Array, residual: Array) -> _RidgeState:
        descent = precondition(residual)
        energy = dot(residual, descent)
        return _RidgeState(steps, weights, residual, descent, energy, dot(residual, residual) if dual else energy)

    def moving(state: _RidgeState) -> Array:
        return state.error > tolerance * initial.error

    def step(state: _RidgeState) -> _RidgeState:
        image, change = multiply(state.direction)
        length = jnp.where(moving(state), state.energy / dot(state.direction, image), 0)
        new = measured(state.steps + 1, state.weights + length * change, state.residual - length * image)
        turn = jnp.where(moving(state), new.energy / state.energy, 0)
        return new._replace(direction=new.direction + turn * state.direction)

    initial = measured(jnp.int32(0), start, right)
    state = lax.while_loop(lambda state: moving(state).any() & (state.steps < _MAX_STEPS), step, initial)
    return jnp.where(state.error <= _FAILED**2 * initial.error, state.weights, jnp.nan)
