"""What the first release stored still opens, resumes and scores as it did."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from probing_jax import load_results, sweep
from probing_jax.experiments.patch import patching_grid
from probing_jax.plans import execute
from probing_jax.scores.storage import load_run
from tests.formats import cases
from tests.helpers import contents


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The unpacked archive. The working folder holds its inputs, and the cache is its own."""
    shutil.unpack_archive(Path(__file__).with_name("first_release.zip"), tmp_path / "stored")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PROBING_JAX_CACHE", str(tmp_path / "stored/cache"))
    cases.write_inputs()
    return tmp_path / "stored"


@pytest.fixture
def formats(monkeypatch):
    """The format in which each plan is told that its run began."""
    seen, fit = [], execute.fit_or_resume

    def spy(x, plan, compute, store, about, title):
        seen.append(about["begun_in_format"])
        return fit(x, plan, compute, store, about, title)

    monkeypatch.setattr(execute, "fit_or_resume", spy)
    return seen


@pytest.mark.parametrize("folder", cases.RUNS)
def test_an_unfinished_run_ends_as_it_would_have_and_from_the_cache(folder, stored, formats):
    shutil.copytree(stored / "unfinished" / folder, folder)
    [fitted] = Path(folder).glob("probes/*/layer_*")
    dumps, checkpoint = contents(stored / "cache/dumps"), contents(fitted)
    cases.RUNS[folder]()
    assert contents(stored / "cache/dumps") == dumps and contents(fitted) == checkpoint
    assert formats == [1] and json.loads(Path(folder, "run.json").read_text())["format_version"] == 1
    for ours, theirs in zip(*(load_run(root / folder).real for root in (Path(), stored / "finished")), strict=True):
        assert ours.key == theirs.key and list(ours.probes) == list(theirs.probes)
        for name, scores in theirs.probes.items():
            np.testing.assert_allclose(ours.probes[name].logits, scores.logits, atol=5e-3, err_msg=name)
    np.testing.assert_allclose(cases.probe_scores(folder), np.load(stored / f"{Path(folder).name}.npy"), atol=2e-2)


@pytest.mark.parametrize("folder", cases.RUNS)
def test_a_finished_run_opens_and_its_probes_score_the_same(folder, stored):
    shutil.copytree(stored / "finished" / folder, folder)
    before = contents(Path(folder))
    np.testing.assert_allclose(cases.probe_scores(folder), np.load(stored / f"{Path(folder).name}.npy"), atol=1e-5)
    assert set(load_results(folder).table.layer) == {0, 1}
    if not folder.startswith("outputs"):  # Without a folder, the command would start another run.
        cases.RUNS[folder]()
    assert contents(Path(folder)) == before


def test_a_new_run_begins_in_the_second_format(tmp_path, formats):
    sweep(*cases.arrays()[:2], ["mass_mean"], folds=2, output_dir=tmp_path)
    assert formats == [2] and json.loads((tmp_path / "run.json").read_text())["format_version"] == 2


def test_a_stored_patching_grid_is_read_and_not_computed_again():
    grid = patching_grid("model", None, [], None, Path(__file__).with_name("output_v1"))
    stored = json.loads(next(Path(__file__).parent.glob("output_v1/patching/*.json")).read_text())
    np.testing.assert_allclose(grid.grid, stored["grid"])
    assert grid.chosen == stored["chosen"]
