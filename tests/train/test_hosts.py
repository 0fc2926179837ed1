"""Several devices, several processes and a kill, each against one unbroken run of the command line."""

import os
import shutil
import subprocess
import time
from functools import partial

import numpy as np
import pandas as pd
import pytest

from probing_jax import Linear, load_probe, load_results, sweep
from tests import helpers
from tests.helpers import COMMAND, WITHOUT_FIGURES, contents, free_port, signal

pytestmark = pytest.mark.slow

# Neither 3 folds nor 7 or 3 layers divide evenly over four devices or two processes. Sharded programs round
# differently, and hundreds of epochs would amplify that, so the MLP trains briefly.
FLAGS = ["--activations=x.npy", "--labels=y.npy", "--folds=3", "--controls=none", "--hidden=16", "--epochs=20"]
FLAGS += ["--probes=mass_mean,mlp"]
# A test run in the background hands its children a Ctrl-C that is switched off.
INTERRUPTIBLE = [
    COMMAND[0],
    "-c",
    "import runpy, signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
    "runpy.run_module('probing_jax.run', run_name='__main__')",
]
CPU = {"JAX_PLATFORMS": "cpu"}
run = partial(helpers.run, command=WITHOUT_FIGURES)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("hosts")
    x, y = signal(layers=7)
    np.save(path / "x.npy", x)
    np.save(path / "y.npy", y)
    assert "JAX backend: cpu (1 x" in run(*FLAGS, "--output_dir=one", cwd=path, env=CPU)
    return path


def assert_same(folder, name, layers=slice(None)):
    for probe in ("mass_mean", "mlp"):
        ours, expected = (load_results(folder / each).scores(probe) for each in (name, "one"))
        np.testing.assert_allclose(ours, expected[layers], atol=2e-3)


def test_four_devices(folder):
    text = run(*FLAGS, "--layers=4-6", "--output_dir=four", cwd=folder, env=CPU | {"JAX_NUM_CPU_DEVICES": "4"})
    assert "JAX backend: cpu (4 x" in text
    assert_same(folder, "four", slice(4, 7))


def on_two_hosts(folder, *flags, command=WITHOUT_FIGURES):
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()} | CPU
    flags = [*flags, f"--coordinator=127.0.0.1:{free_port()}", "--processes=2"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    hosts = [subprocess.Popen([*command, *flags, f"--process_id={i}"], cwd=folder, env=env, **pipes) for i in (0, 1)]
    try:
        texts = [host.communicate(timeout=300)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0], texts
    assert "on 2 hosts" in texts[0] and "Report:" not in texts[1]


def test_two_processes_on_loopback_finish_what_one_began(folder):
    shutil.copytree(folder / "one", folder / "two", ignore=shutil.ignore_patterns("layer_00[2-6]", "*.npz"))
    on_two_hosts(folder, *FLAGS, "--output_dir=two", command=COMMAND)
    assert_same(folder, "two")
    assert load_probe(folder / "two", probe="mlp").layer == load_probe(folder / "one", probe="mlp").layer


def test_the_rows_of_one_layer_and_one_fit_are_sharded_over_devices_and_hosts(folder):
    flags = [*FLAGS[:2], "--layers=6", "--holdout=0.3", "--controls=none"]
    run(*flags, "--probes=logistic,mlp,lda", "--output_dir=rows", cwd=folder, env=CPU | {"JAX_NUM_CPU_DEVICES": "4"})
    on_two_hosts(folder, *flags, "--probes=linear", "--batch_size=0", "--epochs=30", "--output_dir=host_rows")
    one = sweep(*signal(layers=7), ["logistic", "mlp", "lda", Linear(batch_size=0, epochs=30)], layers=[6], holdout=0.3)
    for name, probe in [("rows", "logistic"), ("rows", "mlp"), ("rows", "lda"), ("host_rows", "linear")]:
        gaps = np.abs(load_results(folder / name).scores(probe) - one.scores(probe))
        assert np.median(gaps) < 0.03 if probe == "mlp" else gaps.max() < 5e-3  # Training amplifies rounding.


@pytest.mark.parametrize(("how", "sign"), [("kill", "probes/*/layer_001"), ("interrupt", "probes/*/plan.json")])
def test_the_same_command_resumes(folder, how, sign):
    flags, output = [*FLAGS, f"--output_dir={how}"], folder / how
    with subprocess.Popen(
        [*INTERRUPTIBLE, *flags], cwd=folder, env=os.environ | CPU, stderr=subprocess.PIPE
    ) as process:
        while process.poll() is None and not list(output.glob(sign)):
            time.sleep(0.005)
        process.send_signal(9 if how == "kill" else 2)
        said = process.communicate()[1].decode()
    assert not (output / "report.html").exists()
    assert how == "kill" or (process.returncode == 130 and "Traceback" not in said and "resumes" in said)
    kept = {path: data for layer in output.glob("probes/*/layer_*") for path, data in contents(layer).items()}
    run(*flags, cwd=folder, env=CPU)
    assert kept.items() <= contents(output).items()
    pd.testing.assert_frame_equal(*(pd.read_csv(folder / each / "results.csv") for each in (how, "one")))


def test_a_finished_folder_is_left_alone_and_other_settings_are_named(folder, command, monkeypatch):
    monkeypatch.chdir(folder)
    before = contents(folder / "one")
    assert "Nothing was overwritten" in command(*FLAGS, "--output_dir=one")
    assert "--folds was 3 and is now 4" in command(*FLAGS, "--folds=4", "--output_dir=one", status=2)
    assert contents(folder / "one") == before


def test_run_flags_repeats_the_run(folder):
    run("--flagfile=one/run.flags", "--output_dir=again", cwd=folder, env=CPU)
    assert (folder / "again/results.csv").read_bytes() == (folder / "one/results.csv").read_bytes()
