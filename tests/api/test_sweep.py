import numpy as np
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from probing_jax import MLP, InputError, Logistic, ProbingWarning, load_dataset, load_results, sweep
from probing_jax.controls.mdl import online_blocks
from tests.helpers import signal

X, Y = signal()
NAN = X.copy()
NAN[1, 17, 3] = np.nan


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": NAN}, "layer 1, row 17"),
        ({"x": X[None, None]}, r"\[1, 1, 3, 180, 10\]"),
        ({"x": X.swapaxes(0, 1)}, r"180 labels.*\[180, 3, 10\]"),
        ({"labels": np.ones(180)}, "one class"),
        ({"labels": X[0, :, 0], "probes": ["logistic"]}, "cannot fit regression"),
        ({"groups": np.arange(180) % 3}, "fewer groups than folds"),
        ({"groups": np.arange(10)}, "10 groups"),
        ({"groups": np.arange(180) // 4, "folds": np.arange(180) % 3}, "more than one of the given folds"),
        ({"folds": Y}, "one class only, in every fold"),
        ({"name": 3}, "name must be a string"),
        ({"folds": 2.5}, "whole number"),
        ({"folds": 3, "holdout": 0.2}, "not both"),
        ({"folds": np.arange(180) % 3, "holdout": 0.2}, "not both"),
        ({"holdout": "0.2"}, "must be a number"),
        ({"probes": []}, "is empty"),
        ({"x": {}}, "at least one entry"),
        ({"x": {"a": X, "b": X[:, :90]}}, "same examples"),
        ({"labels": load_dataset("demo").take(range(180)), "task": "regression"}, "Give it to load_dataset"),
        ({"probes": ["svm"]}, "Unknown probe 'svm'"),
        ({"probes": ["mlp", "mlp"]}, "twice"),
        ({"recipe": "best"}, "Unknown recipe"),
        ({"layers": [3]}, r"hold layers \[0, 1, 2\]"),
        ({"controls": ["random"]}, "Unknown controls"),
        ({"controls": True}, "Unknown controls"),
        ({"layers": "0"}, "block numbers"),
        ({"probes": Logistic}, "Call it"),
        ({"x": np.ma.masked_greater(X, 8)}, "masked"),
        ({"texts": {"text": ["a"] * len(Y)}}, "its column of texts"),
        ({"seed": -1}, "seed"),
        ({"memory_gb": 1e-6}, "needs about"),
    ],
)
def test_bad_input_is_refused_with_its_cause(change, message):
    with pytest.raises(InputError, match=message):
        sweep(**{"x": X, "labels": Y, **change})


@pytest.mark.parametrize("make", [lambda: Logistic(C=0), lambda: MLP(dropout=1.0), lambda: MLP(optimizer="sgd")])
def test_bad_settings_are_refused(make):
    with pytest.raises(InputError, match="must be"):
        make()


@pytest.mark.slow
def test_the_table_has_one_row_per_fit_and_agrees_with_the_scores():
    groups = np.arange(180) // 6
    result = sweep(X, Y, groups=groups, repeats=2)
    table, folds = result.table, result.examples.fold.to_numpy()
    assert len(table) == 3 * 2 * 5 * 2 and table.converged.all()
    assert (folds.reshape(30, 6) == folds[::6, None]).all()
    for row in table.itertuples():
        scores = result.scores(row.probe, row.seed)[row.layer, folds == row.fold]
        assert row.auroc == pytest.approx(roc_auc_score(Y[folds == row.fold], scores))
    assert result.best_layer().layer == 2 and result.best_layer().chosen_on == "inner split"


@pytest.mark.slow
def test_a_label_too_rare_to_learn_is_reported_and_harms_no_other():
    labels = np.c_[Y, np.arange(180) == 0, np.zeros(180)]
    table = sweep(X[2], labels).table
    assert table.query("label == 'label_0'").auroc.min() > 0.85
    rare = table.query("label != 'label_0'")
    assert len(rare) == 20 and rare.auroc.isna().all() and (rare.note != "").all()


@pytest.mark.slow
def test_controls_against_scikit_learn():
    data = load_dataset("demo")
    x = signal(layers=2, n=300)[0]
    x[1, :, 1] += 3 * data.labels
    result = sweep(x, data.labels, [Logistic(C=1.0)], texts=data.texts, controls=["shuffled", "baselines", "mdl"])
    auroc = result.controls.groupby(["control", "probe"]).auroc.mean()
    assert abs(auroc["shuffled", "logistic"] - 0.5) < 0.08 and auroc["baseline", "majority"] == 0.5
    assert result.controls.query("control == 'shuffled' and layer == 1").selectivity.mean() > 0.3

    folds, texts, words = result.examples.fold.to_numpy(), np.array(data.texts), []
    for held in (folds == fold for fold in range(5)):
        model = make_pipeline(TfidfVectorizer(), LogisticRegression(C=10)).fit(texts[~held], data.labels[~held])
        words.append(roc_auc_score(data.labels[held], model.decision_function(texts[held])))
    assert auroc["baseline", "bag_of_words"] == pytest.approx(np.mean(words), abs=0.04)

    blocks = [block for block in result._run.online if block.layer == 1]
    for block, (seen, sent) in zip(blocks, online_blocks(result.examples.group.to_numpy(), 0), strict=True):
        model = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-9)).fit(x[1, seen], data.labels[seen])
        truth = model.predict_proba(x[1, sent])[np.arange(len(sent)), data.labels[sent]]
        bits = -np.log2((len(seen) * truth + 1) / (len(seen) + 2)).sum()
        assert (block.trained_on, block.bits) == (len(seen), pytest.approx(bits, rel=2e-3))


