"""On a linear concept, the default MLP keeps up with the linear probe."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks import worlds
from benchmarks.worlds import LINEAR
from probing_jax import MLP, load_probe, sweep
from probing_jax.train import calls

pytestmark = pytest.mark.slow
FOLDS = np.arange(1000) % 2


@pytest.mark.parametrize("world", ["uneven spectrum", "heavy tails", "loud direction"])
def test_it_is_near_scikit_learns_best_penalty(world):
    for seed in range(3):
        (x,), y, _ = LINEAR[world](seed)
        models = (make_pipeline(StandardScaler(), LogisticRegression(C=c, solver="newton-cholesky")) for c in (1, 1e5))
        best = max(
            cross_val_score(m, x.astype(float), y, scoring="roc_auc", cv=PredefinedSplit(FOLDS)).mean() for m in models
        )
        assert sweep(x, y, ["mlp"], folds=FOLDS, controls=[]).table.auroc.mean() > best - 0.02


def test_it_keeps_its_skip_path_with_more_labels_than_units(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 8))
    y = x @ rng.normal(size=(8, 70)) + rng.logistic(size=(400, 70)) > 1
    result = sweep(x, y, ["lda", MLP(4)], folds=FOLDS[:400], controls=[], output_dir=tmp_path)
    auroc = result.table.groupby("probe").auroc.mean()
    assert auroc["mlp"] > auroc["lda"] - 0.01 > 0.85
    saved = load_probe(tmp_path, probe="mlp", fold=0).decision_function(x[::2])
    np.testing.assert_allclose(saved, result.scores("mlp")[0, ::2], atol=1e-3)


@pytest.mark.parametrize("whiten", [False, True])
def test_unscaled_features_far_from_the_origin_are_fitted(whiten, tmp_path):
    """The network and the linear probe subtract different centres."""
    rng = np.random.default_rng(0)
    z = rng.normal(size=(1000, 130))
    x, probe = 30 * z + 500, MLP(8, scaling="none", whiten=whiten)
    result = sweep(x, z[:, 0] > 0, [probe], folds=FOLDS, controls=[], output_dir=tmp_path)
    assert result.table.accuracy.min() > 0.8
    saved = load_probe(tmp_path, probe="mlp", fold=0).decision_function(x[::2])
    np.testing.assert_allclose(saved, result.scores("mlp")[0, ::2], atol=1e-3)


@pytest.mark.parametrize("world", ["heavy tails", "loud direction"])
def test_it_keeps_up_with_the_logistic_probe_in_a_wide_layer(world, monkeypatch):
    monkeypatch.setattr(worlds, "WIDTH", 256)
    for seed in range(2):
        x, y, _ = LINEAR[world](seed)
        auroc = sweep(x, y, folds=FOLDS, controls=[]).table.groupby("probe").auroc.mean()
        assert auroc["mlp"] > auroc["logistic"] - 0.005 > 0.55


def test_the_linear_probe_is_fitted_once_and_the_mlp_scores_the_same_alone(monkeypatch):
    x, y, _ = LINEAR["clean"](0)
    alone = sweep(x, y, ["mlp"], folds=FOLDS, controls=[])
    programs, compiled = [], calls.compiled
    monkeypatch.setattr(calls, "compiled", lambda program, *rest: programs.append(program) or compiled(program, *rest))
    both = sweep(x, y, folds=FOLDS, controls=[])
    assert sorted(probe.kind for program in programs for probe in program.probes) == ["logistic", "mlp"]
    assert set(alone.table.probe) == {"mlp"}
    np.testing.assert_array_equal(alone.scores("mlp"), both.scores("mlp"))


@pytest.mark.slow
def test_it_keeps_up_with_a_logistic_probe_that_is_unsure_among_many_classes():
    tables = [sweep(*LINEAR["many classes"](seed)[:2], controls=[]).table for seed in range(3)]
    accuracy = sum(table.groupby("probe").accuracy.mean() for table in tables) / len(tables)
    assert accuracy["mlp"] > accuracy["logistic"] - 0.004
