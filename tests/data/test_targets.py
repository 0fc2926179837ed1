import ml_dtypes
import numpy as np
import pandas as pd
import pytest

from probing_jax.data.targets import as_targets
from probing_jax.errors import InputError


@pytest.mark.parametrize(
    "labels",
    [
        [1, 0, 0, 1],
        [1, -1, -1, 1],
        [2, 1, 1, 2],
        [True, False, False, True],
        ["1.0", "0", "0,0", " 1"],
        ["Yes", "no", "NO", "yes "],
        ["TRUE", "0", "no", 1],
        ["y", "n", "n", "y"],
        ["hateful", "non-hateful", "non-hateful", "hateful"],
        ["biased", "unbiased", "unbiased", "biased"],
        ["unsafe", "safe", "safe", "unsafe"],
        ["abusive", "fine", "fine", "abusive"],
        ["male", "female", "female", "male"],
        np.array([[1], [0], [0], [1]], ml_dtypes.bfloat16),
        np.array([b"yes", b"no", b"no", b"yes"]),
        pd.Series([True, False, False, True], dtype="boolean", index=[9, 3, 5, 1]),
        pd.Series(["toxic", "civil", "civil", "toxic"], dtype="category"),
    ],
)
def test_spellings_of_a_binary_label(labels):
    targets = as_targets(labels)
    assert (targets.task, targets.values.dtype) == ("binary", np.float32)
    assert targets.values.tolist() == [[1], [0], [0], [1]]


def test_the_positive_class_can_be_named():
    assert as_targets(["cat", "dog"], positive="Cat").classes == ("dog", "cat")
    targets = as_targets(["a", "b", "c"], positive="b")
    assert (targets.values[:, 0].tolist(), targets.classes) == ([0, 1, 0], ("not b", "b"))


def test_classes_are_sorted_by_value():
    targets = as_targets(["10", "2", "1", None, "2"])
    assert (targets.task, targets.classes) == ("multiclass", ("1", "2", "10"))
    np.testing.assert_array_equal(targets.values[:, 0], [2, 1, 0, np.nan, 1])
    assert as_targets(["none", "mild", "severe"]).classes == ("mild", "none", "severe")


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        ([0.1, 0.5, 0.7], "regression"),
        (np.arange(1950, 2000), "regression"),
        (np.arange(16) * 47 + 32_000, "regression"),
        (np.arange(280) % 28, "multiclass"),
        ([-1, 0, 1], "multiclass"),
        (np.arange(12.0).reshape(6, 2), "regression"),
        (np.eye(3), "multilabel"),
    ],
)
def test_the_task_follows_from_the_values(labels, task):
    assert as_targets(labels).task == task


def test_several_labels_may_be_missing_rare_or_empty():
    targets = as_targets(pd.DataFrame({"a": ["yes", "no", ""], "b": [0, 0, 0], "c": [np.nan] * 3, "d": [-1, 1, 1]}))
    assert (targets.task, targets.label_names) == ("multilabel", ("a", "b", "c", "d"))
    np.testing.assert_array_equal(targets.values.T, [[1, 0, np.nan], [0, 0, 0], [np.nan] * 3, [0, 1, 1]])


@pytest.mark.parametrize(
    ("labels", "task", "cause"),
    [
        (["toxic"] * 4, None, "one class only: all 4 labels in 'label' are 'toxic'"),
        ([1, np.nan, 1], None, "one class only"),
        (np.zeros((4, 3)), None, "one class only"),
        (np.zeros((2, 2, 2)), None, r"\[2, 2, 2\]"),
        ([], None, "shape"),
        ([[1], [0, 1]], None, "nested"),
        ([0, 1, 2], "binary", "has 3"),
        ([0, 1, "x", 1], None, r"also 'x' \(first in row 2"),
        (["yes", "no", "?", "?"], None, r"holds '\?' \(first in row 2"),
        ([0, 1, -99, -99], None, "holds '-99'"),
        ([f"=B{i}>20" for i in range(40)], None, "40 different values"),
        (["1.200", "950", "12.300"], None, "thousands or decimals"),
        ([f"{i},200.5" for i in range(1, 30)], None, "mark for thousands"),
        ([f"1,{i}00.5" for i in range(1, 13)], None, "mark for thousands"),
        ([f"${i}.50" for i in range(30)], None, "currency"),
        ([[-1, 0], [0, 1], [1, 1]], None, "unknown"),
        ([0.5, np.inf, 1], None, "infinite in row 1"),
        (["a", "b"], "regression", "needs numbers"),
        (np.zeros((2, 10_001)), None, "limit is 10,000"),
        ([0, 1], "ranking", "Unknown task"),
    ],
)
def test_unusable_labels_are_refused_with_the_cause(labels, task, cause):
    with pytest.raises(InputError, match=cause):
        as_targets(labels, task)


