import numpy as np
import pandas as pd
import pytest

import probing_jax
from probing_jax.activations.aligned import Aligned
from probing_jax.activations.layers import Activations
from probing_jax.data.dataset import make_dataset
from probing_jax.data.joining import join
from probing_jax.errors import InputError
from probing_jax.settings.study import Study
from probing_jax.studies.from_arrays import labelled_activations
from probing_jax.studies.sources import plan_study


def statements(word, places):
    truth = [(i % 2 == 0) == (word == "is") for i in range(len(places))]
    return pd.DataFrame({"text": [f"{place} {word} warm" for place in places], "label": truth, "place": places})


def test_groups_of_one_name_unite_and_others_stay_apart():
    first = make_dataset("a", list("abc"), [0, 1, 1], groups=["Oslo", "Rome", None], columns={"n": [1, 2, 3]})
    second = make_dataset("b", list("deC"), ["no", "yes", "yes"], groups=["Bern", "Oslo", None])
    data = join("both", {"a": first, "b": second})
    assert (data.groups.tolist(), data.labels.tolist()) == ([0, 1, 2, 3, 0, 2], [0, 1, 1, 0, 1, 1])
    assert (data.columns["source"].tolist(), data.columns["n"].tolist()) == (list("aaabbb"), [1, 2, 3, "", "", ""])
    plain = {name: make_dataset(name, [], [0, 1]) for name in "ab"}
    assert (join("both", plain).groups.tolist(), join("both", plain).grouped) == ([0, 1, 2, 3], False)


def test_classes_and_labels_are_matched_by_name():
    parts = {"a": make_dataset("a", [], list("xyz")), "b": make_dataset("b", [], list("wzy"))}
    data = join("both", parts)
    assert [data.classes[i] for i in data.labels] == list("xyzwzy")
    frames = {"a": pd.DataFrame({"p": [0, 1], "q": [1, 0]}), "b": pd.DataFrame({"r": [1, 0], "p": [1, 0]})}
    data = join("both", {name: make_dataset(name, [], frame) for name, frame in frames.items()})
    np.testing.assert_array_equal(data.labels, pd.concat(frames.values())[list(data.label_names)])
    usual = probing_jax.load_dataset({"text": ["a", "b"], "y": ["ok", "toxic"]})
    for other in (parts["a"], usual.with_labels(["ok", "toxic"], positive="ok")):
        with pytest.raises(InputError, match="Cannot join"):
            join("both", {"a": usual, "b": other})


def test_two_classes_are_not_matched_by_the_alphabet():
    def joined(*labels):
        return join("both", {str(i): make_dataset(str(i), [], each) for i, each in enumerate(labels)}).labels.tolist()

    assert joined(["honest", "lie"], ["lie", "fair"]) == joined(["ok", "toxic"], [1, 0]) == [0, 1, 1, 0]
    with pytest.raises(InputError, match="which of 'honest', 'lie' in 0 stands for 'truthful'"):
        joined(["honest", "lie"], ["deceptive", "truthful"])


def test_the_command_line_keeps_a_statement_and_its_negation_in_one_fold(write):
    places = [f"town {i}" for i in range(20)]
    files = [write(f"{word}.csv", statements(word, places).to_csv()) for word in ("is", "isn't")]
    study = Study(datasets="+".join(map(str, files)), group_column="place", probes="mass_mean")
    (plan,) = plan_study(study, print).plans
    assert plan.train.name == "is.csv+isn't.csv"
    np.testing.assert_array_equal(plan.folds[:20], plan.folds[20:])


@pytest.mark.parametrize("tokens", [False, True])
def test_joined_activations_are_the_parts_in_turn(tokens):
    arrays = np.random.default_rng(0).normal(size=(2, 3, 8, 4)).astype(np.float32)
    given = [(probing_jax.Tokens(x, [0, 3, 4, 6, 8]), [0, 1] * 2) if tokens else (x, [0, 1] * 4) for x in arrays]
    data, found = labelled_activations(given, "both", None, [0, -1])
    assert (found.x.layers, found.x.sizes, set(data.columns["source"])) == ((0, 2), (len(data),), {"data", "data 2"})
    np.testing.assert_array_equal(found.x.read(2, pooling="none"), np.concatenate(arrays[:, 2]))
    assert Activations.joined([found.x, found.x]).layers == (0, 2)
    with pytest.raises(InputError, match="the same layers"):
        labelled_activations([given[0], (arrays[1, :2], [0, 1] * 4)], "both", None, "all")


def test_rows_that_a_part_lost_keep_their_place():
    part = Aligned(Aligned.of(np.ones((2, 3))).x, lost=np.array([1]))
    assert Aligned.joined([part, part]).kept.tolist() == [0, 2, 3, 5]


@pytest.mark.slow
def test_only_a_probe_of_both_polarities_finds_truth():
    rng = np.random.default_rng(0)
    pairs = {}
    for word, sign in (("is", 1), ("isn't", -1), ("is not", -1)):
        data = probing_jax.load_dataset(statements(word, [f"town {i}" for i in range(200)]), group_column="place")
        x = rng.normal(size=(200, 8))
        x[:, :2] += (2 * data.labels[:, None] - 1) * [1.5, 4 * sign]
        pairs[word] = (x, data)
    both = {word: pairs[word] for word in ("is", "isn't")}
    result = probing_jax.transfer(
        {"both": both, "plain": pairs["is"], "new": pairs["is not"]}, "mass_mean", controls=()
    )
    scores = result.table.set_index(["train", "eval"]).auroc
    assert scores["both", "new"] > 0.9 > 0.1 > scores["plain", "new"]
