import shutil
from pathlib import Path

import pytest

from probing_jax import InputError, sweep
from tests.formats import cases


def test_a_stored_record_of_a_run_knows_its_own_call(tmp_path):
    shutil.copy(Path(__file__).with_name("run_v2.json"), tmp_path / "run.json")
    x, y, _ = cases.arrays()
    with pytest.raises(InputError, match="dataset was 'signs' and is now 'other'"):
        sweep(x, y, ["mass_mean"], folds=2, name="other", output_dir=tmp_path)
    assert sweep(x, y, ["mass_mean"], folds=2, name="signs", output_dir=tmp_path).folder == tmp_path
    assert (tmp_path / "results.csv").exists()
