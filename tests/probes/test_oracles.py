"""Every exact probe against scikit-learn, fold by fold."""

import os
from collections import OrderedDict

import numpy as np
import pytest
from scipy.special import log_softmax
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.linear_model import Ridge as SkRidge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from probing_jax import LDA, MLP, Logistic, MassMean, Ridge, sweep
from probing_jax.backend import compiling, linalg

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("optimised")]

QUICKLY = os.environ["XLA_FLAGS"]
N, WIDTH = 240, 24
FOLDS = np.arange(N) % 3


def raw(seed=0, n=N, width=WIDTH):
    """Correlated features with an offset, a massive dimension and a constant one; and clean latents."""
    rng = np.random.default_rng(seed)
    latent = rng.normal(size=(n, width))
    x = latent + rng.normal(size=(n, 3)) @ rng.normal(size=(3, width)) + 50
    x[:, 5] = x[:, 5] * 3000 + 20_000
    x[:, 6] = 0.1
    return x.astype(np.float32), latent


def oracle(model, x, y, folds=FOLDS, method="decision_function"):
    out = None
    for fold in np.unique(folds):
        train = (folds != fold) & ~np.isnan(y)
        fitted = make_pipeline(StandardScaler(), model).fit(x[train].astype(float), y[train])
        scores = getattr(fitted, method)(x[folds == fold].astype(float))
        out = np.zeros((len(y), *scores.shape[1:])) if out is None else out
        out[folds == fold] = scores
    return out


def logistic(c, **options):
    return LogisticRegression(C=c, solver="newton-cg", tol=1e-11, max_iter=1000, **options)


def test_penalties_in_one_call_each_reach_the_optimum():
    x, latent = raw()
    y = (latent[:, :3].sum(1) + latent[:, 6] > 0.8).astype(float)
    result = sweep(x, y, [Logistic(C=c) for c in (0.01, 1.0, 100.0)], folds=FOLDS)
    assert result.table.converged.all()
    for c in (0.01, 1.0, 100.0):
        np.testing.assert_allclose(result.scores(f"logistic(C={c})")[0], oracle(logistic(c), x, y), atol=3e-3)


def test_separable_data_with_more_dimensions_than_examples():
    x, latent = raw(n=90, width=600)
    y, folds = (latent[:, 0] > 0).astype(float), np.arange(90) % 3
    result = sweep(x, y, [Logistic(C=c, name=str(c)) for c in (1.0, 1e4)], folds=folds)
    assert result.table.converged.all()
    for c in (1.0, 1e4):
        np.testing.assert_allclose(result.scores(str(c))[0], oracle(logistic(c), x, y, folds), atol=1e-2)


@pytest.mark.parametrize("n", [3000, 4500])
def test_a_first_layer_in_which_most_texts_are_almost_alike(n):
    """The curvature lies on thousands of rows. A preconditioner from the heaviest thousand takes some 50 steps."""
    rng, folds = np.random.default_rng(0), np.arange(n) % 3
    token = np.where(rng.random(n) < 0.8, 0, rng.integers(100, size=n))
    context = rng.normal(size=(n, 128)) * np.logspace(-1, -3, 128) @ np.linalg.qr(rng.normal(size=(128, 128)))[0]
    x = (rng.normal(size=(100, 128))[token] + context).astype(np.float32)
    y = np.where(token > 0, token % 2, context[:, 0] / context[:, 0].std() + rng.normal(size=n) > 0).astype(float)
    result = sweep(x, y, [Logistic(C=1.0)], folds=folds)
    np.testing.assert_allclose(result.scores("logistic")[0], oracle(logistic(1.0), x, y, folds), 5e-3, 5e-3)
    assert result.table.converged.all() and (n > 3000 or result.table.steps.max() < 40)


def test_missing_labels_and_class_weights():
    x, latent = raw()
    y = (latent[:, :3] + latent[:, 6:7] > [0, 1, 1.5]).astype(float)
    y[np.random.default_rng(1).random(y.shape) < 0.2] = np.nan
    probes = [Logistic(C=0.5, class_weight="balanced"), Ridge(3.0), LDA(0.2)]
    models = [logistic(0.5, class_weight="balanced"), RidgeClassifier(3.0), LinearDiscriminantAnalysis("lsqr", 0.2)]
    result = sweep(x, y, probes, folds=FOLDS)
    for probe, model in zip(probes, models, strict=True):
        for label in range(3):
            expected = oracle(model, x, y[:, label])
            np.testing.assert_allclose(result.scores(probe.kind)[0, :, label], expected, atol=3e-3)


