from dataclasses import replace

import numpy as np
import pytest
import scipy
from sklearn.linear_model import LogisticRegression

import extract
import probing_jax
from probing_jax import InputError, Logistic, Tokens
from probing_jax.data.dataset import make_dataset
from probing_jax.train.all_layers import sides
from probing_jax.train.layer_weights import weigh_layers
from tests.helpers import planned
from tests.media.samples import image_folder, tiny_model

ROWS, BOTH = 384, ["stack", "mix"]
FOLDS = np.arange(ROWS) % 3
X = np.random.default_rng(0).normal(size=(4, ROWS, 8))
Y = X[1, :, 0] + X[3, :, 0] > 0  # Two layers each hold half of it.


def sweep(x=X, y=Y, probes=Logistic(1.0), all_layers=BOTH, **options):  # noqa: B008
    return probing_jax.sweep(x, y, probes, folds=FOLDS, all_layers=all_layers, controls="none", **options)


def scores(result, method):
    return next(iter(result._run.control(result._run.real[0], method).probes.values())).logits[0, 0]


def weights(result, method):
    return result.layer_weights.query("method == @method")["weight"].to_numpy()


@pytest.fixture(scope="module")
def halved(tmp_path_factory):
    return sweep(output_dir=tmp_path_factory.mktemp("all_layers"))


def test_the_second_stage_is_a_logistic_regression_on_the_layers_scores():
    found = weigh_layers("binary", X[[1, 3], :, :1] + X[[0, 2], :, :1], 1.0 * Y[:, None])
    oracle = LogisticRegression(C=4, tol=1e-9).fit((X[[1, 3], :, 0] + X[[0, 2], :, 0]).T, Y)
    np.testing.assert_allclose([*found.weights, *found.bias], [*oracle.coef_[0], *oracle.intercept_], atol=2e-3)


