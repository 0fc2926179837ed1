"""What a second run of the command line is spared."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from jax.sharding import Mesh

from probing_jax.backend import executables
from probing_jax.probes.logistic import Logistic

# The real command line, which then says what it imported, started and traced.
WATCHED = """
import atexit, json, runpy, sys
seen = {"children": [], "lowered": 0}
def note(event, arguments):
    if event == "subprocess.Popen" and "extract.worker" in str(arguments[1]):
        seen["children"].append("after JAX" if "jax" in sys.modules else "before JAX")
    if event == "probing_jax.lower":
        seen["lowered"] += 1
sys.addaudithook(note)
from probing_jax.cli import main
def watching(study, start=main.head_start.start_model):
    start(study)
    from probing_jax.backend import compiling
    lower = compiling.lower
    compiling.lower = lambda *given: sys.audit("probing_jax.lower") or lower(*given)
main.head_start.start_model = watching
atexit.register(lambda: print(json.dumps(seen | {"heavy": sorted({"torch", "transformers"} & set(sys.modules))})))
runpy.run_module("probing_jax.run", run_name="__main__")
"""
NOTHING = {"children": [], "lowered": 0, "heavy": []}


@pytest.fixture
def watched(tiny_qwen, tmp_path):
    def run(*more):
        flags = [f"--models={tiny_qwen}", "--datasets=demo", "--layers=1", "--controls=none", "--cache_dir=cache"]
        command = [sys.executable, "-c", WATCHED, *flags, "--probes=ridge", *more]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr[-3000:]
        *said, seen = done.stdout.splitlines()
        return said, json.loads(seen)

    return run


@pytest.mark.slow
def test_a_second_run_starts_no_model_traces_nothing_and_scores_the_same(watched, tmp_path):
    assert watched("--output_dir=one")[1] == {"children": ["before JAX"], "lowered": 1, "heavy": []}
    assert watched("--output_dir=two")[1] == NOTHING
    pd.testing.assert_frame_equal(*(pd.read_csv(tmp_path / name / "results.csv") for name in ("one", "two")))


def test_a_dry_run_measures_a_model_once(tiny_qwen, command, monkeypatch):
    flags = f"--models={tiny_qwen}", "--datasets=demo", "--dry_run", "--cache_dir=cache"
    first = command(*flags)
    monkeypatch.setattr("probing_jax.models.model.run_in_child", None)
    for name in ("torch", "transformers"):
        monkeypatch.setitem(sys.modules, name, None)  # Importing it fails.
    assert command(*flags) == first
    with pytest.raises(TypeError, match="not callable"):  # Other settings have other checks to pass.
        command(*flags, "--blocks=other")


@pytest.fixture
def is_compiled(tmp_path, monkeypatch):
    """Asks the store for a program, and tells whether that had to be compiled."""
    monkeypatch.setattr(executables, "_software", "this release")
    mesh = Mesh(np.array(jax.devices()[:1]), ["layers"])

    def ask(program, length=3):
        shape, lowered = jax.ShapeDtypeStruct((length,), np.float32), []
        found = executables.kept(
            program, mesh, shape, tmp_path, lambda: lowered.append(1) or jax.jit(jax.lax.neg).lower(shape)
        )
        np.testing.assert_array_equal(found(np.ones(length, np.float32)), -np.ones(length))
        return bool(lowered)

    return ask


def test_an_executable_is_never_served_after_anything_changed(is_compiled, tmp_path, monkeypatch):
    probe = Logistic(C=1.0)
    assert is_compiled(probe) and not is_compiled(Logistic(C=1.0))
    assert is_compiled(replace(probe, C=2.0)) and is_compiled(probe, length=4)
    monkeypatch.setattr(executables, "_software", "edited source")
    assert is_compiled(probe)
    monkeypatch.setenv("XLA_FLAGS", os.environ.get("XLA_FLAGS", "") + " ")
    assert is_compiled(probe) and not is_compiled(probe)
    for file in tmp_path.glob("*.executable"):
        file.write_bytes(file.read_bytes()[:-1])
    assert is_compiled(probe) and not is_compiled(probe)


def test_a_program_with_a_users_code_is_not_kept(is_compiled):
    for program in ((Logistic(), np.mean), (Logistic(), lambda x: x)):
        assert is_compiled(program) and is_compiled(program)
