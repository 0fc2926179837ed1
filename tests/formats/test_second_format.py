"""A stored folder of the second format opens and scores. Running this module at commit 1f3b06b makes it."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

from probing_jax import InputError, ProbingWarning, load_results, sweep
from tests.formats import cases
from tests.helpers import contents

ARCHIVE = Path(__file__).with_name("second_format.zip")


def run(folder, name="signs"):
    return sweep(*cases.arrays()[:2], folds=2, name=name, output_dir=folder)


@pytest.fixture
def folder(tmp_path):
    shutil.unpack_archive(ARCHIVE, tmp_path)
    return tmp_path / "run"


def test_it_opens_and_its_probes_score_the_same(folder):
    records = [folder / "run.json", *folder.glob("probes/*/plan.json")]
    assert [json.loads(file.read_text())["format_version"] for file in records] == [2, 2]
    table = load_results(folder).table
    assert set(table.probe) == {"logistic", "mlp"} and (table.ended != "").all()
    np.testing.assert_allclose(cases.probe_scores(folder), np.load(folder.parent / "scores.npy"), atol=1e-5)


@pytest.mark.slow
def test_its_own_call_returns_it_as_it_was_and_writes_a_missing_table_again(folder):
    stored, fits = load_results(folder), contents(folder / "probes")
    with pytest.raises(InputError, match="dataset was 'signs' and is now 'other'"):
        run(folder, "other")
    (folder / "results.csv").unlink()
    with pytest.warns(ProbingWarning, match="finished run of an earlier release"):
        again = run(folder)
    assert contents(folder / "probes") == fits and (folder / "results.csv").exists()
    np.testing.assert_array_equal(again.scores("mlp"), stored.scores("mlp"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        made = run(Path(root, "run")).folder
        np.save(Path(root, "scores.npy"), cases.probe_scores(made))
        shutil.rmtree(made / "figures")  # To keep it small.
        (made / "report.html").write_text("")
        shutil.make_archive(str(ARCHIVE.with_suffix("")), "zip", root)