def test_the_classes_of_a_label_share_a_layers_weight():
    y = (2 * X[0, :, :3] + X[1, :, :3] + X[2, :, :3]).argmax(1)

    def loss(point):
        logits = np.tensordot(point[:2], X[:2, :, :3], 1) + point[2:]
        return point[:2] @ point[:2] / 8 - scipy.special.log_softmax(logits, 1)[np.arange(ROWS), y].sum()

    found = weigh_layers("multiclass", X[:2, :, :3], 1.0 * y[:, None])
    np.testing.assert_allclose(found.weights, scipy.optimize.minimize(loss, np.zeros(5)).x[:2], rtol=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("method", BOTH)
def test_two_layers_that_each_hold_half_of_a_concept_clearly_beat_either(halved, method):
    auroc = halved.all_layers.groupby("method")["auroc"].mean()
    assert auroc[method] > 0.97 > 0.87 > auroc["best_layer"] == pytest.approx(halved.best_layer().score)
    assert list(halved.all_layers) == ["method" if name == "layer" else name for name in halved.table]
    assert halved.compare(method, "logistic").verdict == "better"
    assert halved.comparisons.query("a == @method")[["scope", "verdict"]].values.tolist() == [["all_layers", "better"]]
    np.testing.assert_allclose(weights(halved, method), [0, 0.5, 0, 0.5], atol=0.08)
    page = (halved.folder / "report.html").read_text()
    assert f"centre of gravity is layer {weights(halved, method) @ range(4):.1f}" in page
    assert "figures/layer_weights" in page and halved.controls.empty


def test_the_mix_reaches_the_weights_of_joint_training_whatever_the_layers_units():
    y = 2 * X[0, :, 0] + X[2, :, 0] + np.random.default_rng(1).logistic(size=ROWS) / 4 > 0

    def loss(point):
        logits = np.tensordot(scipy.special.softmax(point[:4]), X, 1) @ point[4:-1] + point[-1]
        return np.logaddexp(0, (1 - 2 * y) * logits).sum()

    joint = scipy.special.softmax(scipy.optimize.minimize(loss, np.zeros(13)).x[:4])
    result = sweep(X * np.reshape([1e3, 1, 1e-3, 5], (4, 1, 1)) + 1e6, y, all_layers="mix")
    np.testing.assert_allclose(weights(result, "mix"), joint, atol=0.06)


def test_noise_scores_chance_even_where_groups_share_their_labels_and_vectors():
    groups = np.arange(ROWS) % 192
    y = np.random.default_rng(2).random(192)[groups] < 0.5
    result = sweep(X[:, groups] + 0.05 * X[::-1], y, groups=groups)
    assert result.all_layers.groupby("method")["auroc"].mean().between(0.38, 0.62).all()
    assert "better" not in set(result.comparisons["verdict"]) and "gravity" not in repr(result)


@pytest.mark.slow
def test_no_stage_sees_a_held_out_row(halved):
    x, y = X.copy(), Y.copy()
    y[FOLDS == 0] = np.random.default_rng(3).permutation(Y[FOLDS == 0])
    x[:, 0] *= 5  # The first row of that fold.
    changed = sweep(x, y)
    for method in BOTH:
        np.testing.assert_allclose(scores(changed, method)[3::3], scores(halved, method)[3::3], atol=0.02)


@pytest.mark.parametrize("groups", [6, 96])
def test_the_halves_keep_groups_whole_and_are_even_in_every_fold(groups):
    ids = np.arange(ROWS) % groups
    data = replace(make_dataset("data", [], Y), groups=ids)
    plan = planned(data, folds=6)
    side = sides(plan, 0)
    assert all(len(set(side[ids == group])) == 1 for group in range(groups))
    assert all(0.35 < side[fit.train].mean() < 0.65 for fit in plan.fits)


@pytest.mark.parametrize("method", BOTH)
@pytest.mark.slow
def test_a_saved_probe_gives_its_runs_scores_in_every_form(halved, method, tmp_path):
    probe = probing_jax.load_probe(halved.folder, layer=method, fold=0)
    probe.export(tmp_path / "probe.safetensors", threshold=probe.threshold(fpr=0.2))
    x, expected = X[:, FOLDS == 0], scores(halved, method)[FOLDS == 0, 0]
    opened = probing_jax.load_probe(tmp_path / "probe.safetensors")
    for score in (probe.decision_function, probe.module, opened.decision_function):
        np.testing.assert_allclose(score(x), expected, atol=1e-3)
    table = opened.evaluate(x, Y[FOLDS == 0])
    assert 0.1 < table["fpr"].item() <= 0.2 and not table["shift"].item()
    with pytest.raises(InputError, match="reads 4 layers"):
        probe.decision_function(X[0])


@pytest.mark.slow
def test_a_saved_probe_finds_its_layers_in_any_order_and_by_their_numbers(tmp_path):
    result = sweep(layers=[3, 1, 2, 0], all_layers="stack")
    found = result.probe(layer="stack", fold=0).decision_function(X)
    np.testing.assert_allclose(found[::3], scores(result, "stack")[::3, 0], atol=1e-3)
    with pytest.raises(InputError, match="Give it a dump"):
        replace(result.probe(layer="stack"), _reading={"pooling": "last"}).decision_function(X)

    np.save(file := tmp_path / "x.npy", X[1:])
    numbered, tokens = probing_jax.load_activations(file, layer_ids=[1, 2, 3]), Tokens(X[1:], np.arange(ROWS + 1))
    probe = result.probe(layer=1)
    with pytest.raises(InputError, match="3 without numbers"):
        probe.decision_function(tokens)
    tokens.layers = numbered.layers
    for x in (numbered, tokens):
        np.testing.assert_allclose(probe.decision_function(x), probe.decision_function(X[1]), atol=1e-6)
    with pytest.raises(InputError, match="reads layer 0, but"):
        result.probe(layer="stack").decision_function(numbered)


@pytest.mark.slow
def test_a_run_resumes_with_what_it_has_fitted(halved, monkeypatch):
    (halved.folder / "all_layers.csv").unlink()
    monkeypatch.setattr("probing_jax.train.scheduler._train", None)
    monkeypatch.setattr("probing_jax.report.page.charts", lambda _: ())
    for again in (sweep(output_dir=halved.folder), probing_jax.load_results(halved.folder)):
        assert again.all_layers.equals(halved.all_layers) and again.layer_weights.equals(halved.layer_weights)


def test_a_stack_reads_all_heads_and_a_mix_says_that_it_cannot():
    result = sweep(heads := X.reshape(2, 2, ROWS, 8))
    heaviest = result.layer_weights.nlargest(2, "weight")
    assert sorted(zip(heaviest["layer"], heaviest["head"], strict=True)) == [(0, 1), (1, 1)]
    assert set(result.all_layers["method"]) == {"best_layer", "stack"}
    assert any("No mix of layers" in text for text in result.warnings)
    assert len(result.plot("layer_weights").numbers) == 4
    stack = result.probe(layer="stack", fold=1)
    np.testing.assert_allclose(stack.decision_function(heads)[1::3], scores(result, "stack")[1::3, 0], atol=1e-3)
    assert np.isfinite(stack.threshold(fpr=0.2))
    with pytest.raises(InputError, match="no mix of the logistic probe"):
        result.probe(layer="mix")


@pytest.mark.slow
def test_stages_that_differ_in_width_are_stacked_and_not_mixed(tmp_path):
    data = probing_jax.load_dataset(image_folder(tmp_path))
    model, processor = tiny_model("resnet")
    x = extract.activations(model, data, processor)
    result = probing_jax.sweep(x, data, "mass_mean", folds=2, all_layers=BOTH, controls="none")
    assert any("differ in width" in text for text in result.warnings)
    held = result.examples["fold"] == 0
    logits = result.probe(layer="stack", fold=0).decision_function(x)
    np.testing.assert_allclose(logits[held], scores(result, "stack")[held, 0], atol=1e-3)


@pytest.mark.slow
def test_a_transfer_of_numbers_is_scored_on_every_dataset_in_their_units():
    y = 1e9 + 50 * (X[1, :, 0] + X[3, :, 0])
    parts = {"a": (X[:, ::2], y[::2]), "b": (X[:, 1::2], y[1::2])}
    result = probing_jax.transfer(parts, probing_jax.Ridge(1.0), all_layers=BOTH, controls="none")
    r2 = result.all_layers.pivot(index=["train", "eval"], columns="method", values="r2")
    assert len(r2) == 4 and (r2[BOTH] > 0.85).all(axis=None) and (r2["best_layer"] < 0.7).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"all_layers": "sum"}, "stack, mix or both"),
        ({"probes": "mlp"}, "combines linear probes"),
        ({"groups": FOLDS}, "too few groups"),
    ],
)
def test_what_cannot_work_is_refused_before_any_fit(options, message):
    with pytest.raises(InputError, match=message):
        sweep(**options)
