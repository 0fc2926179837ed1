"""`study` from Python. Its models are passed in loaded wherever a child process would add nothing."""

import sys

import numpy as np
import pandas as pd
import pytest
from flax import nnx

import extract
from probing_jax import Custom, InputError, Logistic, ProbingWarning, load_dataset, load_probe, study, sweep
from probing_jax.cli.main import main
from probing_jax.studies import from_models
from tests.helpers import contents, signal
from tests.tiny_models import tiny_model, tiny_tokenizer

DATA = load_dataset("demo").take(range(100))
TABLE = pd.DataFrame({"text": DATA.texts, "label": DATA.labels})


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch, no_child, no_figures):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def loaded():
    return {"models": tiny_model(), "tokenizer": tiny_tokenizer(), "probes": "mass_mean", "controls": None}


@pytest.mark.slow
def test_a_loaded_model_gives_the_sweep_of_its_activations_and_writes_nothing(loaded, tmp_path):
    result = study(**loaded, datasets=DATA, layers=[0, -1], pooling="mean")
    x = extract.activations(loaded["models"], DATA.texts, loaded["tokenizer"], layers=[0, 2], pooling="mean")
    np.testing.assert_allclose(result.scores("mass_mean"), sweep(x, DATA, "mass_mean").scores("mass_mean"), atol=1e-4)
    assert result.folder is None and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_tables_and_models_without_names_are_told_apart(loaded):
    models, other = [tiny_model(seed=0), tiny_model(seed=1)], TABLE.assign(text="Well. " + TABLE.text)
    table = study(**loaded | {"models": models}, datasets=[TABLE, other], layers=0).table
    assert set(table.model) == {"Qwen3ForCausalLM", "Qwen3ForCausalLM 2"} and set(table.train) == {"data", "data 2"}
    given = {"models": {"mine": models[0]}, "datasets": {"a": TABLE}, "eval_datasets": {"b": other}}
    table = study(**loaded | given, experiment="transfer", layers=0).table
    assert table[["model", "train", "eval"]].to_numpy().tolist() == [["mine", "a", "a"], ["mine", "a", "b"]]


@pytest.mark.slow
def test_a_transfer_matches_a_users_labels_by_name_and_lists_a_pair_with_too_few(loaded):
    def table(opening, names):
        labels = {name: np.random.default_rng(i).integers(2, size=100) for i, name in enumerate(names)}
        return load_dataset({"text": opening + TABLE.text, **labels}, label_columns=list(names))

    others = {"two": table("So. ", "abd"), "one": table("Well. ", "axy")}
    result = study(**loaded, datasets=table("", "abc"), eval_datasets=others, experiment="transfer", layers=0)
    assert list(result.select(eval="two").table.label) == ["a", "b"] and list(result.failures.name) == ["data -> one"]


def test_patching_intervention_and_further_parts_need_no_folder(loaded, tmp_path):
    (tmp_path / "again.flags").write_text("--experiment=sweep\n--seed=1")
    pairs = [("the tests are fine", "the tests are wrong")]
    asked = {
        "patch_pairs": pairs,
        "answers": ["a", "b"],
        "answer_space": False,
        "intervene_examples": 4,
        "random_directions": 0,
    }
    result = study(
        **loaded, **asked, datasets=DATA, experiment=["patching", "intervene"], strengths=[0, 1], also="again.flags"
    )
    assert set(result.patching.layer) == {0, 1, 2} and list(result.intervention.strength) == [0, 1]
    assert result.intervention.change[0] == pytest.approx(0, abs=1e-7) != result.intervention.change[1]
    assert set(result.parts["again"].table.seed) == {1} and result.parts["again"].intervention.empty


