"""Probes with exact zeros, against scikit-learn."""

import numpy as np
import pytest
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from probing_jax import InputError, Logistic, Sparse, load_probe, sweep

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
Z = RNG.normal(size=(240, 24)) + RNG.normal(size=(240, 1))
X = Z * np.logspace(-2, 2, 24) + 3
NOISY = Z[:, :3] - Z[:, 3:6] + 0.5 * RNG.normal(size=(240, 3))
LABELS = np.where(RNG.random((240, 2)) < 0.1, np.nan, NOISY[:, :2] > 0.5)
FOLDS = np.arange(240) // 120


def agree(folder, result, name, y, *steps):
    """Yields our weights for each label of one fold, with `steps` fitted to it, once their scores are the same."""
    kernel = load_probe(folder, 0, name, fold=0).gradient(X[0]).reshape(y.shape[1], -1, 24)
    for label, column in enumerate(y.T):
        rows = (FOLDS == 1) & ~np.isnan(column)
        oracle = make_pipeline(StandardScaler(), *steps).fit(X[rows], column[rows])
        ours = result.scores(name)[0, :120].reshape(120, y.shape[1], -1)[:, label]
        np.testing.assert_allclose(ours.squeeze(), oracle.decision_function(X[:120]), atol=0.02)
        yield kernel[label]


@pytest.mark.parametrize(("y", "share"), [(LABELS, 1.0), (NOISY.argmax(1)[:, None], 0.6)], ids=["labels", "classes"])
def test_the_path_of_an_elastic_net_has_the_optimum_and_the_zeros_of_scikit_learn(y, share, tmp_path):
    probes = [Logistic(c, l1_ratio=share, class_weight="balanced") for c in (0.1, 2.0)]
    result = sweep(X, y, probes, folds=FOLDS, output_dir=tmp_path)
    assert result.table.converged.all()
    for c in (0.1, 2.0):
        saga = LogisticRegression(C=c, l1_ratio=share, class_weight="balanced", solver="saga", tol=1e-7, max_iter=9999)
        for kernel in agree(tmp_path, result, f"logistic(C={c})", y, saga):
            assert ((kernel == 0) == (saga.coef_ == 0)).all() and (kernel == 0).any()


def test_a_lasso_that_chooses_its_penalty_finds_two_features_among_many():
    x = np.random.default_rng(1).normal(size=(240, 400))
    table = sweep(x, x[:, 7] > x[:, 300], [Logistic(l1_ratio=1.0)], folds=FOLDS).table
    assert table.auroc.min() > 0.98 and table.converged.all()


@pytest.mark.parametrize("y", [LABELS, NOISY.argmax(1)[:, None]], ids=["labels", "classes"])
def test_k_features_are_selected_and_fitted_on_the_training_rows(y, tmp_path):
    result = sweep(X, y, [Sparse(1), Sparse(6)], folds=FOLDS, output_dir=tmp_path)
    for k in (1, 6):
        steps = SelectKBest(k=k), LogisticRegression(tol=1e-8)
        for kernel in agree(tmp_path, result, f"sparse(k={k})", y, *steps):
            assert (kernel.any(0) == steps[0].get_support()).all()


@pytest.mark.parametrize(
    ("probe", "message"),
    [(lambda: Sparse(25), "only 24 features"), (lambda: Sparse(0), "from 1"), (lambda: Logistic(l1_ratio=2), "0 to 1")],
)
def test_mistakes_are_named(probe, message):
    with pytest.raises(InputError, match=message):
        sweep(X, NOISY[:, 0] > 0, [probe()])
