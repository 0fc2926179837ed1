"""Every way of reaching a layer against the whole one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from probing_jax.solvers.blocks import Blocks, Sharded
from probing_jax.solvers.features import Dense
from probing_jax.solvers.preprocessing import preprocess

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
X = jnp.asarray(RNG.normal(size=(48, 5)) * [1, 1e-3, 0, 1e14, 1] + [0, 1, 7, 0, 10], jnp.bfloat16).astype(jnp.float32)
ROWS = jnp.append(RNG.permutation(48)[:17], jnp.full(3, 48))
REAL = (ROWS < 48).astype(jnp.float32)


def operations(x):
    scale = preprocess(x, 1.0 * (jnp.arange(48) % jnp.array([[2], [3]]) > 0), "robust").scale
    z = x.select(ROWS).mapped(lambda x, mask: jax.tree.map(lambda a: a[0], scale)(x) * mask[:, None], REAL)
    w = jnp.linspace(-1, 1, 10).reshape(2, 5)

    def loss(w):
        bent = z.rowwise(lambda x, mask: jnp.tanh(x @ w.T) * mask[:, None], REAL)
        summed = z.total(lambda x, mask: mask @ jnp.square(x @ w.T), REAL)
        return jnp.square(bent - 1).sum(1) @ REAL + jnp.log(summed).sum() + (z.project(w) * REAL).sum() * w[0, 0]

    picked = jnp.array([3, 0, 20])
    return (
        scale,
        loss(w),
        z.total(lambda x, mask: jax.grad(lambda w: mask @ jnp.tanh(x @ w.T).sum(1))(w), REAL),
        z.accumulate(jnp.outer(w[0], REAL)),
        z.take(picked),
        x.take(slice(2, 9, 3)),
    )


def sharded(local):
    """A named `vmap` has the collectives of a mesh."""
    every = jax.vmap(lambda part: operations(Sharded(local(part), "rows")), axis_name="rows")(X.reshape(4, 12, 5))
    return jax.tree.map(lambda a: a[-1], every)


@pytest.mark.parametrize(
    "reach",
    [
        lambda: operations(Blocks.of(X.astype(jnp.bfloat16), 16)),
        lambda: sharded(Dense),
        lambda: sharded(lambda part: Blocks.of(part, 4)),
    ],
)
def test_the_operations_agree(reach):
    expected = jax.jit(lambda: operations(Dense(X)))()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=2e-4, atol=1e-4), jax.jit(reach)(), expected)


def test_a_gradient_through_shards_is_refused():
    def total(w):
        return jax.vmap(lambda part: Sharded(Dense(part), "rows").project(w), axis_name="rows")(X.reshape(4, 12, 5))

    with pytest.raises(TypeError, match="inside the function"):
        jax.eval_shape(jax.grad(lambda w: total(w).sum()), X[:2])
