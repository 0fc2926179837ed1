"""The exact probes on outliers, sparse features and ill-conditioned layers."""

import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.worlds import LINEAR
from probing_jax import LDA, InputError, Logistic, Ridge, load_probe, sweep

FOLDS = np.arange(1000) % 5
EXACT = ["logistic", "ridge", "lda", "mass_mean"]
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


def run(x, y, probes, **keywords):
    return sweep(x, y, probes, folds=FOLDS[: len(y)], controls=[], **keywords)


def auroc(x, y, probes):
    return run(x, y, probes).table.groupby("probe").auroc.mean()


def oracle(x, y, *steps):
    model, folds = make_pipeline(*steps), PredefinedSplit(FOLDS[: len(y)])
    return cross_val_predict(model, x.astype(float), y, cv=folds, method="decision_function")


def oracle_auroc(x, y, *steps):
    scores = oracle(x, y, *steps)
    return np.mean([roc_auc_score(y[fold == FOLDS], scores[fold == FOLDS]) for fold in range(5)])


@pytest.mark.parametrize("name", ["outlier rows", "extreme outlier rows", "sinks", "huge cell"])
def test_a_few_outliers_cost_no_probe_more_than_their_own_rows(name):
    clean, dirty = (auroc(*LINEAR[each](1)[:2], EXACT) for each in ("clean", name))
    np.testing.assert_allclose(dirty, clean, atol=0.01)


def test_a_saved_probe_is_affine_and_gives_the_held_out_scores_of_outliers_too(tmp_path):
    [x], y, _ = LINEAR["many sinks"](0)
    scores = run(x, y, ["logistic"], output_dir=tmp_path).scores("logistic")[0, FOLDS == 0]
    probe = load_probe(tmp_path, fold=0)
    affine = x[FOLDS == 0] @ probe.gradient(x[0])[0] + probe.decision_function(np.zeros(32))
    np.testing.assert_allclose(scores, affine, rtol=1e-4, atol=1e-3)


def test_sparse_features_score_as_they_do_raw():
    [x], y, _ = LINEAR["sparse features"](0)
    raw = oracle_auroc(x, y, LogisticRegression())
    ours = auroc(x, y, [Logistic(C=1.0, name="fixed"), Logistic(name="chosen")])
    assert ours["fixed"] > raw - 0.01 and ours["chosen"] > oracle_auroc(x, y, LogisticRegression(C=0.03)) - 0.015
    assert oracle_auroc(x, y, StandardScaler(), LogisticRegression()) < raw - 0.1


@pytest.mark.parametrize("name", ["uneven spectrum", "loud direction"])
@pytest.mark.parametrize("seed", range(3))
def test_a_chosen_penalty_reaches_faint_directions(name, seed):
    [x], y, _ = LINEAR[name](seed)
    best = oracle_auroc(x, y, StandardScaler(), RidgeClassifier(1e-6))
    assert (auroc(x, y, EXACT).drop("mass_mean") > best - 0.02).all()


@pytest.mark.parametrize(("rows", "width"), [(1000, 64), (150, 200)])
def test_closed_forms_survive_a_direction_that_is_thousands_of_times_the_rest(rows, width):
    rng = np.random.default_rng(0)
    z, loud = rng.normal(size=(rows, width)), rng.normal(size=width)
    x = (z + 3000 * rng.normal(size=(rows, 1)) * loud / np.linalg.norm(loud)).astype(np.float32)
    y = z[:, :3].sum(1) + rng.logistic(size=rows) > 0
    result = run(x, y, [Ridge(1e-3), LDA(1e-4)])
    for name, model in {"ridge": RidgeClassifier(1e-3), "lda": LinearDiscriminantAnalysis("lsqr", 1e-4)}.items():
        expected = oracle(x, y, StandardScaler(), model)
        np.testing.assert_allclose(result.scores(name)[0], expected, atol=0.02 * expected.std(), err_msg=name)


def test_without_scaling_the_probes_are_sklearns_on_raw_features():
    [x], y, _ = LINEAR["clean"](0)
    x = x * np.logspace(-2, 1, 32, dtype=np.float32) + 3
    result = run(x, y, [Logistic(C=0.1, scaling="none"), Ridge(30.0, scaling="none"), LDA(0.1, scaling="none")])
    models = {
        "logistic": LogisticRegression(C=0.1, solver="newton-cholesky", tol=1e-10),
        "ridge": RidgeClassifier(30.0),
        "lda": LinearDiscriminantAnalysis("lsqr", 0.1),
    }
    for name, model in models.items():
        np.testing.assert_allclose(result.scores(name)[0], oracle(x, y, model), atol=3e-3, err_msg=name)


@pytest.mark.parametrize("name", ["sinks", "loud direction"])
def test_erasure_leaves_a_linear_probe_at_chance(name):
    x, y, _ = LINEAR[name](0)
    result = sweep(x, y, ["ridge"], folds=FOLDS, controls=["erasure"])
    assert abs(result.controls.query("control == 'erased'").auroc.mean() - 0.5) < 0.05


def test_an_unknown_scaling_is_refused():
    with pytest.raises(InputError, match="'robust', 'standardise'"):
        Ridge(scaling="whiten")
