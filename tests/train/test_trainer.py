import gc
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

from probing_jax import MLP, InputError, Logistic, sweep
from probing_jax.backend import compiling, devices
from probing_jax.backend.compute import Compute
from probing_jax.probes.base import KINDS, Shape
from probing_jax.results.fitting import compile_ahead
from probing_jax.solvers.fits import Task
from probing_jax.train.calls import VECTORS, Calls
from probing_jax.train.chunks import Machine, plan_chunks
from probing_jax.train.plan import Fit, Plan
from tests.helpers import signal

BINARY = Task("binary", 1)


def calls(probes, task, examples=180, width=200, layout=VECTORS):
    """For two layers and five folds."""
    rows = np.arange(examples)
    splits = [(rows[rows % 5 != fold], rows[rows % 5 == fold]) for fold in range(5)]
    fits = [Fit(train=train, validation=train[::7], test=test, fold=i) for i, (train, test) in enumerate(splits)]
    targets = np.tile(rows[None, :, None] % 2, task.labels).astype(np.float32)
    plan = Plan(probes=dict(enumerate(probes)), fits=fits, targets=targets, task=task, folds=rows % 5)
    return Calls(plan, [examples], width, 2, Compute(), layout)


@pytest.mark.slow
def test_lda_with_a_hundred_classes_ends():
    rng, y = np.random.default_rng(0), np.arange(1000) % 100
    x = rng.normal(size=(2, 1000, 16)) + 3 * rng.normal(size=(100, 16))[y]
    assert sweep(x, y, ["lda"], folds=2).table.accuracy.min() > 0.95


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="counts memory maps as Linux lists them")
@pytest.mark.slow
def test_programs_of_earlier_shapes_are_let_go(monkeypatch):
    monkeypatch.setattr(compiling, "_KEPT", 2)
    monkeypatch.setattr(compiling, "_programs", OrderedDict())
    maps = []
    for width in range(3, 9):
        calls([KINDS["mass_mean"]()], BINARY, width=width).compile(0)
        gc.collect()
        maps.append(len(Path("/proc/self/maps").read_text().splitlines()))
    assert maps[-1] - maps[2] < 60  # One program has more.


@pytest.mark.slow
def test_a_program_is_compiled_ahead_and_kept_on_disk_without_a_lasting_setting(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "_gpu_present", lambda: False)
    plan, compute = calls([MLP(3, epochs=1, linear_skip=False)], BINARY).plan, Compute(cache_dir=tmp_path)
    compile_ahead(plan, [180], 5, 2, compute)
    assert list((tmp_path / "compiled").glob("jit_chunk*")) and not jax.config.values["jax_compilation_cache_dir"]
    monkeypatch.setattr(compiling, "lower", None)
    assert Calls(plan, [180], 5, 2, compute).compile(0)


