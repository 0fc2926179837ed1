"""Opening activations and labels that were made elsewhere: a file of arrays, a PyTorch file or a folder."""

import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from probing_jax.activations.arrays import StoredActivations, read_activations
from probing_jax.activations.example_files import read_example_files
from probing_jax.activations.extraction import Extraction
from probing_jax.activations.tokens import Tokens
from probing_jax.activations.writer import check_free_space
from probing_jax.data.dataset import Dataset
from probing_jax.data.user_files import missing_file
from probing_jax.errors import InputError
from probing_jax.models.child import run_in_child
from probing_jax.support.files import StrPath, cache_root


def load_activations(
    source: StrPath,
    data: Dataset | None = None,
    *,
    pooling: str | None = None,
    layer_ids: Sequence[int] = (),
    cache_dir: StrPath | None = None,
) -> StoredActivations | Tokens:
    """Opens activations that were made elsewhere, for `sweep`, `transfer` or a probe. They stay on disk.

    Args:
        source: a .npy, .npz, .safetensors or .pt file of shape [layers, examples, width] or [examples, width], where
            "FILE:NAME" picks one array of several. Or a folder with a .safetensors file of shape
            [tokens, layers, width] for each example, as vLLM writes them.
        data: for a folder, the examples, loaded with `file_column`. The result has a row for each, in their order.
        pooling: for a folder, "last" (the default), "mean", "max" or "first"; or "none", which gives `Tokens`.
        layer_ids: the numbers by which results call the layers, in rising order. By default 0, 1 and so on.
        cache_dir: where a folder's pooled vectors, or a copy of a .pt file, lie while they are in use.

    >>> import numpy as np, probing_jax
    >>> np.save("layers.npy", np.zeros((2, 50, 8), np.float32))
    >>> x = probing_jax.load_activations("layers.npy", layer_ids=[4, 12])
    >>> x.shape, x.layers
    ((2, 50, 8), (4, 12))
    """
    found: StoredActivations | Tokens
    if not is_folder(source):
        if pooling is not None:
            raise InputError(f"pooling is for a folder with a file for each example, but {source} is pooled already.")
        with without_pickle(source, cache_dir) as readable:
            found = read_activations(readable)
    elif not isinstance(data, Dataset) or data.files is None:
        raise InputError(
            f"{source} is a folder, so the labels must say which file is whose. Give them as a table, and name its "
            "column of files with file_column (--file_column)."
        )
    else:
        x = read_example_files(Path(source).expanduser(), data.files.tolist(), pooling or "last", cache_dir)
        found = x if isinstance(x, Tokens) else StoredActivations(x, tuple(range(len(x))))
    if len(layer_ids):
        if len(layer_ids) != len(found) or not all(str(each).isdigit() for each in layer_ids):
            raise InputError(
                f"layer_ids (--layer_ids) needs {len(found)} whole numbers, one for each layer of {source}."
            )
        if list(ids := tuple(map(int, layer_ids))) != sorted(set(ids)):
            raise InputError(f"layer_ids (--layer_ids) must rise, as the layers of {source} do, but they are {ids}.")
        vars(found)["layers"] = ids
    return found


def is_folder(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).expanduser().is_dir()


@contextmanager
def without_pickle(source: StrPath, cache_dir: StrPath | None) -> Iterator[str]:
    """The source as it is, or for a PyTorch file a .npz copy. What is mapped from that outlives the block."""
    if not (found := re.fullmatch(r"(.*\.pth?)(:.+)?", os.fspath(source), re.IGNORECASE)):
        yield os.fspath(source)
        return
    if not (path := Path(found[1]).expanduser()).is_file():
        raise missing_file(path)
    check_free_space(cache_root(cache_dir), path.stat().st_size)
    with tempfile.TemporaryDirectory(dir=cache_root(cache_dir)) as folder:
        copy = os.path.join(folder, f"{path.stem}.npz")
        run_in_child("convert", str(path), Extraction(), {"target": copy})
        try:
            yield copy + (found[2] or "")
        except InputError as error:
            raise InputError(str(error).replace(copy, str(path))) from None
