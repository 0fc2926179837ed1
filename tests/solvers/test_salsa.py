import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from probing_jax import salsa


def numpy_salsa(loss, gradient, w, steps):
    """The algorithm step by step, in float64. Yields the weights and the step size."""
    m, v, eta, h, s, fast, slow, k = 0, 0, 1.0, 0, 0, 1e-8, 1e-8, 100
    for t in range(1, steps + 1):
        value, g, k = loss(w), gradient(w), k + 1
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        p, momentum, a = 1 / (np.sqrt(v / (1 - 0.999 ** (t + 1))) + 1e-8), m / (1 - 0.9 ** (t + 1)), 1.1 * eta
        if t >= 10 and k < min(10, 1 / (max(fast / slow, slow / fast) - 1 + 1e-8)):
            w = w - a * p * momentum
        else:
            k, s = 0, 0.9 * s + 0.1 * (g**2 * p).sum()
            if s < 1e-8 or value < 1e-8:
                a = eta
                w = w - a * p * momentum
            else:
                for _ in range(100):
                    fall = value - loss(w - a * p * g)
                    if fall == 0 or 0.9 * h + 0.1 * fall >= 0.5 * a * s:
                        h, w = 0.9 * h + 0.1 * fall if fall else h, w - a * p * g
                        break
                    a *= 0.8
            eta, fast, slow = a, 0.9 * fast + 0.1 * a, 0.99 * slow + 0.01 * a
        yield w, eta, k


def descend(loss, w, steps):
    optimizer = salsa()

    def step(carry, _):
        w, state = carry
        value, grads = jax.value_and_grad(loss)(w)
        updates, state = optimizer.update(grads, state, w, value=value, value_fn=loss)
        w = optax.apply_updates(w, updates)
        return (w, state), (w, state.step_size)

    return lax.scan(step, (w, optimizer.init(w)), length=steps)[1]


@pytest.mark.slow
def test_every_step_of_every_probe_under_vmap_matches_numpy():
    rng = np.random.default_rng(0)
    xs = rng.normal(size=(3, 200, 40)) * np.logspace(0, -2.5, 40) * np.array([1, 10, 0.1])[:, None, None]
    xs = xs @ np.linalg.qr(rng.normal(size=(40, 40)))[0]
    with jax.enable_x64():
        run = jax.vmap(lambda x: descend(lambda w: jax.nn.softplus(x @ w).mean(), jnp.zeros(40), 150))
        weights, sizes = map(np.asarray, run(xs))
    assert len(set(sizes[:, -1])) == 3
    skipped = 0
    for x, ours, size in zip(xs, weights, sizes, strict=True):
        steps = numpy_salsa(
            lambda w, x=x: np.logaddexp(0, x @ w).mean(),
            lambda w, x=x: x.T @ (1 / (1 + np.exp(-x @ w))) / 200,
            np.zeros(40),
            150,
        )
        expected, etas, since_search = map(np.array, zip(*steps, strict=True))
        np.testing.assert_allclose(size, etas, rtol=1e-6)
        np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-5 * np.abs(expected).max())
        skipped += (since_search > 0).sum()
    assert skipped > 20


@pytest.mark.slow
def test_no_probe_diverges_on_well_separated_data_over_5000_steps():
    rng = np.random.default_rng(0)
    margins = jnp.asarray(rng.normal(size=(16, 64, 8)) + np.logspace(0.5, 2, 16)[:, None, None], jnp.float32)
    run = jax.vmap(lambda x: descend(lambda w: jax.nn.softplus(-x @ w).mean(), jnp.zeros(8), 5000))
    weights, sizes = run(margins)
    assert np.isfinite(weights).all() and np.isfinite(sizes).all()
    assert (np.einsum("pnd,pd->pn", margins, weights[:, -1]) > 0).all()


def test_a_failed_search_keeps_the_weights():
    w, optimizer = jnp.ones(3), salsa()
    updates, _ = optimizer.update(w, optimizer.init(w), w, value=jnp.float32(1), value_fn=lambda w: jnp.nan * w.sum())
    assert not updates.any()