@pytest.mark.parametrize(("width", "accelerator"), [(WIDTH, False), (300, False), (300, True)])
def test_multiclass(width, accelerator, monkeypatch):
    x, latent = raw(width=width)
    y = (latent[:, :4] + [0, 0.3, 0.6, -0.5]).argmax(1).astype(float)
    probes = [LDA(0.3), Ridge(1.0), Logistic(C=1.0)]
    models = [LinearDiscriminantAnalysis("lsqr", 0.3), RidgeClassifier(1.0), logistic(1.0)]
    if accelerator:
        monkeypatch.setattr(linalg, "platform", lambda: "tpu")
        monkeypatch.setenv("XLA_FLAGS", QUICKLY)  # No user runs this program on a CPU.
        monkeypatch.setattr(compiling, "_programs", OrderedDict())
    else:  # Other tests have the logistic probe on a CPU, on wide layers and on many classes.
        del probes[-1], models[-1]
    result = sweep(x, y, probes, folds=FOLDS)
    assert result.table.converged.all()
    for probe, model in zip(probes, models, strict=True):
        ours, theirs = (log_softmax(z, axis=1) for z in (result.scores(probe.kind)[0], oracle(model, x, y)))
        np.testing.assert_allclose(ours, theirs, atol=1e-2)


@pytest.mark.parametrize("probe", [Logistic(C=1.0), Logistic()], ids=["fixed", "chosen"])
def test_many_classes(probe):
    rng, y = np.random.default_rng(0), np.arange(900.0) // 30
    x = (rng.normal(size=(900, 16)) + rng.normal(size=(30, 16))[y.astype(int)]).astype(np.float32)
    dead = 1e-33 * rng.normal(size=(900, 2)).astype(np.float32)  # As in MiniLM's last layer.
    result = sweep(np.c_[x, dead], y, [probe], folds=np.arange(900) % 2)
    expected = oracle(logistic(result.table.penalty[0]), x, y, np.arange(900) % 2)[::2]
    np.testing.assert_allclose(log_softmax(result.scores("logistic")[0, ::2], 1), log_softmax(expected, 1), atol=1e-2)
    assert result.table.converged.all() and result.table.steps.max() < 80


def test_regression():
    x, latent = raw()
    y = 100 * latent[:, :2] + 1000
    result = sweep(x, y, [Ridge(2.0, name="fixed"), "ridge", "mlp"], folds=FOLDS)
    for label in range(2):
        expected = oracle(SkRidge(2.0), x, y[:, label], method="predict")
        np.testing.assert_allclose(result.scores("fixed")[0, :, label], expected, atol=2e-2)
    assert (result.table.groupby("probe").r2.mean() > 0.6).all()


def test_mass_mean_is_one_dimensional_lda_along_the_difference_of_raw_means():
    x, latent = raw()
    x[:, 5] /= 1000
    y = (latent[:, 0] > 0.4).astype(float)
    scores = sweep(x, y, [MassMean()], folds=FOLDS).scores("mass_mean")[0]
    train, x = FOLDS != 0, x.astype(float)
    along = (x @ (x[train & (y == 1)].mean(0) - x[train & (y == 0)].mean(0)))[:, None]
    expected = LinearDiscriminantAnalysis("lsqr").fit(along[train], y[train]).decision_function(along[~train])
    np.testing.assert_allclose(scores[~train], expected, atol=1e-3)


def test_a_chosen_penalty_is_refitted_on_all_training_rows():
    x, latent = raw()
    y = (latent[:, 0] + latent[:, 6] > 0).astype(float)
    result = sweep(x, y, ["logistic"], folds=FOLDS)
    for fold, c in zip(result.table.fold, result.table.penalty, strict=True):
        expected = oracle(logistic(c), x, y)[fold == FOLDS]
        np.testing.assert_allclose(result.scores("logistic")[0, fold == FOLDS], expected, atol=3e-3)


def test_nothing_held_out_changes_an_answer():
    x, latent = raw()
    y = (latent[:, 0] + latent[:, 6] > 0).astype(float)
    spoilt = (FOLDS == 0) & (np.arange(N) >= 30)
    other_x, other_y = x.copy(), np.where(FOLDS == 0, 1 - y, y)
    other_x[spoilt] = 300 * np.random.default_rng(1).normal(size=(spoilt.sum(), WIDTH)) + 1000
    watched = (FOLDS == 0) & ~spoilt
    probes = ["logistic", MLP(linear_skip=False), "ridge", "lda", "mass_mean"]  # The skip path is the logistic probe.
    first, second = sweep(x, y, probes, folds=FOLDS), sweep(other_x, other_y, probes, folds=FOLDS)
    for probe in first.table.probe.unique():
        ours, others = first.scores(probe)[0, watched], second.scores(probe)[0, watched]
        np.testing.assert_allclose(ours, others, atol=0 if probe == "mlp" else 3e-3, err_msg=probe)
