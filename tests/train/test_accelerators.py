"""The programs that an accelerator would get, as far as a CPU can check them."""

import re
from types import SimpleNamespace

import jax
import pytest

from benchmarks.tpu_compile import EXAMPLES, every_probe, layout_for, plan_for
from probing_jax import LDA, MLP, Logistic, MassMean
from probing_jax.backend import devices
from probing_jax.backend.compute import Compute
from probing_jax.probes.erased import Erased
from probing_jax.probes.recipes import RECIPES
from probing_jax.solvers.fits import Task
from probing_jax.train.calls import Calls
from probing_jax.train.chunks import Machine
from tests.train.test_trainer import BINARY, calls

pytestmark = pytest.mark.slow

GAPPY, CLASSES = Task("binary", 2, missing=True), Task("multiclass", 1, 3)
SLOW_TO_COMPILE = r"lapack|cusolver|stablehlo\.(sort|cholesky|triangular_solve)|top_k|topk|@(Eigh|Qr|LuDecomposition)"


@pytest.fixture(autouse=True)
def wide(monkeypatch):
    monkeypatch.setattr(devices, "this_machine", lambda: Machine(devices=1, cores=0, memory=1e12))


def pretend(monkeypatch, platform):
    monkeypatch.setattr(devices, "_local_devices", lambda: [SimpleNamespace(platform=platform)])


def lowered(each, platform):
    function = jax.jit(each.programs[0].sharded(each.mesh))
    with pytest.MonkeyPatch.context() as patch:
        pretend(patch, "gpu" if platform == "cuda" else platform)
        return jax.export.export(function, platforms=[platform])(*each.shapes(0)).mlir_module()


@pytest.mark.parametrize("name", [name for name in every_probe() if name not in ("erased_mlp", "erased_logistic")])
def test_no_program_for_a_tpu_factorises_sorts_or_loses_precision(name, monkeypatch):
    pretend(monkeypatch, "tpu")
    probe = every_probe()[name]
    text = lowered(Calls(plan_for(probe), [EXAMPLES], 200, 2, Compute(), layout_for(probe)), "tpu")
    assert not re.search(SLOW_TO_COMPILE, text)
    assert all("HIGHEST" in line for line in text.splitlines() if "stablehlo.dot_general" in line)


@pytest.mark.parametrize(
    ("probe", "platform", "asked", "expected"),
    [
        (MLP(), "gpu", "auto", {"float32", "tensorfloat32", "bfloat16"}),  # Scoring, the head, and the first layer.
        (MLP(), "gpu", "float32", {"float32"}),
        (RECIPES["toxicity"].mlp, "gpu", "auto", {"float32", "tensorfloat32"}),
        (RECIPES["toxicity"].mlp, "cpu", "auto", {"float32"}),
        (RECIPES["concepts"].logistic, "gpu", "auto", {"float32"}),
        (MassMean(), "gpu", "bfloat16", {"float32"}),
    ],
)
def test_products_are_as_coarse_as_the_probe_tolerates(probe, platform, asked, expected, monkeypatch):
    """On a GPU, XLA takes a product of float32 arrays in TF32 unless its precision is HIGHEST."""
    pretend(monkeypatch, platform)
    monkeypatch.setattr(devices, "_has_bfloat16", lambda: True)
    each = Calls(plan_for(probe), [EXAMPLES], 200, 2, Compute(precision=asked), layout_for(probe))
    products = re.findall(r"stablehlo.dot_general.*", lowered(each, "cuda" if platform == "gpu" else "cpu"))
    found = {"bfloat16" if "bf16" in line else "float32" if "HIGHEST" in line else "tensorfloat32" for line in products}
    assert found == expected


@pytest.mark.parametrize(("probe", "task"), [(Erased(LDA()), CLASSES), (Logistic(C=1.0), GAPPY)])
def test_a_cpu_never_factorises_in_batches_since_that_can_hang_and_a_gpu_uses_its_library(probe, task):
    each = calls([probe], task)
    found = re.findall(r"custom_call @lapack_(\w+).* : \(tensor<([\dx]+)xf32>", lowered(each, "cpu"))
    assert len(found) > 3 and all(shape.count("x") == ("gtsv" not in name) for name, shape in found)  # A diagonal.
    assert not re.search(SLOW_TO_COMPILE, lowered(each, "tpu"))
    assert "cusolver" in lowered(each, "cuda")


@pytest.mark.parametrize("probe", [Logistic(C=1.0), MLP(epochs=1), LDA(), MassMean()], ids=lambda probe: probe.kind)
def test_the_planners_estimate_covers_what_the_compiler_allocates(probe):
    each = calls([probe], BINARY, 3000, 400)
    used = each.compile(0).memory_analysis()
    assert (
        1 <= each.chunks.bytes / (used.temp_size_in_bytes + used.argument_size_in_bytes + used.output_size_in_bytes) < 5
    )
