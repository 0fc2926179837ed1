"""The sequence probes against PyTorch, one text at a time, and on planted tokens."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from probing_jax import Attention, InputError, MultiMax, Rolling, Tokens, load_probe, sweep
from probing_jax.solvers.features import Dense
from probing_jax.solvers.ragged import Ragged
from probing_jax.solvers.token_scale import token_scale


def planted(lengths, y, seed=0):
    """Noise, in which one token of each text of class c > 0 stands out in feature c."""
    rng, offsets = np.random.default_rng(seed), np.cumsum([0, *lengths])
    x, needles = rng.normal(size=(offsets[-1], 16)).astype(np.float32), offsets[:-1] + rng.integers(0, lengths)
    x[needles, y] += 7 * (y > 0)
    return Tokens(x, offsets), needles


def by_definition(kind, x, kernel, hidden_bias, queries, values, bias):
    y = torch.relu(x @ kernel + hidden_bias)
    q, v = y @ queries, torch.einsum("th,hao->tao", y, values)
    size = {"attention": len(x), "multimax": 1, "rolling": min(10, len(x))}[kind]
    means = [(q[i : i + size].softmax(0)[..., None] * v[i : i + size]).sum(0) for i in range(len(x) - size + 1)]
    return torch.stack(means).max(0).values.sum(0) + bias


@pytest.mark.parametrize(("kind", "outputs"), [(Attention, 3), (MultiMax, 1), (MultiMax, 3), (Rolling, 3)])
@pytest.mark.slow
def test_a_pack_has_the_logits_and_gradients_of_its_texts_alone(kind, outputs):
    probe, rng, offsets = kind(8, 4), np.random.default_rng(0), np.cumsum([0, 1, 9, 5, 10, 11, 30])
    x, rows, pull = rng.normal(size=(66, 5)).astype(np.float32), [5, 0, 1, 4, 3], rng.normal(size=(5, outputs))
    shapes = {"kernel": (5, 8), "hidden_bias": 8, "queries": (8, 4), "values": (8, 4, outputs), "bias": outputs}
    weights = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}

    def loss(weights):
        pack = Ragged(Dense(jnp.asarray(x)), jnp.asarray(offsets), 30).packed(jnp.array([*rows, 6]), 70)
        logits = probe.forward(probe.restored({"network": weights}, 5)[0], pack)[:5]
        return (logits * pull).sum(), logits

    slopes, logits = jax.jit(jax.grad(loss, has_aux=True))(weights)
    theirs = {name: torch.tensor(value, requires_grad=True) for name, value in weights.items()}
    texts = [torch.tensor(x[offsets[j] : offsets[j + 1]]) for j in rows]
    expected = torch.stack([by_definition(probe.kind, text, **theirs) for text in texts])
    (expected * torch.tensor(pull)).sum().backward()
    np.testing.assert_allclose(logits, expected.detach(), atol=1e-3)
    saved = {"network": weights, "mean": np.zeros(5), "inverse": np.ones(5)}
    np.testing.assert_allclose(probe.text_scores(offsets, saved, x)[rows], expected.detach(), atol=1e-3)
    for name, slope in slopes.items():
        np.testing.assert_allclose(slope, theirs[name].grad, atol=2e-3)


@pytest.mark.slow
def test_multimax_trained_on_short_texts_finds_one_token_in_texts_fifty_times_as_long(tmp_path):
    y = np.arange(300) % 2
    (short, _), (long, needles) = planted([20] * 300, y), planted([1000] * 60, y[:60], seed=1)
    result = sweep(short, y, ["multimax", "mass_mean"], folds=2, output_dir=tmp_path)
    probe, pooled = (load_probe(tmp_path, probe=name, fold=0) for name in ("multimax", "mass_mean"))
    assert result.best_layer("multimax").score > 0.99 and result.best_layer("mass_mean").score > 0.75
    assert roc_auc_score(y[:60], probe.decision_function(long)) > 0.98
    assert roc_auc_score(y[:60], pooled.decision_function(long)) < 0.7
    assert np.isclose(probe.decision_function(short), result.scores("multimax")[0], atol=1e-4).sum() == 150
    shades = MultiMax().token_scores(probe._fits[0].weights, long[0][1000:2000])
    assert 1000 + shades.argmax() == needles[1]


@pytest.mark.parametrize(("name", "task"), [("attention", "multiclass"), ("rolling", "regression")])
@pytest.mark.slow
def test_other_tasks_are_learnt_among_sinks_and_beside_a_long_text(name, task):
    y = np.arange(300) % 3
    tokens, needles = planted([*(np.arange(299) % 20 + 5), 400], y)
    tokens[0][np.setdiff1d(tokens.offsets[:-1], needles)] += 300
    table = sweep(tokens, y, [name], folds=2, task=task).table
    assert table["r2" if task == "regression" else "accuracy"].min() > 0.6 and table.converged.all()


@pytest.mark.slow
def test_the_scale_is_that_of_ordinary_training_tokens():
    x = np.random.default_rng(0).normal(size=(2000, 4)).astype(np.float32) * [1, 10, 0.1, 0] + 5
    x[::10], x[3::50], x[1000:] = 3e3, -1e4, np.nan  # First tokens, other sinks, and held-out texts.
    ragged = Ragged(Dense(jnp.asarray(x)), jnp.arange(201) * 10, 10)
    scale = jax.jit(token_scale)(ragged, jnp.r_[jnp.arange(100), 200], jnp.zeros(2, jnp.uint32))
    np.testing.assert_allclose(scale.inverse, [1, 0.1, 10, 1], rtol=0.1)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("rolling", "rolling probe reads"),
        ("attention@last", "takes no pooling"),
        ("lda@end", "After the @"),
    ],
)
def test_mistakes_are_named(name, message):
    with pytest.raises(InputError, match=message):
        sweep(np.eye(20), np.arange(20) % 2, [name])
