from pathlib import Path

import numpy as np
import pytest

from probing_jax import InputError, ProbingWarning
from probing_jax.settings.flagfiles import expand, shipped_folder
from probing_jax.settings.parsing import as_flagfile, from_arguments, from_flagfiles, from_keywords, read_studies
from probing_jax.settings.unused import unused_flags

SHIPPED = sorted(path.name for path in shipped_folder().glob("*.flags"))


def flags(*words):
    return read_studies(from_arguments(expand(words)))[0]


def keywords(**values):
    return read_studies(from_keywords(values))[0]


@pytest.mark.parametrize(
    ("word", "name", "value"),
    [
        ("--models=a", "models", "a"),
        ("--datasets=a.csv,b.csv", "datasets", [Path("a.csv"), "b.csv"]),
        ("--layers=0,1,-1", "layers", [*np.arange(2), -1]),
        ("--layers=0,1,2", "layers", range(3)),
        ("--layers=4", "layers", 4),
        ("--C=0.1,1", "C", (0.1, 1)),
        ("--alpha=2.5", "alpha", 2.5),
        ("--positive=1", "positive", 1),
        ("--label_columns=y", "label_columns", "y"),
        ("--learning_rate=1", "learning_rate", 1),
        ("--folds=3", "folds", np.int64(3)),
        ("--folds=official", "folds", "official"),
        ("--pooling=mean,-2", "pooling", ["mean", -2]),
        ("--span_column=start,end", "span_column", ["start", "end"]),
        ("--k=1,4", "k", [1, 4]),
        ("--nostratify", "stratify", False),
        ("--controls=", "controls", None),
        ("--schedule=cosine", "schedule", "cosine"),
        ('--chat_options={"think": false}', "chat_options", {"think": False}),
        ("--lexicon=words/my.csv", "lexicon", Path("words/my.csv")),
    ],
)
def test_a_keyword_means_what_its_flag_does(word, name, value):
    assert keywords(**{name: value}).identity == flags(word).identity != {}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"modles": "a"}, "Unknown keyword 'modles'. Did you mean 'models'"),
        ({"epochs": 2.5}, "epochs must be a whole number, not 2.5"),
        ({"epochs": True}, "epochs must be a whole number"),
        ({"chat": "no"}, "chat must be True or False"),
        ({"layers": [0.5]}, "layers must be block numbers"),
        ({"template": ["{text}"]}, "template must be a string"),
        ({"text_column": ["a", "b"]}, "text_column must be a string"),
        ({"truncate": "left"}, "Unknown truncate 'left'.*one of end, start"),
        ({"folds": "five"}, 'folds must be a whole number, "official"'),
        ({"chat_options": {"f": print}}, "dict of plain values"),
        ({"experiment": "sweep,transfer"}, "Unknown experiment"),
    ],
)
def test_unknown_and_ill_typed_keywords_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        keywords(**given)


def test_a_flag_that_became_a_list_keeps_the_identity_of_one_value():
    one = flags("--site=mlp", "--pooling=mean", "--revision=step1")
    assert one.identity == {"--site": "mlp", "--pooling": "mean", "--revision": "step1"}
    assert flags("--site=mlp,attention").identity == {"--site": ("mlp", "attention")}


def test_keywords_override_a_flagfile_and_its_further_parts():
    settings = [*from_flagfiles(["qwen.flags"]), *from_keywords({"models": "a", "max_examples": 50})]
    _, parts = read_studies(settings)
    assert [(part.run.models, part.splits.max_examples) for part in parts.values()] == [(("a",), 50)] * 2
    assert parts["truth.flags"].run.datasets == ("cities", "sp_en_trans")
    _, parts = read_studies(from_keywords({"also": "truth.flags", "datasets": "demo"}))
    assert parts["truth.flags"].run.datasets == ("cities", "sp_en_trans")


def test_flags_without_effect_are_pointed_out():
    warnings = unused_flags(flags("--recipe=concepts", "--layers=3", "--eval_datasets=a", "--folds=3", "--answers=a,b"))
    assert [warning.split()[0] for warning in warnings] == ["--layers", "--eval_datasets", "--answers"]
    assert not any(list(unused_flags(flags(f"--flagfile={name}"))) for name in SHIPPED)


@pytest.mark.parametrize("file", SHIPPED)
def test_every_shipped_flagfile_gives_a_study_that_run_flags_repeats(file, tmp_path):
    inherited = ["--datasets=clips.csv"] * (file == "speakers.flags")  # It is only ever a part of another study.
    study = flags("--models=a", *inherited, f"--flagfile={file}", "--template= #1 '{text}'\n")
    assert study.run.datasets and study.model.extraction().template == " #1 '{text}'\n"
    (tmp_path / "run.flags").write_text(as_flagfile(study))
    assert flags(f"--flagfile={tmp_path}/run.flags").changed == {k: v for k, v in study.changed.items() if k != "also"}


def test_the_flagfiles_list_the_papers_models():
    counts = {"qwen": 6, "gemma": 5, "toxicity": 11, "concepts": 27, "concepts_transfer": 9}
    assert {name: len(set(flags(f"--flagfile={name}.flags").run.models)) for name in counts} == counts


def test_datasets_alone_also_sets_the_evaluation_sets():
    with pytest.warns(ProbingWarning, match="further parts"):
        study = flags("--flagfile=qwen.flags", "--datasets=demo")
        assert flags("--flagfile=qwen.flags", "--eval_datasets=code", "--datasets=demo").run.eval_datasets == ("code",)
    assert (study.run.datasets, study.run.eval_datasets, study.run.also) == (("demo",), (), ())


def test_one_flag_each_undoes_a_quirk_of_a_paper():
    def probes(*words):
        study = flags("--recipe=concepts", *words)
        return study.probes_for("multilabel")

    assert {probe.loss for probe in probes("--loss=standard").values()} == {"standard"}
    assert list(probes("--C=0.1,1")) == ["logistic(C=0.1)", "logistic(C=1.0)", "mlp"]
    assert probes("--solver=exact")["logistic"].kind == "logistic"
    assert flags("--recipe=concepts", "--keep_groups").splits.keep_groups


def test_sizing_the_inner_split_has_c_chosen_on_it():
    assert flags().probes_for("binary")["logistic"].search == "halves"
    for more in ([], ["--recipe=concepts", "--solver=exact"]):
        assert flags("--validation=0.3", *more).probes_for("binary")["logistic"].search == "split"
    assert flags("--validation=0.3", "--recipe=concepts").probes_for("binary")["logistic"].kind == "linear"
