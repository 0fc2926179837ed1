"""A file for each example, as vLLM writes them, and PyTorch files."""

import fcntl
import tracemalloc

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import save_file

import probing_jax
from probing_jax.activations.arrays import read_activations, read_labels
from probing_jax.activations.layers import Activations
from probing_jax.errors import InputError
from probing_jax.studies.stored import load_activations

RNG = np.random.default_rng(0)
STATES = [RNG.normal(size=(RNG.integers(1, 9), 2, 8)).astype(ml_dtypes.bfloat16) for _ in range(40)]
LABELS = [int(states[:, 1, 0].astype(float).mean() > 0) for states in STATES]
ORDER = RNG.permutation(40)


def labelled(spelling="req-{}.safetensors"):
    return pd.DataFrame({"file": map(spelling.format, ORDER), "label": np.take(LABELS, ORDER)})


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PROBING_JAX_CACHE", str(tmp_path / "cache"))
    (tmp_path / "states").mkdir()
    for i, states in enumerate(STATES):
        save_file({"hidden_states": states, "token_ids": np.arange(len(states))}, f"states/req-{i}.safetensors")
    (tmp_path / "states/req-0.safetensors.lock").touch()
    return tmp_path / "states"


@pytest.mark.parametrize(
    ("pooling", "pool", "spelling"),
    [
        (None, lambda x: x[-1:], "req-{}.safetensors"),
        ("first", lambda x: x[:1], "req-{}"),
        ("mean", lambda x: x.mean(0, keepdims=True), "states/req-{}.safetensors"),
        ("max", lambda x: x.max(0, keepdims=True), "/server/scratch/req-{}.safetensors"),
        ("none", lambda x: x, "C:\\out\\req-{}.safetensors"),
    ],
)
def test_each_row_gets_its_own_file_pooled(folder, pooling, pool, spelling):
    data = probing_jax.load_dataset(labelled(spelling), file_column="file")
    x = Activations(load_activations(folder, data, pooling=pooling, layer_ids=[3, 11]))
    expected = np.concatenate([pool(STATES[i].astype(float)[:, 1]) for i in ORDER])
    np.testing.assert_allclose(x.read(11, pooling="none"), expected, rtol=1e-6)


@pytest.mark.slow
def test_a_study_reads_the_folder_and_resumes(folder):
    labelled().to_csv("labels.csv", index=False)
    flags = {"file_column": "file", "pooling": "mean", "layer_ids": [3, 11], "probes": "mass_mean", "controls": "none"}
    result = probing_jax.study(activations="states/", labels="labels.csv", output_dir="out", **flags)
    assert result.best_layer().layer == 11
    again = probing_jax.study(activations="states/", labels="labels.csv", output_dir="out", **flags)
    assert again.table.auroc.tolist() == result.table.auroc.tolist()
    save_file({"hidden_states": -STATES[7]}, folder / "req-7.safetensors")
    with pytest.raises(InputError, match="activations was"):
        probing_jax.study(activations="states/", labels="labels.csv", output_dir="out", **flags)
    with pytest.raises(InputError, match="--file_column"):
        probing_jax.study(activations="states/", labels="labels.csv")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "1 of the 40 files.*'req-7.safetensors'"),
        (lambda path: path.write_bytes(path.read_bytes()[:-5]), "req-7.safetensors is cut short"),
        (lambda path: path.write_bytes(b""), "req-7.safetensors is cut short"),
        (lambda path: save_file({"hidden_states": STATES[7][:, :1].copy()}, path), "req-7.safetensors holds 1"),
        (
            lambda path: save_file({"hidden_states": np.full_like(STATES[7], np.nan)}, path),
            "req-7.safetensors holds NaN",
        ),
    ],
)
def test_a_faulty_file_is_named(folder, damage, cause):
    damage(folder / "req-7.safetensors")
    with pytest.raises(InputError, match=cause):
        load_activations(folder, probing_jax.load_dataset(labelled(), file_column="file"))


def test_a_file_that_is_still_being_written_is_named(folder):
    with (folder / "req-0.safetensors.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(InputError, match=r"req-0\.safetensors may still be being written"):
            load_activations(folder, probing_jax.load_dataset(labelled(), file_column="file"))


def test_memory_does_not_grow_with_the_folder(folder):
    for i in range(40):
        save_file({"hidden_states": np.ones((64, 2, 512), np.float32)}, folder / f"req-{i}.safetensors")
    data = probing_jax.load_dataset(labelled(), file_column="file")
    tracemalloc.start()
    x = load_activations(folder, data, pooling="none")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.values.nbytes / 10


class Trap:
    def __reduce__(self):
        return open, ("unpickled", "w")


def test_pytorch_files_give_their_tensors_and_run_no_code(folder):
    import torch

    from extract.pt_files import convert

    x = torch.randn(3, 4, 5).bfloat16()
    for content in (x, tuple(x), dict(enumerate(x)), {"activations": x, "labels": ["no", "yes"] * 2, "model": "m"}):
        torch.save(content, "a.pt")
        convert("a.pt", None, None, "a.npz")
        np.testing.assert_array_equal(read_activations("a.npz").values.astype(np.float32), x.float())
    assert read_labels("a.npz").labels.tolist() == [0, 1] * 2
    torch.save({"activations": list(x[0]), "labels": list(torch.tensor([1, 0, 0, 1]))}, "a.pt")
    convert("a.pt", None, None, "a.npz")
    np.testing.assert_array_equal(read_activations("a.npz").values.astype(np.float32), x[:1].float())
    assert read_labels("a.npz").labels.tolist() == [1, 0, 0, 1]
    for content, cause in (
        ({-1: x[2], -2: x[1]}, "counts layers from the end"),
        ((x[0], torch.arange(4)), "a dict such as"),
        (x.to(torch.float8_e4m3fn), "cannot be read"),
    ):
        torch.save(content, "a.pt")
        with pytest.raises(InputError, match=cause):
            convert("a.pt", None, None, "a.npz")
            read_activations("a.npz")
    (folder / "cut.pt").write_bytes((folder.parent / "a.pt").read_bytes()[:-40])
    torch.save({"activations": x, "other": Trap()}, "a.pt")
    for path, cause in (("a.pt", "never opened"), ("states/cut.pt", "cut short")):
        with pytest.raises(InputError, match=cause):
            convert(path, None, None, "a.npz")
    assert not (folder.parent / "unpickled").exists()
