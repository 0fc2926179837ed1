"""Two real processes with Slurm's variables, joined on loopback."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from probing_jax import load_results, study
from tests.helpers import free_port

# The command line, spared a child process and the figures.
TASK = """
import sys, pytest
from probing_jax.cli.main import main
from probing_jax.report import page
from tests.shortcuts import run_models_here
run_models_here(pytest.MonkeyPatch())
page.charts = lambda *_, **__: []
sys.exit(main(sys.argv[1:]))
"""
SETTINGS = {"datasets": "demo", "max_examples": 40, "layers": 1, "probes": "mass_mean", "folds": 2, "controls": "none"}


@pytest.mark.slow
def test_slurm_s_tasks_share_a_run_and_skip_a_model_that_one_cannot_load(tiny_qwen, tmp_path, no_child, no_figures):
    for task in "01":
        shutil.copytree(tiny_qwen, tmp_path / task / "local")
    (tmp_path / "1/local/model.safetensors").write_bytes(b"cut short")
    cache, output = tmp_path / "cache", tmp_path / "out"
    flags = SETTINGS | {"models": f"local,{tiny_qwen}", "cache_dir": cache, "output_dir": output}
    flags |= {"coordinator": f"127.0.0.1:{free_port()}", "processes": 2}
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    env |= {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "SLURM_NTASKS": "2"}
    tasks = [
        subprocess.Popen(
            [sys.executable, "-c", TASK, f"--process_id={task}", *(f"--{name}={v}" for name, v in flags.items())],
            cwd=tmp_path / task,
            env=env | {"SLURM_PROCID": task, "SLURM_LOCALID": task},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for task in "01"
    ]
    try:
        first, second = (task.communicate(timeout=300)[0] for task in tasks)
    finally:
        for task in tasks:
            task.kill()
    assert "Traceback" not in first + second and "failed on process 1" in first and "damaged" in second
    assert "on 2 hosts), precision auto" in first.partition("Reading the activations")[0]
    together = load_results(output)
    assert list(together.failures.name) == ["local"]
    alone = study(tiny_qwen, cache_dir=tmp_path / "other", **SETTINGS)
    np.testing.assert_allclose(together.scores("mass_mean"), alone.scores("mass_mean"), atol=1e-2)