@pytest.mark.slow
def test_sweeps_of_different_examples_without_names_load_together(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder, labels in {"a": Y, "b": X[0, :, 1] > 5}.items():
        sweep(X, labels, ["mass_mean"], output_dir=folder)
    assert set(load_results("a", "b").table.train) == {"data (a)", "data (b)"}


def test_at_chance_the_warning_names_the_columns_that_were_guessed():
    data = load_dataset({"id": range(180), "sentence": [f"Text number {i}" for i in range(180)], "rude": Y})
    with pytest.warns(ProbingWarning, match="label was 'rude'.*Texts come from 'sentence'.*Not used: 'id'"):
        sweep(np.ones_like(X), data, ["mass_mean"])


def test_a_rare_class_does_not_pass_for_success_in_the_closing_table():
    text = repr(sweep(X[0], np.arange(len(Y)) < 10, ["mass_mean"]))
    assert "AUROC" in text and "No probe clearly beats chance" in text


@pytest.mark.slow
def test_a_dataset_brings_its_task_classes_groups_texts_and_name(tmp_path):
    for name in ("first", "second"):
        rows = [f"Text {i // 2},{name}-{'ab'[i // 2 % 2]}" for i in range(180)]
        (tmp_path / f"{name}.csv").write_text("\n".join(["text,label", *rows]))
        data = load_dataset(tmp_path / f"{name}.csv", task="multiclass")
        result = sweep(X, data, ["mass_mean"], controls="baselines", output_dir=tmp_path / name)
    folds = result.examples.fold.to_numpy()
    assert (folds[::2] == folds[1::2]).all() and "bag_of_words" in set(result.controls.probe)
    assert (result._run.real[0].task, result._run.real[0].classes) == ("multiclass", ("second-a", "second-b"))
    assert set(load_results(tmp_path / "first", tmp_path / "second").table.train) == {"first.csv", "second.csv"}


@pytest.mark.slow
def test_named_activations_are_probed_as_each_would_be_alone(tmp_path):
    slabs = {"trained": X, "random": X[0]}
    both = sweep(slabs, Y, ["mass_mean"], name="parity", output_dir=tmp_path)
    assert set(both.table.train) == {"parity"}
    for name, x in slabs.items():
        alone = sweep(x, Y, ["mass_mean"]).scores("mass_mean")
        np.testing.assert_allclose(both.select(model=name).scores("mass_mean"), alone, atol=1e-6)
    with pytest.raises(InputError, match="activations of random"):
        sweep({"trained": X, "random": X[1]}, Y, ["mass_mean"], name="parity", output_dir=tmp_path)


@pytest.mark.slow
def test_each_weakness_is_one_warning_from_the_callers_line_also_from_a_finished_folder(tmp_path):
    x = np.stack([X[2], np.ones_like(X[2])])
    for _ in range(2):
        with pytest.warns(ProbingWarning) as caught:
            result = sweep(x, Y, ["mass_mean", "ridge"], controls="mdl", output_dir=tmp_path)
        ours = [each for each in caught if each.category is ProbingWarning]
        assert [str(each.message) for each in ours] == result.warnings and {each.filename for each in ours} == {
            __file__
        }
        assert "same vector at layer 1" in str(result.warnings) and "not measured for ridge" in str(result.warnings)


@pytest.mark.slow
def test_regression_and_its_baselines_do_not_depend_on_the_units(tmp_path):
    texts = load_dataset("demo").texts[:180]
    y = X[0, :, 0].astype(np.float64) + np.log([len(text) for text in texts]) * 3

    def scores(targets, **more):
        result = sweep(X[0], targets, ["ridge"], folds=np.arange(180) % 3, controls="baselines", texts=texts, **more)
        return np.r_[result.table.r2, result.controls.r2]

    expected = scores(y)
    np.testing.assert_allclose(scores(1.7e9 + 50 * y, output_dir=tmp_path), expected, atol=1e-3)
    np.testing.assert_allclose(scores(1e-12 * y), expected, atol=1e-3)
    with pytest.raises(InputError, match="labels was"):  # In float32 the two would be the same.
        scores(1.7e9 + 50 * y + 1e-3 * (np.arange(180) == 0), output_dir=tmp_path)
