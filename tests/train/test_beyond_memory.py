"""Layers that are streamed or read in blocks, against the same layers whole."""

import ml_dtypes
import numpy as np
import pytest

from probing_jax import Linear, sweep, transfer
from probing_jax.activations.layers import Layout
from probing_jax.backend import devices
from probing_jax.probes.base import KINDS, Shape
from probing_jax.train import chunks
from probing_jax.train.chunks import Holding, Machine, plan_chunks
from tests.helpers import signal
from tests.train.test_trainer import BINARY, calls

pytestmark = pytest.mark.slow

EXACT = ["logistic", "ridge", "lda", "mass_mean"]


def hold(monkeypatch, streamed):
    monkeypatch.setattr(chunks, "_ways", lambda shape, *_: [((1, 1, 1), Holding(shape.examples, 64, streamed))])


def test_a_file_is_streamed_for_every_probe(tmp_path, monkeypatch):
    x, y = signal(layers=2)
    np.save(tmp_path / "x.npy", x)
    probes = [*EXACT, "mlp", Linear(batch_size=0, epochs=30, patience=0)]
    whole = sweep(x, y, probes)
    hold(monkeypatch, streamed=True)
    streamed = sweep(np.load(tmp_path / "x.npy", mmap_mode="r"), y, probes)
    for name in (*EXACT, "linear"):
        np.testing.assert_allclose(streamed.scores(name), whole.scores(name), atol=5e-3)
    assert np.median(np.abs(streamed.scores("mlp") - whole.scores("mlp"))) < 0.01


@pytest.mark.parametrize("streamed", [False, True])
def test_a_narrow_transfer_in_an_accelerators_blocks(streamed, monkeypatch):
    sets = {name: signal(layers=2, n=100, seed=len(name)) for name in ("one", "other")}
    sets = {name: ((x + len(name)).astype(ml_dtypes.bfloat16), y) for name, (x, y) in sets.items()}
    probe = Linear(scaling="centre", epochs=5)
    whole = transfer({name: (x.astype(np.float32), y) for name, (x, y) in sets.items()}, [probe])
    monkeypatch.setattr(devices, "this_machine", lambda: Machine(devices=1, cores=0, memory=1e9))
    hold(monkeypatch, streamed)
    ours, theirs = (
        each.select(train="one", eval="other").scores("linear") for each in (transfer(sets, [probe]), whole)
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_bfloat16_goes_to_the_device_as_it_is():
    narrow = calls([KINDS["mass_mean"]()], BINARY, layout=Layout(narrow=True))
    assert narrow.shapes(0)[0]["x"].dtype == ml_dtypes.bfloat16


@pytest.mark.parametrize("kind", [*EXACT, "mlp", "linear"])
def test_the_planner_takes_the_quickest_way_that_fits(kind):
    def way(gb, devices=1, fits=5):
        cut = plan_chunks([[KINDS[kind]()]], Shape(400_000, 1024, 1), 1, fits, Machine(devices, 2, 1e12), gb)
        return cut.mesh, bool(cut.holding.block), cut.holding.streamed

    assert way(100) == ((1, 1, 1), False, False)
    assert way(2) == ((1, 1, 1), True, False)
    assert way(0.3) == ((1, 1, 1), True, True)
    assert way(100, devices=4)[0] == (1, 4, 1)
    assert way(100, devices=4, fits=1)[0] == way(1.5, devices=4)[0] == (1, 1, 4)


@pytest.mark.parametrize(("width", "layers_in_a_call"), [(2560, 9), (64, 36)])
def test_a_gpu_loads_large_layers_while_it_fits_the_ones_before(width, layers_in_a_call):
    cut = plan_chunks([[KINDS["mass_mean"]()]], Shape(3000, width, 1), 36, 5, Machine(1, 0, 80e9), None)
    assert (cut.layers, cut.resident) == (layers_in_a_call, 1 + (layers_in_a_call < 36))
