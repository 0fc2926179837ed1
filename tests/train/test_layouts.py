"""Heads, tokens and rounded shapes, each against plain layers."""

import shutil
from pathlib import Path

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pandas as pd
import psutil
import pytest

from probing_jax import Attention, InputError, MassMean, sweep
from probing_jax.activations.dump import Dump
from probing_jax.activations.layers import Activations, Layout
from probing_jax.activations.tokens import Tokens
from probing_jax.backend import compiling
from probing_jax.train import arguments, calls
from tests.helpers import signal
from tests.train import test_trainer


def ragged(seed, dtype=np.float32):
    rng = np.random.default_rng(seed)
    offsets = np.cumsum([0, *rng.integers(1, 9, 180)])
    values = rng.normal(size=(3, offsets[-1], 10)).astype(dtype)
    texts = [np.split(layer.astype(float), offsets[1:-1]) for layer in values]
    ways = {"mean": lambda t: t.mean(0), "last": lambda t: t[-1], "first": lambda t: t[0], "max": lambda t: t.max(0)}
    return Tokens(values, offsets), {how: np.array([list(map(f, each)) for each in texts]) for how, f in ways.items()}


@pytest.mark.parametrize("seed", range(4))
def test_any_rows_of_any_pooling_are_read(seed, monkeypatch):
    monkeypatch.setattr("probing_jax.activations.slabs._BLOCK", 70)
    tokens, pooled = ragged(seed, [np.float32, ml_dtypes.bfloat16][seed % 2])
    rng = np.random.default_rng(seed)
    kept, rows = np.sort(rng.permutation(180)[:50]), rng.integers(0, 360, 40)
    for how, expected in pooled.items():
        joined = np.concatenate([expected[1]] * 2)
        np.testing.assert_allclose(Activations(tokens, tokens).read(1, None, how, rows), joined[rows], atol=1e-6)
        np.testing.assert_allclose(Activations(tokens, rows=kept).read(2, None, how), expected[2, kept], atol=1e-6)
    some = Activations(tokens, rows=kept)
    np.testing.assert_array_equal(some.read(0, None, "none")[some.offsets[:-1]], pooled["first"][0, kept])


@pytest.mark.parametrize("kind", [pd.DataFrame, jnp.asarray])
def test_a_layer_of_another_library_is_read_by_rows_and_without_its_help(kind, monkeypatch):
    values, rows = np.arange(64, dtype=np.float32).reshape(8, 8), np.array([6, 7, 0, 3])
    slab = Activations([layer := kind(values)]).slab(0)
    monkeypatch.setattr(type(layer), "__getitem__", None)
    np.testing.assert_array_equal(slab.read(rows), values[rows])


def test_a_dumps_layers_hold_one_file_open():
    x, process = Activations(Dump(Path(__file__).parents[1] / "activations" / "dump_v2")), psutil.Process()
    slabs = [x.slab(*place) for place in x.places * 20]
    assert sum(file.path.endswith("dump_v2/activations.npy") for file in process.open_files()) == 1 < len(slabs)


@pytest.mark.slow
def test_pooled_probes_read_tokens():
    (tokens, pooled), y = ragged(0), signal()[1]
    result = sweep(tokens, y, ["mass_mean@last", "mass_mean"])
    for name, how in {"mass_mean@last": "last", "mass_mean": "mean"}.items():
        np.testing.assert_allclose(
            result.scores(name), sweep(pooled[how], y, "mass_mean").scores("mass_mean"), atol=1e-4
        )
    with pytest.raises(InputError, match="one vector for each"):
        sweep(pooled["mean"], y, [MassMean(pooling="max")])


def test_padding_scores_no_text_again():
    made = test_trainer.calls([Attention()], test_trainer.BINARY, layout=Layout(offsets=np.arange(181)))
    for fit, rows in zip(made.plan.fits, made.each["test"], strict=True):
        assert rows[rows < len(made.shared["offsets"]) - 1].tolist() == fit.test.tolist()


@pytest.mark.parametrize("offsets", [[0, 3, 6], [1, 7], [0, 3, 3, 7], [0, 5, 3, 7], [0.0, 7.0], [[0, 7]]])
def test_offsets_must_cover_the_tokens(offsets):
    with pytest.raises(InputError, match="offsets"):
        Tokens(np.zeros((7, 4)), offsets)


@pytest.mark.slow
def test_each_head_is_probed_as_a_layer_would_be_and_resumes(tmp_path):
    x, y = signal(layers=6)
    heads, names = x.reshape(3, 2, 180, 10), ["mass_mean", "lda"]
    expected = sweep(x, y, names)
    sweep(heads, y, names, output_dir=tmp_path)
    (tmp_path / "scores.npz").unlink()
    shutil.rmtree(next(tmp_path.glob("probes/*/layer_001")))
    result = sweep(heads, y, names, output_dir=tmp_path)
    for name in names:
        np.testing.assert_array_equal(result.scores(name), expected.scores(name).reshape(3, 2, 180))


@pytest.mark.slow
def test_datasets_of_nearly_one_size_share_a_program_and_padding_changes_nothing(monkeypatch):
    x, y = signal(n=190, width=7)
    lowered, lower = [], compiling.lower
    monkeypatch.setattr(compiling, "lower", lambda *given: lowered.append(given) or lower(*given))
    probes = ["logistic", "mlp"]
    results = [sweep(x[:, :n], y[:n], probes, folds=3) for n in (163, 178, 190)]
    assert len(lowered) == 2
    for module in (arguments, calls):
        monkeypatch.setattr(module, "rounded", lambda count, _: count)
    monkeypatch.setattr(arguments, "_SHARES", 163)
    exact = sweep(x[:, :163], y[:163], probes, folds=3)
    np.testing.assert_allclose(results[0].scores("logistic"), exact.scores("logistic"), atol=5e-3)
    assert np.median(np.abs(results[0].scores("mlp") - exact.scores("mlp"))) < 0.01


def test_sizes_are_few_and_waste_little():
    for on_tpu, waste, most in ((False, 1.125, 170), (True, 1.25, 48)):
        counts = np.unique(np.geomspace(256, 2**19, 3000).astype(int)).tolist()
        sizes = np.array([arguments.rounded(count, on_tpu) for count in counts])
        assert (sizes >= counts).all() and (sizes / counts <= waste).all() and len(set(sizes)) <= most
