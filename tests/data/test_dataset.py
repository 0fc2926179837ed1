import numpy as np
import pytest

from probing_jax.data.dataset import make_dataset
from probing_jax.data.groups import link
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
