"""A quick linear fit whose only setting chooses itself: conjugate gradients on least squares, stopped early.

Each step lets in fainter directions, as a weaker penalty would (this is partial least squares). The rows are fitted
whole and in two halves, side by side, and the step at which each half best predicts the other is kept.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from probing_jax.solvers.features import Features
from probing_jax.solvers.ops import select

_MOST_STEPS = 200


class LinearFit(NamedTuple):
    kernel: Float[Array, "outputs width"]
    crossed: Float[Array, "outputs rows"]  # Each row's score from the half that it is not in.
    loss: Array
    step: Array


class _State(NamedTuple):
    step: Array
    kernel: Array
    scores: Array
    direction: Array
    size: Array  # Of the last gradient, squared.
    best: LinearFit


def stopped_early(
    x: Features,
    targets: Float[Array, "outputs rows"],
    weights: Float[Array, "outputs rows"],
    half: Float[Array, " rows"],
) -> LinearFit:
    """`x` and `targets` are centred, so there is no bias. `half` is one for the rows of the first half."""
    outputs, (rows, width) = len(targets), x.shape
    parts = jnp.stack([jnp.ones_like(half), half, 1 - half])[:, None] * weights[None]
    spread = jnp.maximum((weights * jnp.square(targets)).sum(1), 1e-30)

    worthwhile = 8 / jnp.maximum(weights.sum(1).mean(), 80) / outputs**0.5  # A smaller gain is likely to be chance.

    def advance(state: _State) -> _State:
        gradient = x.accumulate((parts * (targets[None] - state.scores)).reshape(-1, rows)).reshape(3, outputs, width)
        size = jnp.square(gradient).sum(-1, keepdims=True)
        direction = gradient + size / jnp.maximum(state.size, 1e-20) * state.direction
        change = lax.optimization_barrier(x.project(direction.reshape(-1, width))).reshape(parts.shape)
        curvature = (parts * jnp.square(change)).sum(-1, keepdims=True)
        length = (gradient * direction).sum(-1, keepdims=True) / jnp.maximum(curvature, 1e-20)
        kernel, scores = state.kernel + length * direction, state.scores + length * change
        crossed = jnp.where(half[None] > 0, scores[2], scores[1])
        # The share of variance that is left after the best rescaling, since only the ranking is kept.
        fit = jnp.maximum((weights * crossed * targets).sum(1), 0)
        loss = 1 - (jnp.square(fit) / jnp.maximum((weights * jnp.square(crossed)).sum(1), 1e-20) / spread).mean()
        now = LinearFit(kernel[0], crossed, loss, state.step + 1)
        best = select(loss < state.best.loss * (1 - worthwhile), now, state.best)
        return _State(state.step + 1, kernel, scores, direction, size, best)

    zero, kernel = jnp.int32(0), jnp.zeros((3, outputs, width), jnp.float32)
    best = LinearFit(kernel[0], jnp.zeros_like(targets), jnp.float32(2), zero)
    start = _State(zero, kernel, jnp.zeros_like(parts), kernel, jnp.ones_like(kernel[..., :1]), best)
    # A few loud directions take a step each, and hide the concept until they are done.
    return lax.while_loop(lambda s: s.step < jnp.minimum(1.5 * s.best.step + 8, _MOST_STEPS), advance, start).best
