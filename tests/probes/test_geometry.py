"""The default recipe's verdict on concepts whose shape is known."""

import numpy as np
import pytest

from probing_jax import Linear, sweep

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
def test_the_mlp_is_better_only_where_the_concept_is_not_linear(concept, awkward):
    result = sweep(*planted(concept, awkward), folds=np.arange(800) % 4)
    assert (result.compare("mlp", "logistic").verdict == "better") == (concept in ("xor", "ring"))
    assert result.table.query("probe == 'logistic'").converged.all()


def test_an_under_trained_linear_probe_does_not_pass_for_non_linearity():
    weak = Linear(name="logistic", bias=False, epochs=2, learning_rate=1e-4)
    comparison = sweep(*planted("linear", True), [weak, "mlp"], folds=np.arange(800) % 4).compare("mlp", "logistic")
    assert comparison.difference > 0.1 and comparison.verdict == "inconclusive"


@pytest.mark.parametrize("strength", [5, 30])
def test_strong_directions_that_hide_a_linear_concept_do_not_end_the_search_for_a_penalty(strength):
    rng = np.random.default_rng(0)
    x, y = planted("separable", False)
    x += strength * rng.normal(size=(800, 4)) @ rng.normal(size=(4, 24))
    result = sweep(x, y, folds=np.arange(800) % 4)
    assert result.table.query("probe == 'logistic'").auroc.min() > 0.85
    assert result.compare("mlp", "logistic").verdict != "better"


def test_a_gradient_trained_linear_probe_that_stalls_is_no_evidence_of_non_linearity():
    stalled = Linear(name="logistic", learning_rate=1e-7)
    result = sweep(*planted("linear", False), [stalled, "mlp"], folds=np.arange(800) % 4)
    assert "not solved to an optimum" in result.compare("mlp", "logistic").note
    assert "need not be non-linearity" in result._repr_html_()
