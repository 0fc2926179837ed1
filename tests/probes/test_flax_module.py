"""`FittedProbe.module` against the NumPy scoring of the same made-up weights."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from probing_jax import MLP, Attention, Custom, MultiMax, Probe, Rolling, Tokens
from probing_jax.probes.fitted import FittedProbe
from probing_jax.probes.introspection import stored_state
from probing_jax.probes.members import Member

WIDTH = 5
normal = np.random.default_rng(0).normal
X = normal(size=(7, WIDTH)) + 100


@dataclass(frozen=True)
class Squashed(Probe):
    def apply(self, weights, x):
        return jnp.tanh(x @ weights["kernel"] / 4)


def deep(width, outputs, rngs):
    layers = nnx.Linear(width, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.tanh, nnx.Dropout(0.5, rngs=rngs)
    return nnx.Sequential(*layers, nnx.Linear(4, outputs, rngs=rngs))


class Strongest(nnx.Linear):
    def __call__(self, x, mask):
        return super().__call__(x).max(1, where=mask[..., None], initial=-1e9)


def fitted(probe, outputs):
    """The mean of two fits."""

    def weights():
        scale = {"mean": 100 + normal(size=WIDTH), "inverse": np.exp(normal(size=WIDTH))}
        if isinstance(probe, Custom):
            key = np.zeros(2, np.uint32)
            state = stored_state(probe.module(WIDTH, outputs, key))
            module = {name: np.abs(normal(size=leaf.shape)) for name, (_, leaf) in state.items()}
            scale = scale if probe.traits.tokens else {"inverse": scale["inverse"]}
            return {"module": module, "key": key, "answers": np.zeros((8, outputs))} | scale
        if probe.traits.tokens:
            shapes = {"kernel": (WIDTH, 6), "hidden_bias": 6, "queries": (6, 2), "values": (6, 2, outputs)}
            return {"network": {name: normal(size=s) for name, s in (shapes | {"bias": outputs}).items()}} | scale
        shapes = {"hidden_kernel": (WIDTH, WIDTH), "hidden_bias": WIDTH, "kernel": (WIDTH, outputs), "bias": outputs}
        return {name: normal(size=shape) for name, shape in shapes.items()}

    def member():
        centre = np.zeros(WIDTH) if probe.traits.tokens else 100 + normal(size=WIDTH)
        return Member(weights(), centre, np.full(outputs, 0.5), normal(size=outputs))

    task = "binary" if outputs == 1 else "multilabel"
    return FittedProbe("p", 0, task, tuple("abc"[:outputs]), (), True, probe, [member(), member()])


@pytest.mark.parametrize(("probe", "outputs"), [(Probe(), 1), (MLP(), 3), (Squashed(), 1), (Custom(deep), 3)])
@pytest.mark.slow
def test_it_gives_the_logits_and_their_gradients(probe, outputs):
    probe = fitted(probe, outputs)
    logits = nnx.jit(lambda module, x: module(x))(probe.module, X)
    assert logits.shape == probe.decision_function(X).shape
    np.testing.assert_allclose(logits, probe.decision_function(X), atol=1e-3)
    slopes = jax.jit(jax.grad(lambda x: probe.module(x).sum()))(X)
    np.testing.assert_allclose(slopes, probe.gradient(X).sum(1), atol=1e-3)
    grads = nnx.jit(nnx.grad(lambda module: module(X).sum()))(probe.module)
    assert 0 < sum(np.abs(leaf).sum() for leaf in jax.tree.leaves(grads)) < np.inf


@pytest.mark.parametrize(
    "probe",
    [Attention(), MultiMax(), Rolling(), Custom(lambda width, outputs, rngs: Strongest(width, outputs, rngs=rngs))],
    ids=lambda probe: probe.kind,
)
@pytest.mark.slow
def test_over_tokens_it_takes_padded_texts(probe):
    probe, lengths = fitted(probe, 1), np.array([1, 14, 6])
    mask = np.arange(14) < lengths[:, None]
    padded = np.where(mask[..., None], normal(size=(3, 14, WIDTH)) + 100, np.nan)
    expected = probe.decision_function(Tokens(padded[mask], np.cumsum([0, *lengths])))

    def total(x, module):
        logits = module(x, mask)
        return logits.sum(), logits

    slopes, logits = nnx.jit(nnx.grad(total, has_aux=True))(jnp.asarray(padded), probe.module)
    np.testing.assert_allclose(logits, expected, atol=1e-3)
    assert slopes[mask].any() and not slopes[~mask].any()
