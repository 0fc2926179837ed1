"""What pyproject.toml, the lock and the Makefile promise about other packages."""

import ast
import os
import pkgutil
import re
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.conftest import CHECKOUT

PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
NEEDED = [Requirement(line) for line in PROJECT["dependencies"]]
EXTRAS = {name: [Requirement(line) for line in lines] for name, lines in PROJECT["optional-dependencies"].items()}
OPTIONAL = [*EXTRAS["openai"], *EXTRAS["peft"], *EXTRAS["quantize"]]
ALL = [r for r in (*NEEDED, *OPTIONAL, *EXTRAS["dev"]) if r.name != PROJECT["name"]]
LOCK_TEXT = (CHECKOUT / "requirements.lock").read_text()
LOCK = {canonicalize_name(r.name): r for r in map(Requirement, LOCK_TEXT.splitlines())}
PLATFORMS = {
    "Windows": {"sys_platform": "win32", "os_name": "nt", "platform_machine": "AMD64"},
    "Darwin": {"sys_platform": "darwin", "os_name": "posix", "platform_machine": "arm64"},
}
needs_make = pytest.mark.skipif(not shutil.which("make"), reason="needs make")


def dotted_imports(*folders):
    names = set()
    for file in (file for folder in folders for file in (CHECKOUT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return names


def imported(*folders):
    names = {name.split(".")[0] for name in dotted_imports(*folders)}
    return names - sys.stdlib_module_names - {"probing_jax", "extract", "tests", "benchmarks"}


@pytest.mark.parametrize(
    ("folders", "declared"), [(("probing_jax", "extract"), [*NEEDED, *OPTIONAL]), (("tests",), ALL)]
)
@pytest.mark.slow
def test_whatever_is_imported_is_declared(folders, declared):
    names, owners = {canonicalize_name(r.name) for r in declared}, metadata.packages_distributions()
    modules = imported(*folders)
    assert "numpy" in modules
    assert not [name for name in modules if names.isdisjoint(map(canonicalize_name, owners.get(name, [name])))]


def test_transformers_can_read_a_tokenizer_that_ships_only_a_sentencepiece_model():
    """We import neither package, and transformers does not require them. DeBERTa-v3 needs both."""
    assert {"sentencepiece", "protobuf"} <= {r.name for r in NEEDED}


def test_every_dependency_has_a_floor_that_allows_what_is_locked_and_promised():
    versions = [(name, next(iter(r.specifier)).version) for name, r in LOCK.items()]
    versions += [("torch", "2.11"), ("transformers", "5.17"), ("jax", "0.11")]
    for r in ALL:
        own = [version for name, version in versions if name == canonicalize_name(r.name)]
        assert any(s.operator == ">=" for s in r.specifier) and own and all(v in r.specifier for v in own), r


@pytest.mark.parametrize("system", PLATFORMS)
def test_the_lock_asks_no_platform_for_what_its_packages_spare_it(system):
    def wanted(requirements, **platform):
        kept = [r for r in requirements if not r.marker or r.marker.evaluate({"extra": "", **platform})]
        return {canonicalize_name(r.name) for r in kept}

    installed = [d for d in metadata.distributions() if canonicalize_name(d.name) in LOCK]
    asked = [Requirement(line) for d in installed for line in d.requires or ()]
    there = {"platform_system": system, **PLATFORMS[system]}
    spared = wanted(asked) - wanted([*asked, *ALL], **there)
    assert not spared & wanted(LOCK.values(), **there)


def fake(path, output):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\ncat <<END\n{output}\nEND\n")
    path.chmod(0o755)


def make(folder, *arguments):
    env = {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
    command = ["make", "-f", CHECKOUT / "Makefile", *arguments]
    return subprocess.run(command, cwd=folder, env=env, check=True, capture_output=True, text=True).stdout


@needs_make
def test_make_lock_keeps_the_markers(tmp_path):
    frozen = [f"{r.name}{r.specifier}{'+cpu' * (name == 'torch')}" for name, r in LOCK.items()]
    fake(tmp_path / ".venv/bin/python", "\n".join(frozen))
    make(tmp_path, "lock")
    assert (tmp_path / "requirements.lock").read_text() == LOCK_TEXT


@needs_make
@pytest.mark.parametrize(
    ("gpus", "extra"),
    [
        ("580.65.06, 9.0\n580.65.06, 9.0", "cuda13"),
        ("580.65.06, 7.0", "cuda12"),
        ("550.54.15, 8.0", "cuda12"),
        ("470.256.02, 7.5", None),
        ("NVIDIA-SMI has failed because it could not communicate with the driver.", None),
    ],
)
def test_the_demo_installs_the_extra_that_the_driver_can_run(tmp_path, gpus, extra):
    fake(tmp_path / "nvidia-smi", gpus)
    for name in ("pyproject.toml", "requirements.lock"):
        shutil.copy(CHECKOUT / name, tmp_path)
    demo = make(tmp_path, "--dry-run", "demo")
    assert (f"'jax[{extra}]'" in demo and f"PYTHONPATH=.venv/{extra} .venv" in demo) if extra else "cuda" not in demo
    assert (f"{LOCK['torch']}+cu126" in demo) == (extra == "cuda12")
    assert "cuda" not in make(tmp_path, "--dry-run", "test")


def test_the_cuda12_extra_keeps_to_a_pytorch_whose_default_wheel_is_for_cuda_12():
    [torch] = [r.specifier for r in EXTRAS["cuda12"] if r.name == "torch"]
    assert "2.10.0" in torch and "2.11.0" not in torch


def test_what_is_imported_from_an_unstable_module_exists_and_has_an_upper_bound():
    unstable = re.compile(r".*\.(experimental|_)|transformers\.(models|\w+_utils)")
    names = {name for name in dotted_imports("probing_jax", "extract") if unstable.match(name)}
    names = {name for name in names if not name.startswith(("probing_jax.", "extract."))}
    bounded = {r.name for r in NEEDED if any(s.operator == "<" for s in r.specifier)}
    assert "jax.experimental.multihost_utils" in names
    assert not [name for name in names if name.split(".")[0] not in bounded]
    for name in names:
        assert pkgutil.resolve_name(name) is not None
