"""The splits of a sweep, and what travels with its examples."""

from dataclasses import replace

import numpy as np
import pytest

from probing_jax import InputError, load_dataset, sweep
from probing_jax.settings.study import Study
from probing_jax.studies.planning import pairs_of
from probing_jax.studies.sources import chosen_rows
from tests.helpers import planned, signal

X, Y = signal()
SPLIT = np.repeat(["train", "dev", "test"], [120, 24, 36])
TABLE = {"text": [f"Text {i}" for i in range(180)], "label": Y, "split": SPLIT, "id": np.arange(180) + 1000}
DATA = load_dataset(TABLE | {"kind": ["a", "a", "b"] * 60}, text_column="text", label_columns="label")


@pytest.mark.slow
def test_each_repeat_with_new_folds_is_the_sweep_of_its_own_seed():
    both = sweep(X, Y, "mass_mean", repeats=2, resplit=True)
    for seed, folds in enumerate(both._run.real[0].split_folds):
        alone = sweep(X, Y, "mass_mean", seed=seed)
        np.testing.assert_array_equal(folds, alone.examples.fold)
        np.testing.assert_allclose(both.table.query(f"seed == {seed}").auroc, alone.table.auroc)
    with pytest.raises(InputError, match="needs a number of folds"):
        sweep(X, Y, repeats=2, resplit=True, holdout=0.2)


def test_the_official_split_is_scored_on_its_test_rows_or_else_its_dev_rows():
    examples = DATA
    for data, test in ((examples, range(144, 180)), (examples.take(np.arange(144)), range(120, 144))):
        [fit] = planned(data, folds="official").fits
        assert (list(fit.train), list(fit.test)) == (list(range(120)), list(test))
    with pytest.raises(InputError, match="no official split"):
        sweep(X, Y, folds="official")


def test_columns_are_carried_on_request():
    result = sweep(X, DATA, "mass_mean", folds="official", keep_columns="id", slice_columns=["kind"])
    assert list(result.examples.id) == list(range(1144, 1180))
    assert result.slices().query("column == 'kind'").set_index("value").n.to_dict() == {"a": 24, "b": 12}
    with pytest.raises(InputError, match=r"no column 'kinds' \(--slice_columns\). Did you mean 'kind'"):
        sweep(X, DATA, slice_columns="kinds")


def test_groups_of_two_are_pairs_that_subsampling_keeps_whole():
    study = Study(probes="pca", max_examples=50, balance=True)
    groups = np.maximum(np.arange(180) // 2, 1)
    examples = replace(DATA, groups=groups)
    paired = replace(examples, pairs=pairs_of(examples, study.probes_for("binary")))
    rows = chosen_rows(paired, study)
    assert set(np.unique(groups[rows[rows >= 4]], return_counts=True)[1]) == {2}
    assert planned(examples, probes="pca").views[0].warnings[0].facts["count"] == 4
    with pytest.raises(InputError, match="needs contrast pairs"):
        sweep(X, DATA, "pca")
