import jax
import numpy as np
import pytest
import torch
from concept_erasure import LeaceEraser

from probing_jax import MLP, sweep
from probing_jax.solvers.features import Dense
from probing_jax.solvers.leace import fit_eraser
from probing_jax.solvers.preprocessing import preprocess

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("classes", [2, 4])
def test_the_eraser_matches_concept_erasure_on_rows_that_it_never_saw(classes):
    rng = np.random.default_rng(0)
    z = np.eye(classes)[rng.integers(classes, size=400)]
    x = (rng.normal(size=(400, 12)) + z @ rng.normal(size=(classes, 12))) @ (np.eye(12) + 0.2) * np.logspace(
        0, 2, 12
    ) + 9
    mask = (np.arange(400) < 300).astype(np.float32)
    concepts = (z[:300] - z[:300].mean(0)).astype(np.float32)

    @jax.jit
    def erased(x):
        return fit_eraser(Dense(x), np.arange(300), concepts, preprocess(Dense(x), mask, "robust"))(x)

    ours = erased(x.astype(np.float32))
    exact = {"shrinkage": False, "constrain_cov_trace": False, "svd_tol": 1e-6}
    theirs = LeaceEraser.fit(torch.tensor(x[:300]), torch.tensor(z[:300]), **exact)(torch.tensor(x))
    np.testing.assert_allclose(ours / x.std(0), theirs.numpy() / x.std(0), atol=1e-3)


def test_erasure_leaves_what_is_not_linear_and_nothing_else():
    rng = np.random.default_rng(0)
    y = np.arange(900) % 2
    x = rng.normal(size=(2, 900, 8))
    x[:, :, 0] += 2 * y
    x[1, :, 1] *= 1 + 3 * y
    result = sweep(x, y, ["lda", MLP(32, epochs=30, patience=0)], folds=3, controls=["erasure"])
    auroc = result.controls.groupby(["control", "probe", "layer"]).auroc.mean()
    assert result.table.auroc.min() > 0.85 and auroc["erased", "mlp", 1] > 0.75
    assert (auroc.drop(("erased", "mlp", 1)) - 0.5).abs().max() < 0.08