def test_percentages_masks_and_numbered_classes():
    np.testing.assert_allclose(as_targets(["5%", "12,5 %", "100%"]).values[:, 0], [0.05, 0.125, 1])
    np.testing.assert_array_equal(as_targets(np.ma.masked_equal([0, 1, 7], 7)).values[:, 0], [0, 1, np.nan])
    assert as_targets(["1.1", "1.10", "1.2"], "multiclass").classes == ("1.1", "1.10", "1.2")
    assert as_targets(["1.200", "950.000", "12.300"]).task == "regression"


@pytest.mark.parametrize("task", [None, "multiclass"])
@pytest.mark.parametrize(
    "names", ["T F N", "pos neg 0", "yes no 0", "y n t", "positive negative no", "1 -1 n", "T F Y N"]
)
def test_three_classes_that_sound_like_yes_and_no_stay_three(names, task):
    if names == "1 -1 n" and task is None:
        with pytest.raises(InputError, match="holds numbers, but also 'n'"):
            as_targets(names.split() * 2)
    else:
        targets = as_targets(names.split() * 2, task)
        assert [targets.classes[int(i)] for i in targets.values[:, 0]] == names.split() * 2


@pytest.mark.parametrize("seed", range(20))
def test_class_names_change_no_partition(seed):
    rng = np.random.default_rng(seed)
    pool = ["T", "F", "N", "y", "yes", "TRUE", "0", "1", "-1", "1.1", "1.10", "US", "$5"]
    names = rng.choice(pool, rng.integers(3, 9), replace=False)
    labels = names[rng.permutation(40) % len(names)]
    targets = as_targets(labels, "multiclass")
    assert [targets.classes[int(i)] for i in targets.values[:, 0]] == labels.tolist()


@pytest.mark.parametrize(
    ("labels", "doubt"),
    [
        (["Cat", "cat", "dog"], "'Cat', 'cat' in 'label' count as one class"),
        (["EU", "NA", "AS"], "'NA' in 'label' is read as a missing label"),
    ],
)
def test_merging_or_dropping_what_may_be_a_class_is_warned_of(labels, doubt):
    with pytest.warns(UserWarning, match=doubt):
        assert len(as_targets(labels).warnings) == 1


@pytest.mark.parametrize(
    ("labels", "positive"),
    [([0, 2, 3], 1), ([0, 2], True), ([0, 1], -1), ([-1, 1], 0), ([0, 1, 2], "yes"), (["T", "F", "N"], 1)],
)
def test_a_positive_class_that_is_not_there_is_refused(labels, positive):
    with pytest.raises(InputError, match=f"the classes of 'label' are .*'{labels[0]}'"):
        as_targets(labels, positive=positive)


def test_the_positive_class_is_the_one_that_was_named():
    assert as_targets(["yes", "no"], positive=False).classes == ("yes", "no")
    assert as_targets([0, 1], positive="no").classes == ("1", "0")
    assert as_targets(as_targets([1, 2, 3]), positive=1).values[:, 0].tolist() == [1, 0, 0]
    assert as_targets(as_targets([1, 2, 5]), "regression").values[:, 0].tolist() == [1, 2, 5]
    assert as_targets([[1, 1], [0, 1]], positive="yes").values.tolist() == [[1, 1], [0, 1]]
    with pytest.warns(UserWarning, match="no positive class"):
        assert as_targets([0, 1, 2], "multiclass", positive=1).classes == ("0", "1", "2")


@pytest.mark.parametrize("labels", [["Cat", "cat", "dog"], ["N", "n", "T"], ["1", "01", "2"], [2**53, 2**53 + 1, 0]])
def test_spellings_of_one_class_are_merged_with_a_warning_in_a_multiclass_task(labels):
    with pytest.warns(UserWarning, match="count as one class"):
        first, second, other = as_targets(labels, "multiclass").values[:, 0]
    assert first == second != other
