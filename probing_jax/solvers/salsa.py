"""SaLSa: Adam with its step size set by a smoothed Armijo line search.

From Kenneweg et al., "No learning rates needed: Introducing SALSA - Stable Armijo Line Search Adaptation". Two changes
keep long runs finite: the step size does not grow while the loss is too flat to search, and a search that fails leaves
the weights as they were.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

_TINY = 1e-8
_TRIALS = 100


class SalsaState(NamedTuple):
    steps: Array
    first_moment: Any
    second_moment: Any
    step_size: Array
    decrease: Array  # Smoothed fall in the loss.
    slope: Array  # Smoothed, preconditioned squared gradient.
    fast_mean: Array  # Of the step size. While the two means agree, searches are skipped.
    slow_mean: Array
    since_search: Array


def salsa() -> optax.GradientTransformationExtraArgs:
    """An Optax optimiser without a learning rate, which keeps one step size per model under `vmap`.

    Call it as Optax's line searches are called: `update(grads, state, params, value=loss, value_fn=loss_of_params)`,
    where `value_fn` computes the loss on the same batch.
    """

    def init(params: Any) -> SalsaState:
        zeros, number = optax.tree.zeros_like(params), jnp.result_type(jnp.float32, *jax.tree.leaves(params)).type
        return SalsaState(
            jnp.int32(0), zeros, zeros, number(1), number(0), number(0), number(_TINY), number(_TINY), jnp.int32(100)
        )

    def update(
        grads: Any, state: SalsaState, params: Any, *, value: Array, value_fn: Callable[[Any], Array], **_: Any
    ) -> tuple[Any, SalsaState]:
        steps, since_search = state.steps + 1, state.since_search + 1
        first = optax.tree.update_moment(grads, state.first_moment, 0.9, 1)
        second = optax.tree.update_moment(grads, state.second_moment, 0.999, 2)
        # The authors' code corrects the bias as if one more step had been taken.
        scale = jax.tree.map(lambda v: 1 / (jnp.sqrt(v) + _TINY), optax.tree.bias_correction(second, 0.999, steps + 1))
        with_momentum = optax.tree.mul(scale, optax.tree.bias_correction(first, 0.9, steps + 1))
        plain = optax.tree.mul(scale, grads)

        drift = jnp.maximum(state.fast_mean / state.slow_mean, state.slow_mean / state.fast_mean)
        due = (steps < 10) | (since_search.astype(jnp.float32) >= jnp.minimum(10, 1 / (drift - 1 + _TINY)))
        slope = jnp.where(due, 0.9 * state.slope + 0.1 * optax.tree.vdot(grads, plain), state.slope)
        flat = (slope < _TINY) | (value < _TINY)
        search = due & ~flat

        def attempt(trial: tuple[Array, ...]) -> tuple[Array, ...]:
            count, _, size, decrease = trial
            fall = value - value_fn(optax.tree.add_scale(params, -size, plain))
            smoothed = 0.9 * decrease + 0.1 * fall
            enough = (fall != 0) & (smoothed >= 0.5 * size * slope)
            accepted = enough | (fall == 0)
            return count + 1, ~accepted, jnp.where(accepted, size, 0.8 * size), jnp.where(enough, smoothed, decrease)

        trial: tuple[Array, ...] = (
            jnp.int32(0),
            search,
            jnp.where(due & flat, 1, 1.1) * state.step_size,
            state.decrease,
        )
        _, failed, size, decrease = lax.while_loop(lambda trial: trial[1] & (trial[0] < _TRIALS), attempt, trial)

        updates = jax.tree.map(lambda p, m: jnp.where(failed, 0, -size * jnp.where(search, p, m)), plain, with_momentum)
        return updates, SalsaState(
            steps,
            first,
            second,
            step_size=jnp.where(due, size, state.step_size),
            decrease=decrease,
            slope=slope,
            fast_mean=jnp.where(due, 0.9 * state.fast_mean + 0.1 * size, state.fast_mean),
            slow_mean=jnp.where(due, 0.99 * state.slow_mean + 0.01 * size, state.slow_mean),
            since_search=jnp.where(due, 0, since_search),
        )

    return optax.GradientTransformationExtraArgs(init, update)
