"""A stored folder of the third format opens, resumes and scores. Running this module made it."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

from probing_jax import load_probe, load_results, sweep
from tests.formats import cases
from tests.helpers import contents

ARCHIVE = Path(__file__).with_name("third_format.zip")


def run(folder):
    x, y, _ = cases.arrays()
    rows = np.r_[np.arange(80), np.arange(10)]  # The copies make groups, which the folder records.
    further = {"controls": "shuffled", "all_layers": "stack", "shots": [2], "draws": 2}
    return sweep(x[:, rows], y[rows], "mass_mean", folds=2, output_dir=folder, **further)


def saved_scores(folder):
    x = cases.arrays()[0]
    one, stack = (load_probe(folder, layer=layer, probe="mass_mean") for layer in (1, "stack"))
    return np.stack([one.decision_function(x[1]), stack.decision_function(x)])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
def test_it_opens_scores_the_same_and_resumes(tmp_path):
    shutil.unpack_archive(ARCHIVE, tmp_path)
    folder = tmp_path / "run"
    stored = load_results(folder)
    assert json.loads((folder / "run.json").read_text())["format_version"] == 3
    assert stored.examples.group.nunique() == 80 and "shuffled" in set(stored.controls.control)
    assert set(stored.all_layers.method) == {"best_layer", "stack"} and set(stored.few_shot.draw) == {0, 1}
    np.testing.assert_allclose(saved_scores(folder), np.load(tmp_path / "scores.npy"), atol=1e-5)
    kept, removed = sorted(folder.glob("probes/*/layer_0*"))
    shutil.rmtree(removed)
    before = contents(kept)
    np.testing.assert_allclose(run(folder).scores("mass_mean"), stored.scores("mass_mean"), atol=1e-3)
    assert contents(kept) == before and removed.is_dir()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        made = run(Path(root, "run")).folder
        np.save(Path(root, "scores.npy"), saved_scores(made))
        shutil.rmtree(made / "figures")  # To keep it small.
        (made / "report.html").write_text("")
        shutil.make_archive(str(ARCHIVE.with_suffix("")), "zip", root)
