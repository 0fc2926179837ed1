import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from probing_jax import InputError, Logistic, ProbingWarning, load_probe, transfer
from probing_jax.data.dataset import make_dataset
from probing_jax.data.targets import Targets
from probing_jax.settings.stages import SplitSettings
from probing_jax.studies.experiments.transfer import split_for_transfer
from probing_jax.support.findings import Finding
from tests.helpers import planned

X = np.random.default_rng(0).normal(size=(3, 100, 6))


def dataset(name, ids, labels, **options):
    return make_dataset(name, [f"Text {i}" for i in ids], labels, **options)


def examples(*arguments, **options):
    return dataset(*arguments, **options)


@pytest.mark.slow
def test_shared_labels_are_scored_by_their_own_probe_on_texts_that_it_never_saw(tmp_path):
    columns = {"a": "xyz", "b": "zwx", "c": "xuv"}
    x = dict(zip(columns, X, strict=True))
    y = {name: (x[name][:, :3] > 0).astype(np.float32) for name in columns}
    given = {
        name: (x[name], dataset(name, range(start, start + 100), Targets(y[name], "multilabel", tuple(columns[name]))))
        for name, start in zip(columns, (0, 70, 500), strict=True)
    }
    with pytest.warns(ProbingWarning) as caught:
        result = transfer(given, [Logistic(C=1.0)], eval_rows="all", output_dir=tmp_path)
    found = {e.eval: e for e in result.select(train="a")._run.real}
    train = np.setdiff1d(range(100), found["a"].rows)
    assert set(found) == {"a", "b"} and found["b"].label_names == ["z", "x"] and len(train) == 80
    assert set(found["b"].texts) == set(given["b"][1].texts) - {f"Text {row}" for row in train}
    np.testing.assert_array_equal(found["b"].labels, y["b"][found["b"].rows][:, [0, 2]])
    for position, column in enumerate([2, 0]):
        model = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-9)).fit(x["a"][train], y["a"][train, column])
        expected = model.decision_function(x["b"][found["b"].rows])
        np.testing.assert_allclose(found["b"].probes["logistic"].logits[0, 0, :, position], expected, atol=3e-3)

    assert set(pd.read_csv(tmp_path / "failures.csv").name) == {"a -> c", "b -> c", "c -> a", "c -> b"}
    said = " ".join(str(each.message) for each in caught)
    assert "a -> c was skipped" in said and "not scored: 'w'" in said and result.complete
    assert load_probe(tmp_path, dataset="b").label_names == ("z", "w", "x")


def test_the_toxicity_recipe_centres_each_dataset_on_its_own_mean():
    y = np.arange(100) % 2
    x = X[0] + y[:, None]
    result = transfer({"a": (x, y), "b": (x, y), "c": (x + 40, y)}, ["logistic"], "toxicity", group_copies="none")
    a, b, c = (result.select(train="a", eval=name) for name in "abc")
    np.testing.assert_allclose(c.scores("logistic"), b.scores("logistic"), atol=1e-4)
    np.testing.assert_allclose(a.scores("logistic"), b.scores("logistic")[:, a.examples.row], atol=1e-5)
    assert len(result.table) == 9


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ((X[0, :, :5], X[0, :, 0] > 0), "width 5"),
        ((X[:2], X[0, :, 0] > 0), r"has \[0, 1\]"),
        ((X[0], X[0, :50, 0] > 0), "50 labels"),
        ((X[0], np.arange(100) % 3), "cannot be scored"),
        (X[0], "must be .activations, labels"),
    ],
)
def test_datasets_that_one_probe_cannot_read_are_refused(other, message):
    with pytest.raises(InputError, match=message):
        transfer({"a": (X[0], X[0, :, 0] > 0), "b": other})


def test_unnamed_labels_of_different_numbers_are_not_matched_by_position():
    y = X[0, :, :3] > 0
    with pytest.raises(InputError, match="numbers of columns differ"):
        transfer({"a": (X, y), "b": (X, y[:, 1:])})


def test_official_splits_are_used_and_held_out_parts_match_between_directions():
    y = np.arange(60) % 2
    a, b = (
        examples("a", range(60), y, split=["train"] * 40 + ["dev"] * 10 + ["test"] * 10),
        examples("b", range(60, 120), y),
    )
    forward, backward = planned(a, b), planned(b, a)
    assert list(forward.splits[0].train) == list(range(40)) and list(backward.views[1].rows) == list(range(50, 60))
    assert list(forward.views[1].rows) == list(backward.views[0].rows)


def test_a_class_that_is_positive_in_one_dataset_and_negative_in_the_other_is_refused():
    a, b = (examples(word, range(60), ["civil", word] * 30) for word in ("toxic", "uncivil"))
    with pytest.raises(InputError, match="same positive class"):
        planned(a, b)


def test_groups_that_straddle_an_official_split_leave_the_training_rows():
    data = examples("a", range(60), np.arange(60) % 2, split=["train"] * 42 + ["test"] * 18, groups=np.arange(60) // 4)
    assert list(planned(data, experiment="transfer").splits[0].train) == list(range(40))
    assert len(planned(data, experiment="transfer", holdout=0.5).splits[0].test) in (28, 32)


@pytest.mark.parametrize(
    ("ours", "theirs", "said"),
    [
        (("honest", "lie"), ("deceptive", "truthful"), [{"ours": "lie", "theirs": "truthful"}]),
        (("honest", "lie"), ("Honest", "Lie"), []),
        (("civil", "rude"), ("non-toxic", "toxic"), []),
    ],
)
def test_classes_that_only_their_order_pairs_are_named(ours, theirs, said):
    a, b = dataset("a", range(20), np.tile(ours, 10)), dataset("b", range(20, 40), np.tile(theirs, 10))
    design = split_for_transfer(a, [b], SplitSettings())
    assert design.views[1].warnings == [Finding("classes_paired", values) for values in said]