@pytest.mark.slow
def test_an_accelerators_wide_batches_give_the_same_results(monkeypatch):
    x, y = signal()
    arguments = {"probes": ["logistic", "mlp", "ridge"], "folds": 3, "repeats": 2, "groups": np.arange(180) // 7}
    narrow = sweep(x, y, **arguments)
    monkeypatch.setattr(devices, "this_machine", lambda: Machine(devices=1, cores=0, memory=8e9))
    wide = sweep(x, y, **arguments)
    for probe in arguments["probes"]:
        for seed in (0, 1):
            gaps = np.abs(wide.scores(probe, seed) - narrow.scores(probe, seed))
            # A ReLU that flips by rounding sends a training a slightly different way.
            typical, most = (0.02, 0.5) if probe == "mlp" else (1e-4, 5e-3)
            assert np.median(gaps) < typical and gaps.max() < most
    assert np.abs(wide.scores("mlp", 0) - wide.scores("mlp", 1)).max() > 0.05


@pytest.mark.slow
def test_a_fit_depends_on_its_identity_and_not_on_its_company():
    x, y = signal()
    alone = sweep(x, y, ["mlp"], layers=[2], folds=3)
    together = sweep(x, y, ["mass_mean", "mlp"], folds=3, controls=["shuffled", "mdl"], memory_gb=0.004)
    # On a GPU the width of a batch changes the rounding, which training amplifies.
    tolerance = 1e-4 if jax.default_backend() == "cpu" else 0.1
    np.testing.assert_allclose(together.scores("mlp")[2], alone.scores("mlp")[0], atol=tolerance)


@pytest.mark.slow
def test_a_sweep_compiles_once_per_group_of_probes(monkeypatch):
    x, y = signal(layers=7, width=11)
    lowered, lower = [], compiling.lower
    monkeypatch.setattr(compiling, "lower", lambda *arguments: lowered.append(arguments) or lower(*arguments))
    for _ in range(2):
        sweep(x, y, [Logistic(C=0.1), Logistic(C=1.0), MLP(8, epochs=2, linear_skip=False)])
    assert len(lowered) == 2


@pytest.mark.slow
def test_every_kind_of_array_gives_the_same_answer(tmp_path):
    x, y = signal()
    x = x.astype(ml_dtypes.bfloat16)
    exact = x.astype(np.float32)
    np.save(tmp_path / "x.npy", exact)
    tensor = torch.tensor(exact).bfloat16().requires_grad_()
    expected = sweep(exact, y, ["mass_mean"]).scores("mass_mean")
    for array in (x, jnp.asarray(x), tensor, list(tensor), exact.tolist(), np.load(tmp_path / "x.npy", mmap_mode="r")):
        np.testing.assert_array_equal(sweep(array, torch.tensor(y), ["mass_mean"]).scores("mass_mean"), expected)


@pytest.mark.slow
def test_a_program_in_64_bit_mode_gets_the_same_answer():
    x, y = signal()
    x = x[2]
    expected = sweep(x, y)
    with jax.enable_x64():
        np.testing.assert_array_equal(sweep(x, y).scores("mlp"), expected.scores("mlp"))


def test_the_planner_keeps_within_its_budget():
    rng, groups = np.random.default_rng(0), [[Logistic()], [MLP()]]
    for _ in range(200):
        shape = Shape(*map(int, rng.integers([100, 8, 1], [50_000, 6000, 30])))
        machine = Machine(int(rng.choice([1, 3, 4, 8])), int(rng.choice([0, 2, 16])), 16e9)
        layers, fits, budget = int(rng.integers(1, 65)), int(rng.integers(1, 40)), rng.uniform(0.5, 40)
        try:
            chunks = plan_chunks(groups, shape, layers, fits, machine, budget)
        except InputError as error:
            assert float(str(error).split("needs about ")[1].split()[0]) > 0.99 * budget
            continue
        assert chunks.bytes <= budget * 1e9 and np.prod(chunks.mesh) == machine.devices
        assert chunks.layers % chunks.mesh[0] == 0 and all(size % chunks.mesh[1] == 0 for size in chunks.fits)


@pytest.mark.slow
def test_bfloat16_is_used_where_the_processor_has_it_and_otherwise_warned_of(monkeypatch):
    x, y = signal(layers=1, n=300)
    x[0, :, 1] += 3 * y
    exact = sweep(x, y, ["mlp"], folds=2)
    monkeypatch.setattr(devices, "_has_bfloat16", lambda: True)
    narrow = sweep(x, y, ["mlp"], folds=2, precision="bfloat16")
    assert not np.array_equal(narrow.scores("mlp"), exact.scores("mlp"))
    assert narrow.table.auroc.mean() == pytest.approx(exact.table.auroc.mean(), abs=0.02)
    if jax.default_backend() == "cpu":
        monkeypatch.setattr(devices, "_has_bfloat16", lambda: False)
        with pytest.warns(UserWarning, match="no bfloat16 instructions"):
            assert sweep(x, y, ["mlp"], folds=2, precision="bfloat16").table.equals(exact.table)


def test_a_gpus_budget_leaves_out_what_pytorch_holds(monkeypatch):
    gpu = SimpleNamespace(platform="gpu", local_hardware_id=0, memory_stats=lambda: {"bytes_limit": 60e9})
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 30e9)
    assert devices._device_memory(gpu) == 50e9


def test_a_coordinator_does_not_listen_at_debians_local_address_for_its_name(monkeypatch):
    monkeypatch.setattr(devices.socket, "gethostbyname", {"node": "127.0.1.1", "127.0.0.1": "127.0.0.1"}.get)
    assert devices._own_address("node:1") is None and devices._own_address("127.0.0.1:1") == "127.0.0.1:1"


def test_an_idle_gpu_is_warned_about(monkeypatch):
    monkeypatch.setattr(devices, "_gpu_present", lambda: True)
    assert ("has a GPU" in devices.describe_backend()[-1]) == (jax.default_backend() == "cpu")
