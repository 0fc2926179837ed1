import numpy as np
import pytest

from probing_jax import InputError
from probing_jax.data.dataset import make_dataset
from probing_jax.studies.truncation import without
from tests.helpers import planned

A, B = ((make_dataset(name, [f"{name}{i}" for i in range(60)], np.arange(60) % 2)) for name in "ab")
FLAGS = {"probes": "mass_mean", "controls": "shuffled"}


@pytest.mark.parametrize("seed", range(6))
def test_what_is_left_keeps_its_fits_labels_and_folds(seed):
    rng = np.random.default_rng(seed)
    lost = {name: rng.choice(60, rng.integers(10), replace=False) for name in "ab"}
    by_any = {name: np.r_[rows, rng.integers(60, size=4)] for name, rows in lost.items()}
    old = planned(A, B, **FLAGS) if seed % 2 else planned(A, **FLAGS)
    new = without(old, lost, by_any)
    was, now = (np.array([text for data in plan.datasets for text in data.texts]) for plan in (old, new))
    gone, unscored = ({f"{name}{row}" for name in rows for row in rows[name]} for rows in (lost, by_any))
    assert list(now) == [text for text in was if text not in gone]
    np.testing.assert_array_equal(new.targets, old.targets[:, np.isin(was, now)])
    for before, after in zip(old.fits, new.fits, strict=True):
        for part in ("train", "validation", "test"):
            assert set(now[getattr(after, part)]) == set(was[getattr(before, part)]) - gone
    for before, after in zip(old.views, new.views, strict=True):
        folds, left = (
            dict(zip(plan.datasets[view.dataset].take(view.rows).texts, view.folds, strict=True))
            for plan, view in ((old, before), (new, after))
        )
        assert left == {text: fold for text, fold in folds.items() if text not in unscored}


def test_a_fold_that_loses_every_example_is_refused():
    plan = planned(A, **FLAGS)
    with pytest.raises(InputError, match="a split of a is empty"):
        without(plan, *[{"a": plan.splits[0].test}] * 2)
