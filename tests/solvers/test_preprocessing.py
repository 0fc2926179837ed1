"""The shared preprocessing against scikit-learn's, on clean rows and on dirty ones."""

from functools import partial

import jax
import numpy as np
import pytest
from sklearn.preprocessing import StandardScaler

from benchmarks.worlds import LINEAR
from probing_jax.solvers.blocks import Blocks
from probing_jax.solvers.features import Dense
from probing_jax.solvers.fits import Task
from probing_jax.solvers.preprocessing import preprocess

TRAIN = np.arange(1000) % 5 > 0


@partial(jax.jit, static_argnums=(1, 2))
def fitted(x, scaling="robust", block=0):
    layer = Blocks.of(x, block) if block else Dense(x)
    preprocessing = preprocess(layer, TRAIN.astype(np.float32), scaling)
    return preprocessing, preprocessing.rows(layer).take()


def layer(name):
    return LINEAR[name](0).x[0]


def clean_layers():
    rng, x = np.random.default_rng(0), layer("clean")
    return {
        "normal": x,
        "units and offsets": (x + 100) * np.logspace(-15, 20, 32),
        "rectified": np.maximum(x, 0),
        "a rare flag and a constant": np.c_[x[:, 2:], rng.random(1000) < 0.02, np.full(1000, 7.0)],
        "most rows are copies": np.where(rng.random((1000, 1)) < 0.85, x[0], x),
    }


@pytest.mark.parametrize("name", clean_layers())
@pytest.mark.slow
def test_clean_rows_are_standardised_as_by_sklearn(name):
    x = clean_layers()[name].astype(np.float32)
    expected = StandardScaler().fit(x[TRAIN].astype(float)).transform(x.astype(float))
    np.testing.assert_allclose(fitted(x)[1], expected, atol=1e-4)


@pytest.mark.parametrize("name", ["outlier rows", "extreme outlier rows", "sinks", "many sinks", "huge cell"])
def test_outliers_alone_are_shrunk_and_leave_the_scales_nearly_clean(name):
    x, clean = layer(name), layer("clean")
    preprocessing, rows = fitted(x)
    np.testing.assert_array_equal(preprocessing.shrink < 1, (x != clean).any(1))
    assert np.abs(rows).max() < 8 and np.median(preprocessing.scale.inverse) > 0.95
    np.testing.assert_allclose([rows[TRAIN].mean(0), rows[TRAIN].std(0) - 1], 0, atol=1e-4)


def test_plain_standardisation_keeps_the_outliers():
    x = layer("sinks")
    expected = StandardScaler().fit(x[TRAIN].astype(float)).transform(x.astype(float))
    np.testing.assert_allclose(fitted(x, "standardise")[1], expected, atol=1e-4)


def test_the_features_of_a_sparse_layer_share_one_scale():
    inverse = np.asarray(fitted(layer("sparse features"))[0].scale.inverse)
    assert np.mean(inverse[inverse > 0] == np.median(inverse[inverse > 0])) > 0.99


def test_held_out_rows_have_no_say():
    x = layer("sinks")
    spoilt = np.where(TRAIN[:, None], x, 1e6 * x + 5)
    np.testing.assert_array_equal(fitted(x)[1][TRAIN], fitted(spoilt)[1][TRAIN])


@pytest.mark.slow
def test_a_layer_in_blocks_gives_the_same():
    x = layer("sinks")
    np.testing.assert_allclose(fitted(x, "robust", 200)[1], fitted(x)[1], atol=1e-5)


def test_a_linear_law_holds_for_the_shrunk_rows():
    x, w = layer("outlier rows"), np.linspace(-1, 1, 32, dtype=np.float32)
    preprocessing, rows = fitted(x)
    y = preprocessing.targets(Task("regression", 1), (x @ w)[None], TRAIN.astype(np.float32))[0]
    np.testing.assert_allclose(y - y[TRAIN].mean(), rows @ (w / preprocessing.scale.inverse), atol=1e-3)


def test_masks_that_share_a_pass_are_each_standardised_by_their_own_rows():
    """Also where the last lies far from the first, and where a row of the second alone overflows when squared."""
    x = layer("clean").astype(np.float32)
    rows = np.arange(1000)
    masks = np.stack([rows < 400, rows < 500, (rows > 100) & (rows < 450), rows >= 500])
    together = jax.jit(lambda x: preprocess(Dense(x), masks.astype(np.float32), "standardise").scale)
    far, overflowing = x + np.float32(1e4) * masks[3][:, None], x.copy()
    overflowing[470] = 1e22
    for values, checked in ((x, [0, 1, 2, 3]), (far, [0, 1, 2, 3]), (overflowing, [0, 2, 3])):
        scale = together(values)
        for i in checked:
            expected = StandardScaler().fit(values[masks[i]].astype(float))
            np.testing.assert_allclose(scale.mean[i], expected.mean_, rtol=1e-6, atol=1e-5)
            np.testing.assert_allclose(scale.inverse[i], 1 / expected.scale_, rtol=1e-5)
