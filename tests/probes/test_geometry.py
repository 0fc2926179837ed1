"""The default recipe's verdict on concepts whose shape is known."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from probing_jax import Linear, sweep
from tests.helpers import signal

pytestmark = pytest.mark.slow
CONCEPTS = {
    "xor": lambda z, noise: z[:, 0] * z[:, 1] > 0,
    "ring": lambda z, noise: np.square(z[:, :2]).sum(1) > 1.386,
    "linear": lambda z, noise: z[:, :3].sum(1) + noise > 0.8,
    "separable": lambda z, noise: z[:, :3].sum(1) > 0,
    "noise": lambda z, noise: noise > 0,
}


def planted(concept, awkward, seed=0):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(800, 24))
    x = z @ np.linalg.qr(rng.normal(size=(24, 24)))[0]
    if awkward:
        x += 100
        x[:, 3] *= 5000
    return x, CONCEPTS[concept](z, rng.normal(size=800))


@pytest.mark.parametrize("awkward", [False, True], ids=["plain", "offset-and-massive"])
@pytest.mark.parametrize("concept", CONCEPTS)
@pytest.mark.usefixtures("optimised")
def test_the_mlp_is_better_only_where_the_concept_is_not_linear(concept, awkward):
    result = sweep(*planted(concept, awkward), folds=np.arange(800) % 4)
    assert (result.compare("mlp", "logistic").verdict == "better") == (concept in ("xor", "ring"))
    assert result.table.query("probe == 'logistic'").converged.all()


def hard(name, seed=1):
    """Worlds of 1,200 x 32 in which plain training fails."""
    rng = np.random.default_rng(seed)
    z, rotation = rng.normal(size=(1200, 32)), np.linalg.qr(rng.normal(size=(32, 32)))[0]
    if name == "faint product":
        return z * np.r_[1, 0.1, 0.1, np.ones(29)] @ rotation, z[:, 0] + 2 * z[:, 1] * z[:, 2] > 0
    if name == "uneven line":
        return z * np.logspace(-3, 0, 32) @ rotation, z[:, :3].sum(1) + 0.5 * rng.normal(size=1200) > 0
    return z * np.where(np.arange(1200) % 200 == 7, 1e4, 1)[:, None], z[:, 0] * z[:, 1] > 0


@pytest.mark.parametrize("name", ["faint product", "uneven line", "outliers"])
def test_the_default_mlp_finds_faint_directions_and_ignores_outliers(name):
    table = sweep(*hard(name), ["mlp"], folds=np.arange(1200) % 3).table
    assert table.auroc.mean() > 0.9 and table.converged.all() and (table.ended == "schedule_done").all()


def test_the_default_mlp_keeps_a_rare_flag_and_survives_a_nearly_dead_unit():
    x, y = np.zeros((1200, 32)), np.arange(1200) % 40 == 1
    x[:, 0], x[:, 1], x[1, 1] = y, 1e-25 * np.random.default_rng(0).random(1200), 1
    assert sweep(x, y, ["mlp"], folds=np.arange(1200) % 3).table.auroc.min() > 0.99


def test_the_default_mlp_keeps_up_on_linear_concepts_with_few_rows_for_their_width():
    rng = np.random.default_rng(1)
    z, rotation = rng.normal(size=(600, 300)), np.linalg.qr(rng.normal(size=(300, 300)))[0]
    loud = 10 * rng.normal(size=(600, 4)) @ rng.normal(size=(4, 300))
    x = np.stack([z, z * np.roll(np.logspace(0, -2, 300), -40) @ rotation, z + loud])
    table = sweep(x, z[:, :3].sum(1) + 0.5 * rng.normal(size=600) > 0, folds=np.arange(600) % 5).table
    auroc = table.groupby(["probe", "layer"]).auroc.mean()
    assert (auroc["logistic"] > 0.75).all() and (auroc["mlp"] > auroc["logistic"] - 0.02).all()


def test_the_default_mlp_keeps_up_on_a_linear_concept_with_very_few_rows():
    auroc = sweep(*signal(), groups=np.arange(180) // 6).table.groupby("probe").auroc.mean()
    assert auroc["mlp"] > auroc["logistic"] - 0.02


def test_the_chosen_penalty_is_nearly_the_best_in_hindsight():
    rng, groups = np.random.default_rng(0), np.arange(900) // 6
    shared, own = rng.normal(size=(150, 60))[groups], rng.normal(size=(900, 60))
    x = (shared + 0.5 * own) * np.logspace(0, -1, 60) @ np.linalg.qr(rng.normal(size=(60, 60)))[0]
    y = (shared + 0.5 * own)[:, 10:30].sum(1) + 2 * rng.normal(size=150)[groups] > 0
    chosen = sweep(x, y, ["logistic"], folds=groups % 5, groups=groups).table.auroc.mean()
    models = [make_pipeline(StandardScaler(), LogisticRegression(C=c)) for c in np.logspace(-3, 1, 9)]
    fixed = [cross_val_score(model, x, y, scoring="roc_auc", cv=PredefinedSplit(groups % 5)).mean() for model in models]
    assert chosen > max(fixed) - 0.01 > min(fixed)


@pytest.mark.usefixtures("optimised")
def test_an_under_trained_linear_probe_does_not_pass_for_non_linearity():
    weak = Linear(name="logistic", bias=False, epochs=2, learning_rate=1e-4)
    comparison = sweep(*planted("linear", True), [weak, "mlp"], folds=np.arange(800) % 4).compare("mlp", "logistic")
    assert comparison.difference > 0.1 and comparison.verdict == "inconclusive"


@pytest.mark.parametrize("strength", [5, 30])
@pytest.mark.usefixtures("optimised")
def test_strong_directions_that_hide_a_linear_concept_do_not_end_the_search_for_a_penalty(strength):
    rng = np.random.default_rng(0)
    x, y = planted("separable", False)
    x += strength * rng.normal(size=(800, 4)) @ rng.normal(size=(4, 24))
    result = sweep(x, y, folds=np.arange(800) % 4)
    assert result.table.query("probe == 'logistic'").auroc.min() > 0.85
    assert result.compare("mlp", "logistic").verdict != "better"


@pytest.mark.usefixtures("optimised")
def test_a_gradient_trained_linear_probe_that_stalls_is_no_evidence_of_non_linearity():
    stalled = Linear(name="logistic", learning_rate=1e-7)
    result = sweep(*planted("linear", False), [stalled, "mlp"], folds=np.arange(800) % 4)
    assert "not solved to an optimum" in result.compare("mlp", "logistic").note
    assert "This run cannot tell" in result._repr_html_()
