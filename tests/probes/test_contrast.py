"""Probes on contrast pairs, which must owe nothing but a sign to the labels."""

import numpy as np
import pandas as pd
import pytest
from sklearn.decomposition import PCA, TruncatedSVD

from probing_jax import InputError, load_dataset, load_probe, sweep

pytestmark = pytest.mark.slow

PAIRS, FOLDS = np.arange(400) // 2, np.arange(400) // 200
ORDERED = np.arange(400) % 2
MIXED = ORDERED ^ (np.random.default_rng(1).random(200) < 0.6)[PAIRS]


def planted(y, truth=3.0, template=0.0, nuisance=0.0):
    rng = np.random.default_rng(0)
    x = 0.5 * rng.normal(size=(400, 48)) + 5
    x[:, 3:] += rng.normal(size=(200, 45))[PAIRS]
    x[:, :3] += np.c_[truth * y, template * ORDERED, nuisance * rng.normal(size=400)]
    return x @ np.linalg.qr(rng.normal(size=(48, 48)))[0]


def run(x, y, **keywords):
    return sweep(x, y, ["ccs", "pca"], folds=FOLDS, groups=PAIRS, **keywords)


@pytest.mark.parametrize(
    ("y", "x", "oracle"),
    [(ORDERED, planted(ORDERED, nuisance=1), TruncatedSVD), (MIXED, planted(MIXED, template=10), PCA)],
    ids=["in-order-of-label", "two-templates"],
)
def test_the_concept_is_found_and_not_the_template(y, x, oracle, tmp_path):
    result = run(x, y, output_dir=tmp_path)
    assert result.table.auroc.min() > 0.97 and result.table.accuracy.min() > 0.9 and result.table.converged.all()
    direction = load_probe(tmp_path, probe="pca", fold=0).gradient(x[0])[0]
    expected = oracle(1).fit(x[200::2] - x[201::2]).components_[0]
    assert abs(direction @ expected) / np.linalg.norm(direction) > 0.995


@pytest.mark.parametrize(("y", "template"), [(ORDERED, 0), (MIXED, 10)], ids=["in-order-of-label", "two-templates"])
def test_labels_change_only_the_sign(y, template):
    x = planted(y, template=template, nuisance=1)
    real, flipped, shuffled = (run(x, each) for each in (y, 1 - y, np.random.default_rng(2).permutation(y)))
    for name in ("ccs", "pca"):
        np.testing.assert_array_equal(flipped.scores(name), -real.scores(name))
        np.testing.assert_array_equal(abs(shuffled.scores(name)), abs(real.scores(name)))


def test_pairs_from_columns_keep_their_concept_beside_a_two_valued_nuisance():
    texts = {side: [f"{side} {i}" for i in range(200)] for side in ("bad", "good")}
    data = load_dataset(pd.DataFrame(texts), pair_columns=["bad", "good"])
    x = planted(ORDERED)
    x[::2, 5] += np.random.default_rng(3).choice([-2, 2], 200)
    assert sweep(x, data, ["pca"], folds=FOLDS).table.auroc.min() > 0.97


def test_outliers_do_not_become_the_leading_direction():
    x = planted(MIXED, template=10)
    x[[7, 301]] *= 1000
    assert run(x, MIXED).table.auroc.min() > 0.96


def test_the_place_in_a_pair_does_not_reach_held_out_scores():
    assert abs(run(planted(ORDERED, truth=0), ORDERED).table.auroc - 0.5).max() < 0.12  # Three standard errors.


def test_rows_that_are_not_paired_are_refused():
    with pytest.raises(InputError, match=r"ccs probe .*pairs"):
        sweep(planted(ORDERED), ORDERED, ["ccs"])
