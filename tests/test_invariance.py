"""What must not change a sweep's scores, best layers or verdicts. Each task has one shape, and so compiles once."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

from probing_jax import Logistic, Ridge, sweep

EXAMPLES, WIDTH = 240, 6
FOLDS = np.arange(EXAMPLES) % 3
PROBES = {
    "binary": ("logistic", "mlp"),
    "multiclass": ("logistic", "lda", "ridge"),
    "multilabel": (Logistic(C=1.0), Ridge(alpha=1.0)),
    "regression": ("ridge", "mlp"),
}
pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.parametrize("seed", [0, 1])]


def world(task, seed):
    """Two layers. The first holds a little of one factor, and the second much of the two others.

    Where there is an MLP the concept is bent, so that its verdict is far from any threshold.
    """
    rng = np.random.default_rng(seed)
    x, factors = rng.normal(size=(2, EXAMPLES, WIDTH)), rng.normal(size=(EXAMPLES, 3))
    x[0, :, 0] += 0.6 * factors[:, 0]
    x[1, :, :2] += 3 * factors[:, 1:]
    a, b, c = factors.T
    labels = {
        "binary": (b * (c + 0.3) > 0).astype(int),
        "multiclass": np.c_[b, c, np.full(EXAMPLES, 0.3)].argmax(axis=1),
        "multilabel": pd.DataFrame(factors > 0, columns=list("abc")),
        "regression": pd.DataFrame({"a": a, "b": b + 1.3 * np.abs(c), "c": c + 1.3 * np.abs(b)}),
    }
    return x, labels[task]


def probed(task, probes, x, labels):
    return sweep(x, labels, list(probes), folds=FOLDS, task=task, controls=["baselines"])


@cache
def plain(task, probes, seed):
    return probed(task, probes, *world(task, seed))


def assert_unchanged(task, seed, x, labels, probes=None):
    probes, metric = probes or PROBES[task], "r2" if task == "regression" else "auroc"
    both = probed(task, probes, x, labels), plain(task, probes, seed)
    scores = [result.table.groupby(["probe", "layer", "label"])[metric].mean() for result in both]
    names = list(both[0].table["probe"].unique())
    for name in names:
        if name == "mlp":  # It starts at random and amplifies rounding, most of all where it has only noise to fit.
            assert scores[0][name][1].mean() == pytest.approx(scores[1][name][1].mean(), abs=0.03)
        else:
            np.testing.assert_allclose(scores[0][name], scores[1][name], atol=0.003, err_msg=name)
        assert both[0].best_layer(name).by_fold == both[1].best_layer(name).by_fold
    np.testing.assert_allclose(*(np.sort(result.controls[metric]) for result in both), atol=1e-4)
    for name in names[1:]:
        assert len({result.compare(name, names[0]).verdict for result in both}) == 1


@pytest.mark.parametrize("task", PROBES)
@pytest.mark.parametrize(("dtype", "decades", "offset"), [(np.float32, 6, 100), (np.float64, 12, 1e9)])
@pytest.mark.slow
def test_units_and_offsets_of_features(seed, task, dtype, decades, offset):
    (x, labels), rng = world(task, seed), np.random.default_rng(100 + seed)
    units = 10.0 ** rng.uniform(-decades, decades, (2, 1, WIDTH))
    assert_unchanged(task, seed, ((x + offset * rng.normal(size=units.shape)) * units).astype(dtype), labels)


@pytest.mark.parametrize(
    ("units", "offsets"), [([1e3, 1, 1], 0), ([1e-9, 1e-12, 1e-15], 0), ([1e20, 1, 1e-25], 0), (50, [1.7e9, -1e12, 0])]
)
@pytest.mark.slow
def test_units_and_offsets_of_targets(seed, units, offsets):
    x, labels = world("regression", seed)
    assert_unchanged("regression", seed, x, labels * units + offsets)


@pytest.mark.parametrize(
    ("task", "names"),
    [
        ("binary", ["no", "yes"]),
        ("binary", ["zebra", "ant"]),
        ("multiclass", ["T", "F", "N"]),
        ("multiclass", ["pos", "neg", "0"]),
        ("multiclass", [30, -2, 7]),
    ],
)
@pytest.mark.slow
def test_names_of_classes(seed, task, names):
    """Without the MLP: classes in another order meet other random weights, as under another seed."""
    x, labels = world(task, seed)
    assert_unchanged(task, seed, x, np.array(names)[labels], PROBES["multiclass"])


@pytest.mark.parametrize("task", ["multilabel", "regression"])
@pytest.mark.slow
def test_order_of_labels(seed, task):
    """Another order may draw another inner split, as another seed would, so the penalties are fixed."""
    x, labels = world(task, seed)
    probes = (Ridge(alpha=1.0), Ridge(alpha=1e3, name="strong")) if task == "regression" else None
    assert_unchanged(task, seed, x, labels[list("cab")], probes)