@pytest.mark.slow
def test_a_folder_knows_its_model_data_and_specs_by_their_content(loaded, tmp_path):
    given = loaded | {"datasets": TABLE, "layers": 0, "probes": Logistic(C=1.0), "folds": 2, "output_dir": "out"}
    first = study(**given)
    before = contents(tmp_path)
    assert study(**given).table.equals(first.table) and not (tmp_path / "out/run.flags").exists()
    changes = {
        "model": {"models": tiny_model(seed=1)},
        "dataset": {"datasets": TABLE[1:]},
        "probe": {"probes": Logistic(C=2.0)},
    }
    for name, change in changes.items():
        with pytest.raises(InputError, match=f"different settings: {name} "):
            study(**given | change)
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_the_command_line_finds_a_study_finished_and_runs_combine(tmp_path, capsys):
    x, y = signal()
    np.save("x.npy", x)
    np.save("y.npy", y)
    first = study(
        activations=tmp_path.joinpath("x.npy"), labels="y.npy", probes="mass_mean", layers=[2], output_dir="a"
    )
    assert main(["--flagfile=a/run.flags", "--output_dir=a"]) == 0 and "finished" in capsys.readouterr().out
    second = study(activations=x, labels=y, probes="mass_mean", layers=2, output_dir="b")
    np.testing.assert_array_equal(first.scores("mass_mean"), second.scores("mass_mean"))
    assert set(study(experiment="combine", runs=[first.folder, "b"]).table.model) == {"x.npy", "activations"}


def build(width, outputs, rngs):
    return nnx.Sequential(nnx.Linear(width, 4, rngs=rngs), nnx.tanh, nnx.Linear(4, outputs, rngs=rngs))


@pytest.mark.slow
def test_scoring_takes_a_builder_again_and_imports_nothing_that_a_folder_names(tiny_qwen, monkeypatch):
    monkeypatch.setitem(sys.modules, "networks", sys.modules[__name__])
    study(tiny_qwen, DATA, layers=1, folds=2, probes="networks:build", epochs=2, controls=None, output_dir="out")
    scoring = {"experiment": "score", "runs": "out", "datasets": DATA}
    with pytest.raises(InputError, match="Give it again"):
        study(**scoring)
    x = extract.activations(tiny_qwen, DATA.texts, layers=[1])
    expected = load_probe("out", probe="build", builder=build).decision_function(x)
    for probe in ("networks:build", Custom(build, name="build")):
        np.testing.assert_allclose(study(**scoring, probes=probe).predictions.score, expected, atol=1e-5)


def test_a_dry_run_warns_of_what_is_known_and_writes_nothing(tiny_qwen, tmp_path):
    conflicting = pd.concat([TABLE, TABLE[:20].assign(label=1 - TABLE.label[:20])])
    with pytest.warns(ProbingWarning) as caught:
        result = study([tiny_qwen, "./absent"], conflicting, dry_run=True, strengths=1, output_dir="out")
    said = [str(each.message) for each in caught]
    assert [sum(word in text for text in said) for word in ("conflicting", "--strengths", "./absent was")] == [1, 1, 1]
    assert "50 fits" in result.message and not result.complete and not list(tmp_path.iterdir())
    assert study(list_cache=True, cache_dir="cache").message == "The cache holds no activations."


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"folds": 3, "holdout": 0.2}, "not both"),
        ({"models": 3}, "not int"),
        ({"task": "regression"}, "loaded already"),
        ({"patch_pairs": ["a", "b"]}, "list of .clean, corrupted"),
        ({"datasets": {"a": DATA}, "eval_datasets": {"a": TABLE}, "experiment": "transfer"}, "names two sources"),
        ({"models": "org/model"}, "passed in loaded"),
        ({"flagfile": "absent.flags"}, "no flagfile"),
    ],
)
def test_bad_input_is_refused(given, message, loaded):
    with pytest.raises(InputError, match=message):
        study(**loaded | {"datasets": DATA} | given)


def test_a_model_that_fails_on_another_host_is_skipped_here_too(loaded, monkeypatch):
    answers = iter([[], [], [1], [], []])  # Two models are described, two are read, and one is fitted.
    monkeypatch.setattr(from_models, "failed_hosts", lambda _: next(answers))
    result = study(**loaded | {"models": {"a": tiny_model(), "b": tiny_model()}}, datasets=DATA, layers=0)
    assert set(result.table.model) == {"b"} and "process 1" in result.failures.reason.item() and not result.complete
