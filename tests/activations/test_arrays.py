import ml_dtypes
import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import save_file
from scipy import sparse

from probing_jax.activations.array_files import open_arrays
from probing_jax.activations.arrays import read_activations, read_labels
from probing_jax.activations.layers import Activations
from probing_jax.data.targets import as_targets
from probing_jax.errors import InputError

X = np.random.default_rng(0).normal(size=(3, 4, 5)).astype(np.float32)
Y = np.array([0, 1, 1, 0])


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, ml_dtypes.bfloat16])
def test_every_format_gives_the_same_values(dtype):
    x = X.astype(dtype)
    np.save("a.npy", x)
    np.save("fortran.npy", np.asfortranarray(x))
    np.savez("a.npz", labels=Y, activations=x)
    np.savez_compressed("packed.npz", x)
    save_file({"labels": Y, "mine": x}, "a.safetensors")
    for source in ("a.npy", "fortran.npy", "a.npz", "packed.npz", "a.safetensors:mine"):
        read = read_activations(source)
        assert (read.values.dtype, read.layers) == (dtype, (0, 1, 2))
        assert isinstance(read.values, np.memmap) == (source != "packed.npz")
        np.testing.assert_array_equal(read.values.astype(np.float64), x.astype(np.float64))


def test_numbered_arrays_are_layers_in_numeric_order():
    save_file({"layer_10": X[2], "layer_2": X[1], "layer_0": X[0], "labels": Y}, "a.safetensors")
    read = read_activations("a.safetensors")
    assert read.layers == (0, 2, 10)
    np.testing.assert_array_equal(read.values, X)
    assert read_activations("a.safetensors:layer_2").values.shape == (1, 4, 5)


def test_labels_and_groups_from_arrays_and_tables(write):
    np.save("x.npy", X)
    np.save("y.npy", np.array(["no", "yes", "yes", "no"]))
    np.savez("y.npz", y=Y, groups=[5, 5, 9, 8], unused=np.array([{}]))
    write("y.txt", "0\n1\n1\n0\n")
    write("y.csv", "pair,rude\n5,0\n5,1\n9,1\n8,0\n")
    write("texts.csv", "text,rude\na,0\nA,1\nb,1\nc,0\n")
    for source, column, groups in [
        ("y.npy", None, None),
        ("y.txt", None, None),
        ("y.npz", None, [0, 0, 1, 2]),
        ("y.csv", "pair", [0, 0, 1, 2]),
        ("texts.csv", None, [0, 0, 1, 2]),
    ]:
        labels = read_labels(source, read_activations("x.npy"), group_column=column)
        assert labels.targets.values[:, 0].tolist() == Y.tolist()
        assert labels.groups.tolist() == (groups or [0, 1, 2, 3])
        assert labels.take([1, 2]).texts == (["A", "b"] if source == "texts.csv" else [])


@pytest.mark.parametrize(
    ("shape", "advice"), [((7,), "one row of labels"), ((3,), "another order"), ((2, 4), "transpose")]
)
def test_mismatched_shapes_are_named(shape, advice):
    np.save("x.npy", X)
    np.save("y.npy", np.zeros(shape))
    with pytest.raises(InputError, match=rf"shape \[{shape[0]}.*\[3, 4, 5\].*{advice}"):
        read_labels("y.npy", read_activations("x.npy"))


class Trap:
    def __reduce__(self):
        return open, ("unpickled", "w")


def test_nothing_is_unpickled(tmp_path):
    trap = np.array([Trap()])
    np.save("a.npy", trap)
    np.savez("a.npz", trap)
    np.savez_compressed("b.npz", trap)
    for source in ("a.npy", "a.npz", "b.npz", "a.pt"):
        for read in (read_activations, read_labels):
            with pytest.raises(InputError, match="never opened"):
                read(source)
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("keep", [0, 20, -9])
def test_a_truncated_file_is_refused(tmp_path, keep):
    np.save("a.npy", X)
    np.savez("a.npz", X)
    save_file({"x": X}, "a.safetensors")
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:keep])
        with pytest.raises(InputError, match="cut short"):
            read_activations(path)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"a": X, "b": X}, r"'a', 'b'\. Name it as a\.npz:NAME"),
        ({"arr_0": X, "arr_1": Y}, "Cannot tell which"),
        ({"x": X[None, None]}, r"holds \[1, 1, 3, 4, 5\]"),
        ({"x": X.astype(np.uint16)}, "holds uint16"),
        ({"h0": X[0], "h1": X[0, :2]}, r"h0 is \[4, 5\], h1 is \[2, 5\]"),
    ],
)
def test_unusable_activations_are_refused(arrays, cause):
    np.savez("a.npz", **arrays)
    with pytest.raises(InputError, match=cause):
        read_activations("a.npz")


