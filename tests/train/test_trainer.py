import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

from probing_jax import MLP, InputError, Logistic, sweep
from probing_jax.activations.layers import Activations
from probing_jax.data.targets import as_targets
from probing_jax.experiments.cross_validation import cross_validation
from probing_jax.experiments.design import Design
from probing_jax.experiments.sweep import array_examples
from probing_jax.probes.base import KINDS, Shape
from probing_jax.probes.recipes import RECIPES
from probing_jax.train import devices, program
from probing_jax.train.chunks import Machine, plan_chunks
from probing_jax.train.trainer import shared_arrays, work_groups
from tests.helpers import signal


def programs(x, labels, recipe, probes=None, controls=()):
    """Each program of a sweep, with the arguments for two layers and all fits."""
    examples = array_examples("data", Activations(x), as_targets(labels), None, None)
    trial = cross_validation(examples, Design(recipe=RECIPES[recipe], probes=probes, controls=controls))
    for plan in trial.plans.values():
        for names in work_groups(plan):
            each = program.Program(tuple(plan.probes[name] for name in names), plan.task, (x.shape[1],), "float32")
            arguments = x[:2], np.arange(2, dtype=np.uint32), shared_arrays(plan), plan.arrays
            yield program.sharded(each, devices.make_mesh((1, 1))), arguments


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_every_training_program_lowers_for_accelerators(platform):
    x, y = signal(width=200)
    gappy = np.where(np.arange(180)[:, None] % 7 == [0, 1], np.nan, y[:, None])
    cases = [
        (y, "default", list(KINDS)),
        (y, "toxicity", None),
        (gappy, "concepts", None),
        (gappy, "default", ["logistic", "lda"]),
        (np.arange(180) % 3, "default", None, ["erasure"]),
        (x[0, :, 0], "default", None),
    ]
    for function, arguments in (each for case in cases for each in programs(x, *case)):
        exported = jax.export.export(jax.jit(function), platforms=[platform])(*arguments)
        text = exported.mlir_module()
        assert exported.platforms == (platform,) and "lapack" not in text
        assert all("HIGHEST" in line for line in text.splitlines() if "stablehlo.dot_general" in line)


def test_an_accelerators_wide_batches_give_the_same_results(monkeypatch):
    x, y = signal()
    arguments = {"probes": ["logistic", "mlp", "ridge"], "folds": 3, "repeats": 2, "groups": np.arange(180) // 7}
    narrow = sweep(x, y, **arguments)
    monkeypatch.setattr(devices, "this_machine", lambda: Machine(devices=1, cores=0, memory=8e9))
    wide = sweep(x, y, **arguments)
    for probe in arguments["probes"]:
        for seed in (0, 1):
            gaps = np.abs(wide.scores(probe, seed) - narrow.scores(probe, seed))
            # A ReLU that flips by rounding sends an occasional long training a slightly different way.
            assert np.median(gaps) < 1e-4 and gaps.max() < (0.3 if probe == "mlp" else 5e-3)
    assert np.abs(wide.scores("mlp", 0) - wide.scores("mlp", 1)).max() > 0.05


def test_a_fit_depends_on_its_identity_and_not_on_its_company():
    x, y = signal()
    alone = sweep(x, y, ["mlp"], layers=[2], folds=3)
    together = sweep(x, y, ["mass_mean", "mlp"], folds=3, controls=["shuffled", "mdl"], memory_gb=0.003)
    np.testing.assert_allclose(together.scores("mlp")[2], alone.scores("mlp")[0], atol=1e-4)


def test_a_sweep_compiles_once_per_group_of_probes(caplog):
    x, y = signal(layers=7, width=11)
    with jax.log_compiles():
        for _ in range(2):
            sweep(x, y, [Logistic(C=0.1), Logistic(C=1.0), MLP(8, epochs=2)])
    assert sum("Compiling jit(chunk)" in record.message for record in caplog.records) == 2


def test_every_kind_of_array_gives_the_same_answer(tmp_path):
    x, y = signal()
    x = x.astype(ml_dtypes.bfloat16)
    exact = x.astype(np.float32)
    np.save(tmp_path / "x.npy", exact)
    tensor = torch.tensor(exact).bfloat16().requires_grad_()
    expected = sweep(exact, y, ["mass_mean"]).scores("mass_mean")
    for array in (x, jnp.asarray(x), tensor, list(tensor), exact.tolist(), np.load(tmp_path / "x.npy", mmap_mode="r")):
        np.testing.assert_array_equal(sweep(array, torch.tensor(y), ["mass_mean"]).scores("mass_mean"), expected)


def test_a_program_in_64_bit_mode_gets_the_same_answer():
    x, y = signal()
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
        assert chunks.bytes <= budget * 1e9 and chunks.mesh[0] * chunks.mesh[1] == machine.devices
        assert chunks.layers % chunks.mesh[0] == 0 and all(size % chunks.mesh[1] == 0 for size in chunks.fits)


def test_the_planners_estimate_covers_what_the_compiler_allocates():
    x, y = signal(layers=2, n=3000, width=400)
    for name in ("logistic", "mlp", "ridge"):
        [(function, arguments)] = programs(x, y, "default", [name])
        used = jax.jit(function).lower(*arguments).compile().memory_analysis()
        estimate = plan_chunks([[KINDS[name]()]], Shape(3000, 400, 1), 2, 5, Machine(1, 0, 1e12), None).bytes
        assert 1 <= estimate / (used.temp_size_in_bytes + used.argument_size_in_bytes + used.output_size_in_bytes) < 5


def test_an_idle_gpu_is_warned_about(monkeypatch):
    monkeypatch.setattr(devices, "_gpu_present", lambda: True)
    assert ("has a GPU" in devices.describe_backend()[-1]) == (jax.default_backend() == "cpu")
