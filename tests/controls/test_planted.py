import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import KFold, cross_val_score
from sklearn.svm import SVC, SVR

from probing_jax import sweep
from probing_jax.activations.layers import Activations, Place
from probing_jax.backend import compiling
from probing_jax.controls.planted import planted_plans
from probing_jax.studies.from_arrays import dataset_for
from tests.helpers import planned, signal

RNG = np.random.default_rng(0)
# Two loud directions, and faint ones that hold some of their products, as a curved surface would.
Z = RNG.normal(size=(1000, 2))
BENT = np.c_[Z**2, Z.prod(1)] + RNG.normal(size=(1000, 3))
X = np.c_[np.repeat(Z, 4, axis=1) + 0.1 * RNG.normal(size=(1000, 8)), BENT]


def plan_for(x, y, **flags):
    return planned(dataset_for(x, y), **flags)


def planted(y):
    x = Activations(X)
    return [plan.targets[0] for plan in planted_plans(plan_for(X, y), x, Place(0)).values()]


def held_out(model, y, metric):
    return cross_val_score(model, X, y, cv=KFold(4, shuffle=True, random_state=0), scoring=metric).mean()


@pytest.mark.parametrize("share", [0.5, 0.15])
def test_only_a_curved_model_gets_the_curved_concept(share):
    y = np.arange(1000) < 1000 * share
    linear, curved = (each[:, 0] for each in planted(y))
    assert linear.sum() == curved.sum() == y.sum()
    assert held_out(LogisticRegression(), linear, "roc_auc") > 0.99
    assert abs(held_out(LogisticRegression(), curved, "roc_auc") - 0.5) < 0.07
    assert held_out(SVC(C=10), curved, "roc_auc") > 0.9


def test_other_tasks_keep_their_kind_and_their_shares():
    classes = np.arange(1000) % 5 // 2
    linear, curved = (each[:, 0] for each in planted(classes))
    for each in (linear, curved):
        np.testing.assert_allclose(np.bincount(each.astype(int)), np.bincount(classes), atol=15)
    assert held_out(LogisticRegression(), linear, "accuracy") > 0.9
    assert held_out(LogisticRegression(), curved, "accuracy") < 0.46 < 0.65 < held_out(SVC(C=10), curved, "accuracy")

    linear, curved = (each[:, 0] for each in planted(RNG.normal(size=1000)))
    assert held_out(RidgeCV(), linear, "r2") > 0.98
    assert held_out(RidgeCV(), curved, "r2") < 0.03 and held_out(SVR(C=10), curved, "r2") > 0.7

    several = np.where(RNG.random((1000, 2)) < 0.1, np.nan, RNG.random((1000, 2)) < [0.2, 0.6])
    for each in planted(several):
        assert (np.isnan(each) == np.isnan(several)).all()
        np.testing.assert_allclose(np.nanmean(each, axis=0), np.nanmean(several, axis=0), atol=0.03)


def test_both_are_fitted_at_the_best_layer_by_the_programs_of_the_real_labels():
    x, y = signal()
    sweep(x, y, "mass_mean")
    before = set(compiling._programs)
    controls = sweep(x, y, "mass_mean", controls="planted").controls
    auroc = controls.groupby(["control", "probe"]).auroc.mean()
    assert set(compiling._programs) == before and set(controls.layer) == {2}
    assert auroc["planted_linear"].min() > 0.9 and auroc["planted_curved", "mass_mean"] < 0.65
