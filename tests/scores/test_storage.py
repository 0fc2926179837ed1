import csv
import errno
import os
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from probing_jax.errors import InputError
from probing_jax.scores import storage
from probing_jax.scores.csv_files import write_csv
from probing_jax.scores.records import Run, ShadedText
from probing_jax.scores.tables import results_table
from probing_jax.support.findings import Finding
from tests.scores.examples import evaluation, full_run


def test_a_run_comes_back_as_it_was(tmp_path):
    run = full_run(name="tóxico\n=1")
    named = replace(run.real[0], groups=np.array([f"g{g}" for g in run.real[0].groups], object), slots={1: "a"})
    columns = {"id": np.arange(300), "kind": np.array(["a", None, 3] * 100, object)}
    shaded = [ShadedText("mlp", 1, 7, ["a", " b"], np.array([0.5, -1]), "civil")]
    named = replace(named, columns=columns, sliced=["kind"], shaded=shaded, heads=[0, 1, 0, 1], site="heads")
    named = replace(named, split_folds=named.folds[None], reading={"pooling": "-2"})
    named = replace(named, notes=["Cut.", Finding("never_scored", {"labels": ["a"], "count": np.int64(2)})])
    run = replace(run, evaluations=[named, *run.evaluations[1:]])
    storage.save_run(run, tmp_path)

    def listed(items):
        return {
            name: list(value) if isinstance(value, range | tuple) else value
            for name, value in items
            if name != "probes_in"
        }

    np.testing.assert_equal(asdict(storage.load_run(tmp_path), dict_factory=listed), asdict(run, dict_factory=listed))


def test_format_1_stays_readable():
    run = storage.load_run(Path(__file__).parent / "format_1")
    row = results_table(run.real).iloc[0]
    assert (row["model"], row["layer"], row["slot"], row["accuracy"], row["auroc"]) == ("m", 3, "a", 0.5, 0.75)
    assert run.real[0].texts == ["a", "b", "c", "é"] and run.real[0].components.shape == (1, 4, 2)
    assert (run.online[0].bits, run.patching[0].chosen, run.interventions[0].share) == (1.5, {"a": 0}, 0.5)
    assert (run.failures[0].name, run.settings) == ("gated", {"recipe": "default"})
    assert row["ended"] == ""


def test_format_2_stays_readable():
    run = storage.load_run(Path(__file__).parent / "format_2")
    table = results_table(run.real)
    assert list(table["ended"]) == ["converged", "diverged"] and table["note"][1] == "no scores: the fit diverged"
    assert run.real[0].labels[1, 0] == 1_700_000_002 and (table["mse"][0], table["r2"][0]) == (0.25, 0.75)


def test_format_3_stays_readable():
    run = storage.load_run(Path(__file__).parent / "format_3")
    assert run.notes == ["A sentence.", Finding("few_examples", {"count": 4})]


def test_a_newer_format_is_refused_by_name(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT_VERSION", 99)
        storage.save_run(Run(), tmp_path)
    with pytest.raises(InputError, match="format version 99"):
        storage.load_run(tmp_path)


def test_damage_is_refused_or_harmless(tmp_path):
    e = evaluation(n=12, layers=1, skill={"logistic": 1})
    storage.save_run(Run(evaluations=[e]), tmp_path)
    path, rng = tmp_path / storage.SCORES_FILE, np.random.default_rng(0)
    whole = path.read_bytes()
    for length in (0, 3, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match="truncated or damaged"):
            storage.load_run(tmp_path)
    for position in rng.integers(len(whole), size=200):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 0x55]) + whole[position + 1 :])
        try:
            loaded = storage.load_run(tmp_path).real[0]
        except InputError:
            continue
        np.testing.assert_array_equal(loaded.probes["logistic"].logits, e.probes["logistic"].logits)


def test_a_pickled_entry_is_not_loaded(tmp_path):
    np.savez(tmp_path / storage.SCORES_FILE, index=np.array([{}], object))
    with pytest.raises(InputError, match="damaged"):
        storage.load_run(tmp_path)


def test_a_full_disk_leaves_the_earlier_file(tmp_path, monkeypatch):
    storage.save_run(Run(notes=["first"]), tmp_path)

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="disk is full"):
        storage.save_run(Run(notes=["second"]), tmp_path)
    assert storage.load_run(tmp_path).notes == ["first"]
    assert os.listdir(tmp_path) == [storage.SCORES_FILE]


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    texts = ["=1+1", "+a", "-b", "@c", "\t=d", "é\r=e", "plain"]
    write_csv(pd.DataFrame({"label": texts, "layer": -1, "difference": -0.5}), tmp_path / "t.csv")
    with open(tmp_path / "t.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file))[1:]
    assert [row[0] for row in rows] == ["'=1+1", "'+a", "'-b", "'@c", "'\t=d", "é\r=e", "plain"]
    assert {tuple(row[1:]) for row in rows} == {("-1", "-0.5")}
