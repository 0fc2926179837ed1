import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.conftest import CHECKOUT
from tests.helpers import run

FOLDERS = {"probing_jax": "probing_jax", "extract": "extract", "configs": "probing_jax/configs"}


@pytest.mark.slow
def test_the_wheel_is_whole_and_runs_the_demo_outside_the_checkout(tmp_path, tiny_qwen):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in FOLDERS:
        shutil.copytree(CHECKOUT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    expected = {
        f"{place}/{file.relative_to(source / folder)}"
        for folder, place in FOLDERS.items()
        for file in (source / folder).rglob("*")
        if file.is_file()
    }
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, source)
    build = f"from setuptools import build_meta; build_meta.build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info" not in name} == expected
        wheel.extractall(site)
    assert {"probing_jax/py.typed", "extract/py.typed"} <= expected

    (site / "probing_jax/configs/installed.flags").write_text("--flagfile=demo.flags\n--layers=0,4")
    env, flags = {"PYTHONPATH": os.fspath(site)}, ["--flagfile=installed.flags", f"--models={tiny_qwen}"]
    last = run(*flags, "--probes=mass_mean", cwd=tmp_path, env=env).split("Report: ")[1].splitlines()[0]
    assert (tmp_path / last).is_file()
    assert "qwen.flags" in run("--help", cwd=tmp_path, env=env)
