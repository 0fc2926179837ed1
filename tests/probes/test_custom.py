"""A user's Flax module against the same network trained alone."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from probing_jax import InputError, Tokens, load_probe, sweep
from probing_jax.backend import devices
from probing_jax.probes.custom import Custom
from probing_jax.train.chunks import Machine
from tests.helpers import signal

X, Y = signal(layers=2)
FOLDS = np.arange(180) // 60


def network(activation=nnx.gelu, dropout=0.0, fixed=False):
    def build(width, outputs, rngs):
        first = nnx.Rngs(7) if fixed else rngs
        layers = nnx.Linear(width, 8, rngs=first), nnx.BatchNorm(8, momentum=0.8, rngs=first), activation
        return nnx.Sequential(*layers, nnx.Dropout(dropout, rngs=rngs), nnx.Linear(8, outputs, rngs=first))

    return build


def alone(x, targets, held, outputs, optimizer, loss):
    x = (x - x[~held].mean(0)) / x[~held].std(0)
    model = network(fixed=True)(x.shape[1], outputs, nnx.Rngs(0))
    state = nnx.Optimizer(model, optimizer, wrt=nnx.Param)

    @jax.jit
    def step(model, state):
        state.update(model, nnx.grad(lambda model: loss(model(x[~held]), targets[~held]).mean())(model))
        return model, state

    with jax.default_matmul_precision("float32"):
        for _ in range(30):
            model, state = step(model, state)
        model.eval()
        return np.asarray(model(x[held])).squeeze()


@pytest.mark.parametrize(
    ("y", "targets", "loss", "given"),
    [
        (Y, Y[:, None].astype(float), optax.sigmoid_binary_cross_entropy, "standard"),
        (np.arange(180) % 3, np.arange(180) % 3, *[optax.softmax_cross_entropy_with_integer_labels] * 2),
        (Y, Y[:, None].astype(float), *[lambda z, y: optax.hinge_loss(z, 2 * y - 1).mean()] * 2),
    ],
    ids=["standard", "class-indices", "own-mean"],
)
@pytest.mark.slow
def test_it_takes_the_steps_of_the_same_network_alone(y, targets, loss, given):
    optimizer = optax.sgd(optax.linear_schedule(0.2, 0.05, 30), momentum=0.8)
    probe = Custom(network(fixed=True), optimizer=optimizer, loss=given, epochs=30, batch_size=0, patience=0)
    expected = alone(X[1], targets, FOLDS == 2, 3 if y.max() > 1 else 1, optimizer, loss)
    np.testing.assert_allclose(sweep(X, y, [probe], folds=FOLDS).scores("custom")[1, FOLDS == 2], expected, atol=2e-3)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("custom")
    probes = [Custom(network(dropout=0.3), name="deep", learning_rate=0.02, batch_size=32, epochs=12), "lda"]
    return folder, probes, sweep(X, Y, probes, folds=FOLDS, repeats=2, controls=["erasure"], output_dir=folder)


@pytest.mark.slow
def test_it_is_compared_erased_and_seeded_like_ours(saved, monkeypatch):
    _, probes, result = saved
    assert result.best_layer("deep").score > 0.85 and result.compare("deep", "lda").verdict != "better"
    assert result.controls.query("control == 'erased' and probe == 'deep'").auroc.mean() < 0.65
    assert np.abs(result.scores("deep", 0) - result.scores("deep", 1)).max() > 0.1
    monkeypatch.setattr(devices, "this_machine", lambda: Machine(devices=1, cores=0, memory=8e9))
    wide = sweep(X, Y, probes[:1], folds=FOLDS, repeats=2)
    assert np.median(np.abs(wide.scores("deep", 1) - result.scores("deep", 1))) < 0.02


@pytest.mark.slow
def test_it_is_loaded_with_its_builder_and_with_no_other(saved, tmp_path):
    folder, probes, result = saved
    for arguments in ({"probe": probes[0]}, {"builder": probes[0].builder}, {"probe": "deep", "builder": network()}):
        probe = load_probe(folder, 1, fold=0, **arguments)
        np.testing.assert_allclose(probe.decision_function(X[1, :60]), result.scores("deep")[1, :60], atol=1e-4)
    rows, nudge = X[1, :4].astype(float), 1e-2 * np.eye(10)[0]
    slope = (probe.decision_function(rows + nudge) - probe.decision_function(rows - nudge)) / 2e-2
    np.testing.assert_allclose(probe.gradient(rows)[:, 0, 0], slope, atol=2e-3)
    for builder, message in [
        (None, "code is not saved"),
        (network(nnx.relu), "logits differ"),
        (nnx.Linear, "not the"),
    ]:
        with pytest.raises(InputError, match=message):
            load_probe(folder, 1, "deep", builder=builder)
    with pytest.raises(InputError, match="no PyTorch form"):
        probe.export(tmp_path / "file")


@pytest.mark.slow
def test_it_resumes_with_the_same_network_and_with_no_other(saved):
    folder, _, result = saved

    def again(**network_options):
        probe = Custom(network(**network_options), name="deep", learning_rate=0.02, batch_size=32, epochs=12)
        return sweep(X, Y, [probe, "lda"], folds=FOLDS, repeats=2, controls=["erasure"], output_dir=folder)

    assert again(dropout=0.3).table.equals(result.table)
    with pytest.raises(InputError, match=r"probe deep .*was"):
        again(dropout=0.3, activation=nnx.tanh)


@pytest.mark.parametrize(
    ("probe", "message"),
    [
        (lambda: Custom(nnx.Linear(2, 1, rngs=nnx.Rngs(0))), "a function that makes the module"),
        (lambda: Custom(lambda width, outputs, rngs: nnx.Linear(width, 4, rngs=rngs)), r"gives \[13, 4\]"),
        (lambda: Custom(lambda width, outputs: None), "TypeError"),
        (lambda: Custom(network(), optimizer=optax.adam), "optax.sgd"),
        (lambda: Custom(network(), optimizer=optax.adam(0.1), learning_rate=0.1), "its own learning_rate"),
        (lambda: Custom(lambda w, o, rngs: nnx.Sequential(partial(jnp.dot, b=np.random.rand(w, o)))), "from rngs"),
        (lambda: Custom(MaskedMean), "one vector for each"),
        (lambda: "no_such_module:build", "Cannot import"),
    ],
)
def test_mistakes_are_named(probe, message):
    with pytest.raises(InputError, match=message):
        sweep(X, Y, [probe()])


class RandomFeatures(nnx.Module):
    """Has a plain array, and another that only a closure holds."""

    def __init__(self, width, outputs, rngs):
        hidden = jax.random.normal(rngs.params(), (width, 40)) / width**0.5
        self.features, self.phases = lambda x: x @ hidden, jnp.linspace(0, 6, 40)
        self.head = nnx.Linear(40, outputs, rngs=rngs)

    def __call__(self, x):
        return self.head(jnp.cos(self.features(x) + self.phases))


@pytest.mark.slow
def test_what_a_module_holds_beside_its_variables_is_scored_as_trained(tmp_path):
    probe = Custom(RandomFeatures, optimizer=optax.noisy_sgd(0.5, eta=1e-6, key=0), epochs=100)
    result = sweep(X[1], Y, [probe], folds=FOLDS, output_dir=tmp_path)
    assert result.table.auroc.min() > 0.9
    again = load_probe(tmp_path, probe=probe, fold=0).decision_function(X[1, :60])
    np.testing.assert_allclose(again, result.scores("custom")[0, :60], atol=1e-4)


@pytest.mark.slow
def test_a_builder_is_reached_by_its_module_and_name(tmp_path, monkeypatch):
    code = "from flax import nnx\nhead = lambda width, outputs, rngs: nnx.Linear(width, outputs, rngs=rngs)"
    (tmp_path / "own_probes.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    result = sweep(X[1], 1.7e9 + X[1, :, 0].astype(float), ["own_probes:head"], output_dir=tmp_path / "run")
    assert result.table.r2.min() > 0.5 and set(result.table.probe) == {"head"}
    assert load_probe(tmp_path / "run", probe="own_probes:head").predict(X[1]).mean() == pytest.approx(
        1.7e9 + 6.5, abs=1
    )


class MaskedMean(nnx.Module):
    def __init__(self, width, outputs, rngs):
        self.first, self.last = nnx.Linear(width, 6, rngs=nnx.Rngs(1)), nnx.Linear(6, outputs, rngs=nnx.Rngs(2))

    def __call__(self, x, mask):
        return self.last(jnp.tanh(self.first(x)).mean(1, where=mask[..., None]))


@pytest.mark.slow
def test_over_tokens_it_takes_the_steps_of_one_padded_batch(tmp_path):
    lengths = np.r_[np.arange(58) % 7 + 1, 30, 6]
    mask, y, held = np.arange(30) < lengths[:, None], Y[:60], np.arange(60) < 20
    padded = (np.random.default_rng(0).normal(size=(60, 30, 4)) + y[:, None, None]).astype(np.float32)
    model = MaskedMean(4, 1, None)

    def loss(model):
        return optax.sigmoid_binary_cross_entropy(model(padded, mask)[~held, 0], y[~held]).mean()

    step = jax.jit(lambda model: jax.tree.map(lambda w, slope: w - 0.3 * slope, model, jax.grad(loss)(model)))
    for _ in range(10):
        model = step(model)
    probe = Custom(MaskedMean, optimizer=optax.sgd(0.3), scaling="none", epochs=10, batch_size=64, patience=0)
    tokens = Tokens(padded[mask], np.cumsum([0, *lengths]))
    scores = sweep(tokens, y, [probe], folds=1 - held, output_dir=tmp_path).scores("custom")[0, held]
    np.testing.assert_allclose(scores, model(padded, mask)[held, 0], atol=1e-4)
    again = load_probe(tmp_path, probe=probe, fold=0).decision_function(tokens)
    np.testing.assert_allclose(again[held], scores, atol=1e-4)

    class Careless(MaskedMean):
        def __call__(self, x, mask):
            return self.last(self.first(x).mean(1))

    with pytest.raises(InputError, match="more padding changes"):
        sweep(tokens, y, [Custom(Careless)], output_dir=tmp_path / "other")


@pytest.mark.slow
def test_a_line_search_can_differentiate_the_loss_over_packs():
    tokens = Tokens(X[1, :120] - 5, np.r_[0, np.arange(2, 121, 2)])
    y = tokens[0][::2, 1] + tokens[0][1::2, 1] > 0
    probe = Custom(MaskedMean, optimizer=optax.lbfgs(), epochs=10, batch_size=0, patience=0)
    assert sweep(tokens, y, [probe], folds=2, controls=[]).table.auroc.mean() > 0.75


def test_only_a_module_that_needs_its_mask_reads_tokens():
    class Either(nnx.Linear):
        def __call__(self, x, mask=None):
            return super().__call__(x)

    class Optional(MaskedMean):
        def __call__(self, x, mask=None):
            return self.last(self.first(x).mean(1, where=mask if mask is None else mask[..., None]))

    assert Custom(Optional).traits.tokens
    assert Custom(lambda w, o, rngs: nnx.Sequential(MaskedMean(w, 3, rngs), nnx.Linear(3, o, rngs=rngs))).traits.tokens
    assert not Custom(lambda w, o, rngs: Either(w, o, rngs=rngs)).traits.tokens
    assert not Custom(lambda w, o, rngs: nnx.Sequential(nnx.LayerNorm(w, rngs=rngs), jnp.tanh)).traits.tokens
