from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from probing_jax import InputError, Logistic
from probing_jax.activations.layers import Activations
from probing_jax.data.dataset import make_dataset
from probing_jax.data.targets import Targets
from probing_jax.experiments.design import Design, Examples
from probing_jax.experiments.execute import execute
from probing_jax.experiments.readout import Origin
from probing_jax.experiments.transfer import transfer
from probing_jax.probes.recipes import RECIPES
from probing_jax.train.compute import Compute

RNG = np.random.default_rng(0)
DESIGN = Design(recipe=RECIPES["default"], probes=[Logistic(C=1.0)])


def examples(name, ids, labels, **options):
    data = make_dataset(name, [f"Text {i}" for i in ids], labels, **options)
    return Examples.of(data, data.groups)


def evaluations(design, datasets, arrays):
    trial = transfer(datasets[0], datasets[1:], design)
    x = Activations(*(arrays[data.name] for data in trial.datasets))
    return trial, {e.eval: e for e in execute(trial, x, Origin(), Compute(), None).real}


def test_shared_labels_are_scored_by_their_own_probe_on_texts_that_it_never_saw():
    columns = {"a": "xyz", "b": "zwx", "c": "xuv"}
    x = {name: RNG.normal(size=(100, 6)) for name in columns}
    y = {name: (x[name][:, :3] > 0).astype(np.float32) for name in columns}
    datasets = [
        examples(name, range(start, start + 100), Targets(y[name], "multilabel", tuple(columns[name])))
        for name, start in zip(columns, (0, 70, 500), strict=True)
    ]
    trial, found = evaluations(replace(DESIGN, recipe=replace(DESIGN.recipe, eval_rows="all")), datasets, x)
    train = trial.splits[0].train
    assert set(found) == {"a", "b"} and found["b"].label_names == ["z", "x"] and len(found["a"].rows) == 20
    assert set(found["b"].texts) == set(datasets[1].texts) - {datasets[0].texts[row] for row in train}
    np.testing.assert_array_equal(found["b"].labels, y["b"][found["b"].rows][:, [0, 2]])
    for position, column in enumerate([2, 0]):
        model = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-9)).fit(x["a"][train], y["a"][train, column])
        expected = model.decision_function(x["b"][found["b"].rows])
        np.testing.assert_allclose(found["b"].probes["logistic"].logits[0, 0, :, position], expected, atol=3e-3)


def test_the_toxicity_recipe_centres_each_dataset_on_its_own_mean():
    y = np.arange(100) % 2
    x = RNG.normal(size=(100, 6)) + y[:, None]
    datasets = [examples(name, range(i * 100, i * 100 + 100), y) for i, name in enumerate("abc")]
    _, found = evaluations(
        Design(recipe=RECIPES["toxicity"], probes=["logistic"]), datasets, {"a": x, "b": x, "c": x + 40}
    )
    a, b, c = (found[name].probes["logistic"].logits[0, 0] for name in "abc")
    np.testing.assert_allclose(c, b, atol=1e-4)
    np.testing.assert_allclose(a, b[found["a"].rows], atol=1e-5)


def test_official_splits_are_used_and_held_out_parts_match_between_directions():
    y = np.arange(60) % 2
    a, b = (
        examples("a", range(60), y, split=["train"] * 40 + ["dev"] * 10 + ["test"] * 10),
        examples("b", range(60, 120), y),
    )
    forward, backward = transfer(a, [b], DESIGN), transfer(b, [a], DESIGN)
    assert list(forward.splits[0].train) == list(range(40)) and list(backward.views[1].rows) == list(range(50, 60))
    assert list(forward.views[1].rows) == list(backward.views[0].rows)


def test_datasets_with_other_kinds_of_label_are_refused():
    with pytest.raises(InputError, match="cannot be scored"):
        transfer(examples("a", range(60), np.arange(60) % 2), [examples("b", range(60), np.arange(60) % 3)], DESIGN)


def test_a_class_that_is_positive_in_one_dataset_and_negative_in_the_other_is_refused():
    a, b = (examples(word, range(60), ["civil", word] * 30) for word in ("toxic", "uncivil"))
    with pytest.raises(InputError, match="same positive class"):
        transfer(a, [b], DESIGN)


def test_groups_that_straddle_an_official_split_leave_the_training_rows():
    data = examples("a", range(60), np.arange(60) % 2, split=["train"] * 42 + ["test"] * 18, groups=np.arange(60) // 4)
    assert list(transfer(data, [], DESIGN).splits[0].train) == list(range(40))
    assert len(transfer(data, [], replace(DESIGN, holdout=0.5)).splits[0].test) in (28, 32)
