from dataclasses import replace

import pytest

from probing_jax.controls.mdl import description_lengths
from probing_jax.errors import InputError
from probing_jax.scores import storage
from probing_jax.scores.combining import load_runs
from probing_jax.scores.records import Run
from tests.scores.examples import evaluation, full_run


def test_folders_combine_unless_they_clash(tmp_path):
    by_sweep, by_flags = {"recipe": "default"}, {"--recipe": "toxicity"}
    for name, model, settings in (("a", "one", by_sweep), ("b", "two", by_flags), ("c", "one", {})):
        storage.save_run(replace(full_run(model=model, n=20), settings=settings), tmp_path / name)
    run = load_runs([tmp_path / "a", tmp_path / "b"])
    assert [e.model for e in run.real] == ["one", "two"]
    assert run.notes[0].facts == {"recipes": ["default", "toxicity"]}
    for second in "ac":
        with pytest.raises(InputError, match="both hold the sweep of one"):
            load_runs([tmp_path / "a", tmp_path / second])
    with pytest.raises(InputError, match=r"holds no scores\.npz"):
        load_runs([tmp_path])


def test_nameless_datasets_are_named_after_their_folders_only_where_they_differ(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    e = replace(evaluation(), train="data", eval="data")
    others = replace(e, labels=1 - e.labels), replace(e, model="another"), replace(e, train="code", eval="code")
    for folder, each in zip("abcd", (e, *others), strict=True):
        storage.save_run(Run(evaluations=[each]), tmp_path / folder)
    assert [e.train for e in load_runs("acd").real] == ["data", "data", "code"]
    assert [e.eval for e in load_runs("abcd").real] == ["data (a)", "data (b)", "data (a)", "code"]


def test_folders_that_read_one_model_differently_say_how(tmp_path):
    for pooling in ("last", "mean"):
        run = full_run(n=20, layers=1, reading={"site": "residual", "pooling": pooling})
        storage.save_run(replace(run, interventions=[]), tmp_path / pooling)
    run = load_runs([tmp_path / "last", tmp_path / "mean"])
    assert [e.title for e in run.real] == ["org/model (last)", "org/model (mean)"]
    assert all(run.control(e, "shuffled").pooling == e.pooling for e in run.real)
    assert list(description_lengths(run.online)["pooling"]) == ["last", "last", "mean", "mean"]
