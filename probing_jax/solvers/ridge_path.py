"""Ridge regression under many penalties for the price of one, and without a factorisation.

Conjugate gradients on X'X + aI visit the same directions whatever a is, so one run serves every penalty (Jegerlehner,
"Krylov space solvers for shifted linear systems"). The rows are fitted whole and in two halves, side by side. The
answer is a mean over the penalties, weighted by how well each half predicts the other.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from probing_jax.solvers.features import Features
from probing_jax.solvers.ops import in_float32

# For standardised features. The first only leads the others, since it would fit what rounding leaves of a direction.
_PENALTIES = np.array([0, 0.03, 3, 15, 60, 200, 500, 1500, 5000, 30000], np.float32)
_MOST_STEPS = 200


class _State(NamedTuple):
    """`fit` and `direction` are [penalties, parts, outputs, width + rows]: a kernel, and then its scores."""

    fit: Array
    direction: Array
    size: Array  # Of the last gradient without a penalty, squared.
    length: Array  # Of the last step without one.
    shrink: Array  # Each penalty's gradient is this multiple of that gradient,
    ratio: Array  # which the last step changed by this factor.
    step: Array
    lowest: Array
    lowest_at: Array


@in_float32
def crossed_ridge(
    x: Features,
    targets: Float[Array, "outputs rows"],
    weights: Float[Array, "outputs rows"],
    half: Float[Array, " rows"],
) -> tuple[Float[Array, "outputs width"], Float[Array, "outputs rows"]]:
    """A kernel of arbitrary length, and on that scale each row's score from the half that it is not in.

    `x` and `targets` are centred, so there is no bias. `half` is one for the rows of the first half.
    """
    rows, width = x.shape
    parts = jnp.stack([jnp.ones_like(half), half, 1 - half])[:, None] * weights[None]

    def unit(values: Array) -> Array:
        return lax.rsqrt((weights.reshape((1,) * (values.ndim - 2) + weights.shape) * values**2).sum(-1) + 1e-30)

    def judged(fit: Array) -> tuple[Array, Array]:
        """The crossed scores, and the share of the targets' variance that they leave after the best rescaling."""
        crossed = jnp.where(half[None, None] > 0, fit[:, 2, :, width:], fit[:, 1, :, width:])
        correlation = ((weights * targets)[None] * crossed).sum(-1) * unit(crossed) * unit(targets)[None]
        return crossed, 1 - (correlation * jnp.abs(correlation)).mean(-1)

    def advance(state: _State) -> _State:
        gradient = x.accumulate((parts * (targets[None] - state.fit[0, ..., width:])).reshape(-1, rows))
        both = jnp.concatenate([gradient, x.project(gradient)], axis=1).reshape(1, *state.fit.shape[1:])
        size = jnp.square(both[..., :width]).sum(-1, keepdims=True)
        turn = size / (state.size + 1e-20)
        direction = state.shrink * both + turn * jnp.square(state.ratio) * state.direction
        curvature = (parts[None] * jnp.square(direction[:1, ..., width:])).sum(-1, keepdims=True)
        # With rounding in the gradient, this is the step that cannot raise the loss.
        length = jnp.maximum((both * direction[:1])[..., :width].sum(-1, keepdims=True), 0) / (curvature + 1e-20)
        ratio = 1 / (1 + length * (_PENALTIES[:, None, None, None] + turn * (1 - state.ratio) / (state.length + 1e-20)))
        fit, step = state.fit + length * ratio * direction, state.step + 1
        loss = judged(fit[1:])[1].min()
        gained = loss < 0.997 * state.lowest
        record = jnp.where(gained, loss, state.lowest), jnp.where(gained, step, state.lowest_at)
        return _State(fit, direction, size, length, state.shrink * ratio, ratio, step, *record)

    zero = jnp.zeros((len(_PENALTIES), 3, len(targets), width + rows), jnp.float32)
    one = jnp.ones_like(zero[..., :1])
    start = _State(zero, zero, one[:1], one[:1], one, one, jnp.int32(0), jnp.float32(3), jnp.int32(0))
    # A few loud directions take a step each, and hide the concept until they are done.
    fit = lax.while_loop(lambda s: s.step < jnp.minimum(4 * s.lowest_at // 3 + 11, _MOST_STEPS), advance, start).fit
    crossed, losses = judged(fit[1:])
    evidence = weights.sum(1).mean() / 4
    share = (jax.nn.softmax(-evidence * jnp.log(jnp.maximum(losses, 1e-6)))[:, None] * unit(crossed))[..., None]
    return (share * fit[1:, 0, :, :width]).sum(0) * rows**0.5, (share * crossed).sum(0) * rows**0.5
