"""What the first release stored still opens and scores as it did, and its unfinished runs finish."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from probing_jax import load_results
from probing_jax.scores.storage import load_run
from probing_jax.studies.experiments.patch import patching_grid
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


@pytest.mark.slow
@pytest.mark.parametrize("folder", cases.RUNS)
def test_an_unfinished_run_is_fitted_again_from_its_cached_dump(folder, stored, capsys, recwarn):
    shutil.copytree(stored / "unfinished" / folder, folder)
    dumps = contents(stored / "cache/dumps")
    cases.RUNS[folder]()
    said = capsys.readouterr().err + " ".join(str(each.message) for each in recwarn)
    assert "all layers are fitted again" in said and contents(stored / "cache/dumps") == dumps
    assert json.loads(Path(folder, "run.json").read_text())["format_version"] == 3
    for ours, theirs in zip(*(load_run(root / folder).real for root in (Path(), stored / "finished")), strict=True):
        assert ours.key == theirs.key and list(ours.probes) == list(theirs.probes) and ours.layers == theirs.layers
        for name, scores in theirs.probes.items() if folder == "toxicity" else ():  # A paper's recipe does not change.
            np.testing.assert_allclose(ours.probes[name].logits, scores.logits, atol=5e-3, err_msg=name)
    assert np.isfinite(cases.probe_scores(folder)).all()


@pytest.mark.parametrize("folder", cases.RUNS)
def test_a_finished_run_opens_and_its_probes_score_the_same(folder, stored):
    shutil.copytree(stored / "finished" / folder, folder)
    before = contents(Path(folder))
    np.testing.assert_allclose(cases.probe_scores(folder), np.load(stored / f"{Path(folder).name}.npy"), atol=1e-5)
    assert set(load_results(folder).table.layer) == {0, 1}
    if not folder.startswith("outputs"):  # Without a folder, the command would start another run.
        cases.RUNS[folder]()
    assert contents(Path(folder)) == before


def test_a_stored_patching_grid_is_read_and_not_computed_again():
    grid = patching_grid("model", None, [], None, None, None, Path(__file__).with_name("output_v1"))
    stored = json.loads(next(Path(__file__).parent.glob("output_v1/patching/*.json")).read_text())
    np.testing.assert_allclose(grid.grid, stored["grid"])
    assert grid.chosen == stored["chosen"]
