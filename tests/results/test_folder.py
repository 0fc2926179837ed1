import errno
from pathlib import Path

import pytest

from probing_jax import InputError, load_probe, sweep
from tests.helpers import contents, signal

X, Y = signal()
pytestmark = pytest.mark.usefixtures("no_figures")


def test_an_output_folder_is_never_overwritten(tmp_path):
    first = sweep(X, Y, ["mass_mean"], output_dir=tmp_path / "run")
    before = contents(tmp_path)
    assert sweep(X, Y, ["mass_mean"], output_dir=tmp_path / "run").table.equals(first.table)
    for change, named in [({"x": X + 1}, "activations"), ({"labels": 1 - Y}, "labels"), ({"folds": 3}, "splits")]:
        with pytest.raises(InputError, match=f"{named} was"):
            sweep(**{"x": X, "labels": Y, **change}, probes=["mass_mean"], output_dir=tmp_path / "run")
    with pytest.raises(InputError, match="already holds files"):
        sweep(X, Y, ["mass_mean"], output_dir=tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(OSError(errno.ENOSPC, "No space left"), InputError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_full_disk_or_ctrl_c_leaves_whole_layers_and_the_run_resumes(tmp_path, monkeypatch, failure, raised):
    rename, calls = Path.rename, []

    def fail_once(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            raise failure
        return rename(*arguments)

    monkeypatch.setattr(Path, "rename", fail_once)
    with pytest.raises(raised, match="disk is full" if raised is InputError else None):
        sweep(X, Y, ["mass_mean"], output_dir=tmp_path)
    assert [path.name for path in tmp_path.glob("probes/*/layer_*")] == ["layer_000"]
    assert sweep(X, Y, ["mass_mean"], output_dir=tmp_path).table.equals(sweep(X, Y, ["mass_mean"]).table)
    assert len(calls) == 4


def test_one_changed_byte_in_a_checkpoint_is_noticed(tmp_path):
    sweep(X, Y, ["mass_mean"], output_dir=tmp_path)
    [file] = tmp_path.glob("probes/*/layer_002/*")
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    with pytest.raises(InputError, match="layer_002 is truncated or damaged"):
        load_probe(tmp_path, 2, "mass_mean")