@pytest.mark.parametrize("seed", range(12))
def test_unrelated_arrays_and_their_order_change_nothing(seed):
    rng = np.random.default_rng(seed)
    wanted = [{"activations": X}, {"x": X}, {f"layer_{i}": X[i] for i in range(3)}][seed % 3]
    others = ["umap2d", "pca_1", "pca_2", "is_test", "fold0", "ids", "y", "embeddings" if seed % 3 != 1 else "tsne3"]
    arrays = {**wanted, "labels": Y} | {name: rng.normal(size=(4, 5)) for name in rng.choice(others, 4)}
    np.savez("a.npz", **{name: arrays[name] for name in rng.permutation(list(arrays))})
    read = read_activations("a.npz")
    np.testing.assert_array_equal(read.values, X)
    assert (read.layers, read_labels("a.npz").targets.values[:, 0].tolist()) == ((0, 1, 2), Y.tolist())


@pytest.mark.parametrize("names", [["mine", "umap2d"], ["mine", "umap_1", "umap_2"], ["layer1_attn", "layer1_mlp"]])
def test_a_digit_in_a_name_decides_nothing(names):
    np.savez("a.npz", labels=Y, **dict.fromkeys(names, X[0]))
    with pytest.raises(InputError, match=r"a\.npz:NAME"):
        read_activations("a.npz")


@pytest.mark.parametrize("stem", ["block.", "resid_", "act"])
def test_layers_are_found_beside_other_arrays(stem):
    others = {"texts": np.array(list("abcd"), object), "tokens": np.ones((4, 9), int), "lengths": X[0, :, 0]}
    np.savez("a.npz", labels=Y, **others, **{f"{stem}{i}": X[i] for i in range(3)})
    np.testing.assert_array_equal(read_activations("a.npz").values, X)


@pytest.mark.parametrize("name", ["is_test", "label_ids", "groups"])
def test_an_unusual_array_is_the_labels_only_when_alone_or_named(name):
    save_file({name: Y}, "alone.safetensors")
    save_file({name: Y, "activations": X}, "a.safetensors")
    with pytest.raises(InputError, match="holds the labels"):
        read_labels("a.safetensors")
    for source in ("alone.safetensors", f"a.safetensors:{name}"):
        labels = read_labels(source)
        assert (labels.targets.values[:, 0].tolist(), labels.grouped) == (Y.tolist(), False)


def test_a_label_table_may_hold_several_columns_of_texts(write):
    write("a.csv", "prompt,comment,rude\na,x,0\na,y,1\nb,z,1\n")
    assert read_labels("a.csv").groups.tolist() == [0, 0, 1]


def test_a_label_table_is_read_by_name_and_not_by_order(write):
    write("a.csv", "comment,is_test,text,score\nok,1,a,1700000000.25\nok,0,b,1700000001.5\nok,0,A,1700000003\n")
    labels = read_labels("a.csv")
    assert labels.targets.values[:, 0].tolist() == [1700000000.25, 1700000001.5, 1700000003]
    assert labels.groups.tolist() == [0, 1, 0]
    with pytest.warns(UserWarning, match="No two rows"):
        assert len(read_labels("a.csv", label_columns=["is_test"], group_column="score").warnings) == 1


def test_labels_bring_their_split_and_other_columns(tmp_path):
    columns = {"label": [0, 1, 0, 1], "is_test": [0, 0, 1, 1], "topic": list("xyxy")}
    pd.DataFrame(columns).to_csv(tmp_path / "a.csv", index=False)
    np.savez(tmp_path / "a.npz", **columns)
    for name in ("a.csv", "a.npz"):
        read = read_labels(tmp_path / name, split_column="is_test", other_columns=["topic"])
        assert (read.split.tolist(), read.columns["topic"].tolist()) == (["train"] * 2 + ["test"] * 2, list("xyxy"))


def test_the_words_of_a_sentence_share_a_fold(tmp_path):
    (tmp_path / "a.conll").write_text("Cats N\npurr V\n\nFeed V\nus N\n")
    read = read_labels(tmp_path / "a.conll")
    assert (read.groups.tolist(), read.columns["word"].tolist()) == ([0, 0, 1, 1], ["Cats", "purr", "Feed", "us"])


def test_sparse_arrays_are_read():
    import torch

    x = np.maximum(X, 0)
    tensor = torch.tensor(x)
    sparse.save_npz("a.npz", sparse.csr_array(x[0]))
    matrices = [kind(x[0]) for kind in (sparse.csr_matrix, sparse.coo_array, sparse.lil_array, sparse.dok_array)]
    for one in [*matrices, tensor[0].to_sparse(), read_activations("a.npz").values]:
        np.testing.assert_array_equal(Activations(one).read(0), x[0])
    for several in (tensor.to_sparse(), list(tensor.to_sparse()), list(map(sparse.csc_array, x))):
        np.testing.assert_array_equal(Activations(several).read(2), x[2])
    np.testing.assert_array_equal(as_targets(sparse.eye(3).tocsr()).values, np.eye(3))
    with pytest.raises(InputError, match="more than the free memory"):
        Activations(sparse.coo_array((10**8, 10**8)))


def test_compressed_arrays_are_refused_before_they_fill_memory(tmp_path):
    np.savez_compressed("a.npz", first=np.zeros(100_000), second=np.zeros(100_000))
    readers = open_arrays(tmp_path / "a.npz", limit=2**20)
    assert len(readers["first"]()) == 100_000
    with pytest.raises(InputError, match="unpacks to more than the 1 MiB"):
        readers["second"]()
