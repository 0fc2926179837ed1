import numpy as np
import pytest
from sklearn.model_selection import StratifiedGroupKFold

from probing_jax.data.splits import assign_folds, balance, hold_out, subsample
from probing_jax.errors import InputError


def random_problem(seed):
    rng = np.random.default_rng(seed)
    count = int(rng.integers(30, 400))
    task = ["binary", "multiclass", "multilabel", "regression"][seed % 4]
    values = {
        "binary": rng.random((count, 1)) < rng.uniform(0.1, 0.9),
        "multiclass": rng.integers(0, 6, (count, 1)),
        "multilabel": rng.random((count, 7)) < np.geomspace(0.01, 0.6, 7),
        "regression": rng.normal(size=(count, 1)),
    }[task].astype(np.float32)
    values[rng.random(values.shape) < 0.02] = np.nan
    return values, task, rng.zipf(1.3, count) % 97


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("stratify", [True, False])
def test_groups_stay_whole_and_no_part_is_empty(seed, stratify):
    values, task, groups = random_problem(seed)
    folds = assign_folds(values, task, 5, groups=groups, seed=seed, stratify=stratify)
    held = hold_out(values, task, 0.05, groups=groups, seed=seed, stratify=stratify)

    assert set(folds) == set(range(5))
    assert 0 < held.sum() < len(held)
    for group in set(groups):
        assert len(set(folds[groups == group])) == len(set(held[groups == group])) == 1
    np.testing.assert_array_equal(folds, assign_folds(values, task, 5, groups=groups, seed=seed, stratify=stratify))


@pytest.mark.parametrize("seed", range(20))
def test_single_rows_are_spread_as_evenly_as_can_be(seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, rng.integers(2, 7), rng.integers(40, 300))
    folds = assign_folds(labels[:, None], "multiclass", 4, seed=seed)
    held = hold_out(labels[:, None], "multiclass", 0.2, seed=seed)

    assert np.ptp(np.bincount(folds)) <= 1
    for label in set(labels):
        assert np.ptp(np.bincount(folds[labels == label], minlength=4)) <= 1
        assert abs(held[labels == label].sum() - 0.2 * (labels == label).sum()) < 1


def test_grouped_folds_are_about_as_even_as_scikit_learns():
    ours, theirs = [], []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        groups = np.repeat(np.arange(60), rng.geometric(0.15, 60))
        labels = (rng.random(len(groups)) < rng.beta(0.3, 0.9, 60)[groups]).astype(int)
        folds = assign_folds(labels[:, None], "binary", 5, groups=groups, seed=seed)
        ours.append(np.std([np.bincount(labels[folds == fold]) for fold in range(5)], axis=0))
        tests = StratifiedGroupKFold(5, shuffle=True, random_state=seed).split(labels, labels, groups)
        theirs.append(np.std([np.bincount(labels[test]) for _, test in tests], axis=0))
    assert np.mean(ours) <= 1.1 * np.mean(theirs)


@pytest.mark.parametrize("seed", range(5))
def test_rare_labels_reach_every_fold(seed):
    rng = np.random.default_rng(seed)
    values = np.zeros((1000, 12), np.float32)
    for label, count in enumerate([0, 4, 4, 5, 8, 9, 20, 50, 120, 300, 500, 996]):
        values[rng.choice(1000, count, replace=False), label] = 1
    folds = assign_folds(values, "multilabel", 4, seed=seed)

    positives = np.array([values[folds == fold].sum(axis=0) for fold in range(4)])
    assert np.ptp(positives[:, :7], axis=0).max() <= 1
    assert np.ptp(positives, axis=0).max() <= 4
    assert np.bincount(folds[values[:, -1] == 0]).tolist() == [1, 1, 1, 1]


def test_regression_folds_each_span_the_range():
    values = np.arange(200, dtype=np.float32)[:, None]
    folds = assign_folds(values, "regression", 5)
    for fold in range(5):
        assert np.bincount(np.flatnonzero(folds == fold) // 20).tolist() == [4] * 10


@pytest.mark.parametrize("groups", [None, np.repeat(np.arange(20), np.arange(1, 21))])
def test_another_seed_gives_another_partition(groups):
    values = np.arange(210)[:, None] % 2
    first, second = (assign_folds(values, "binary", 3, groups=groups, seed=seed) for seed in (0, 1))
    assert len(set(zip(first, second, strict=True))) > 3


def test_plain_folds_ignore_the_labels():
    first, second = (assign_folds(np.arange(50)[:, None] % k, "multiclass", 4, stratify=False) for k in (2, 3))
    np.testing.assert_array_equal(first, second)
    assert np.bincount(first).tolist() == [13, 13, 12, 12]


def test_impossible_splits_are_refused():
    values = np.arange(12)[:, None] % 2
    with pytest.raises(InputError, match=r"3 groups .* 5 folds"):
        assign_folds(values, "binary", 5, groups=np.arange(12) % 3)
    with pytest.raises(InputError, match=r"each of 12 examples.*\[11\]"):
        assign_folds(values, "binary", 2, groups=np.arange(11))
    with pytest.raises(InputError, match="one group"):
        hold_out(values, "binary", 0.2, groups=["a"] * 12)


def test_balancing_keeps_the_whole_of_the_smallest_class():
    labels = np.repeat([0.0, 1, 2, np.nan], [50, 7, 20, 3])
    chosen = balance(labels[:, None], "multiclass", 0)
    assert len(set(chosen)) == 21
    assert np.bincount(labels[chosen].astype(int)).tolist() == [7, 7, 7]
    assert set(chosen) != set(balance(labels[:, None], "multiclass", 1))


@pytest.mark.parametrize("seed", range(12))
def test_a_subsample_has_the_size_asked_for(seed):
    values, task, _ = random_problem(seed)
    assert len(set(subsample(values, task, 17, seed))) == 17
    assert len(subsample(values, task, 1000, seed)) == len(values)


def test_a_subsample_keeps_the_class_shares():
    labels = np.repeat([0, 1], [900, 100])
    assert labels[subsample(labels[:, None], "binary", 50, 0)].sum() == 5
