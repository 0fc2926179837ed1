import signal as signals
import threading

import pytest

from probing_jax import InputError, sweep
from tests.helpers import contents, signal

X, Y = signal()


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


def test_a_full_disk_gives_advice_and_the_run_resumes(tmp_path, monkeypatch):
    from orbax.checkpoint import v1 as orbax

    save, calls = orbax.save, []

    def fill_up(*arguments):
        calls.append(save(*arguments))
        if len(calls) == 2:
            raise ValueError("RESOURCE_EXHAUSTED: No space left on device")

    monkeypatch.setattr(orbax, "save", fill_up)
    with pytest.raises(InputError, match="disk is full"):
        sweep(X, Y, ["mass_mean"], output_dir=tmp_path)
    assert sweep(X, Y, ["mass_mean"], output_dir=tmp_path).table.equals(sweep(X, Y, ["mass_mean"]).table)
    assert len(calls) == 4


def test_ctrl_c_lets_the_checkpoint_under_way_finish(tmp_path, monkeypatch):
    from orbax.checkpoint import v1 as orbax

    save, seen = orbax.save, threading.Event()

    def interrupt(*_):
        seen.set()
        raise KeyboardInterrupt

    def interrupted_save(*arguments):
        while not seen.wait(0.2):
            signals.pthread_kill(threading.main_thread().ident, signals.SIGINT)
        save(*arguments)

    monkeypatch.setattr(orbax, "save", interrupted_save)
    previous = signals.signal(signals.SIGINT, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            sweep(X, Y, ["mass_mean"], output_dir=tmp_path)
    finally:
        signals.signal(signals.SIGINT, previous)
    assert {path.name for path in tmp_path.glob("probes/*/*")} == {"plan.json", "layer_000"}
