import hashlib
import json

import numpy as np
import pytest

from probing_jax.data.dataset import make_dataset
from probing_jax.data.groups import link
from probing_jax.data.splits import assign_folds
from probing_jax.errors import InputError


def test_duplicates_join_groups_transitively():
    texts = ["a", "Same  text", "same text ", "b", "c", "d"]
    data = make_dataset("x", texts, [0, 1, 0, 1, 0, 1], groups=["p", "p", "q", "q", None, None])
    assert data.groups.tolist() == [0, 0, 0, 0, 1, 2]


@pytest.mark.parametrize("seed", range(10))
def test_linking_equals_the_transitive_closure(seed):
    first, second = np.random.default_rng(seed).integers(0, 40, (2, 30))
    reach = np.linalg.matrix_power((first[:, None] == first) | (second[:, None] == second), 30)
    ids = link(first, second)
    np.testing.assert_array_equal(ids[:, None] == ids, reach)


def test_taking_rows_keeps_everything_aligned():
    data = make_dataset("x", list("abca"), ["no", "yes", "yes", "no"], split=["train", "dev", "test", "train"])
    part = data.take([3, 1])
    assert (part.texts, part.labels.tolist(), part.groups.tolist()) == (["a", "b"], [0, 1], [0, 1])
    assert (part.split.tolist(), part.rows.tolist(), part.classes) == (["train", "dev"], [3, 1], ("no", "yes"))
    assert data.take(data.labels == 1).texts == ["b", "c"]
    assert data.take([]).targets.values.shape == (0, 1)


def test_the_fingerprint_follows_the_content_and_not_the_name():
    def fingerprint(name="x", texts=("ab", "c", "d"), labels=(0, 1, 1), **options):
        return make_dataset(name, texts, labels, **options).fingerprint

    changed = [
        fingerprint(texts=("a", "bc", "d")),
        fingerprint(labels=(0, 0, 1)),
        fingerprint(groups=[1, 1, 2]),
        fingerprint(split=["train", "test", "test"]),
    ]
    assert fingerprint() == fingerprint(name="y")
    assert len({fingerprint(), *changed}) == 5


def test_unequal_lengths_are_named():
    with pytest.raises(InputError, match="2 texts but 3 labels"):
        make_dataset("x", ["a", "b"], [0, 1, 1])


def test_ordinary_regression_keeps_the_fingerprint_by_which_old_runs_resume():
    texts, labels = ["a", "b", "c"], [41.331, -9.531, 0.1 + 0.2]
    content = json.dumps(["regression", ["label"], [], texts, None]).encode()
    content += np.array(labels, "<f4").tobytes() + np.arange(3, dtype="<i8").tobytes()
    assert make_dataset("x", texts, labels).fingerprint == hashlib.sha256(content).hexdigest()


@pytest.mark.parametrize(("scale", "offset"), [(50, 1.7e9), (1e-60, 0), (1e60, 0), (1e-3, -1e6)])
def test_units_and_offsets_blur_no_target(scale, offset):
    plain = np.random.default_rng(0).normal(size=200)
    labels, texts = offset + scale * plain, list(map(str, range(200)))
    data = make_dataset("x", texts, labels)
    np.testing.assert_array_equal(data.targets.values[:, 0], labels)
    folds = assign_folds(data.targets.values, "regression", 5)
    np.testing.assert_array_equal(folds, assign_folds(plain.astype(np.float32)[:, None], "regression", 5))

    labels[0] += scale / 100
    assert make_dataset("x", texts, labels).fingerprint != data.fingerprint


def test_groups_that_only_join_duplicates_do_not_count_as_given():
    texts, labels = ["a", "A", "b", "c"], [0, 0, 1, 1]
    plain, given = make_dataset("x", texts, labels), make_dataset("x", texts, labels, groups=[1, 1, 2, 3])
    assert (plain.grouped, given.grouped, given.take([0]).grouped) == (False, True, True)
    assert make_dataset("x", texts, labels, pairs=[0, 1, 0, 1]).grouped
    assert plain.fingerprint == given.fingerprint
