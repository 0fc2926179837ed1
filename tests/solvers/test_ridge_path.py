import numpy as np
from sklearn.linear_model import Ridge

from probing_jax.solvers import ridge_path
from probing_jax.solvers.features import Dense


def test_a_shifted_penalty_is_scikit_learns_ridge_on_the_whole_and_on_each_half(monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 120)).astype(np.float32)
    y, half = x[:, :20].sum(1) + 3 * rng.normal(size=100).astype(np.float32), np.arange(100) % 2 == 0
    monkeypatch.setattr(ridge_path, "_PENALTIES", np.array([0, 200], np.float32))
    kernel, crossed = ridge_path.crossed_ridge(Dense(x), y[None], np.ones((1, 100), np.float32), np.float32(half))

    def fit(rows):
        return Ridge(200, fit_intercept=False).fit(x[rows], y[rows]).coef_

    expected = np.where(half, x @ fit(~half), x @ fit(half))
    size = np.sqrt(np.mean(expected**2))
    np.testing.assert_allclose(crossed[0], expected / size, atol=1e-3)
    np.testing.assert_allclose(kernel[0], fit(slice(None)) / size, atol=1e-3)
