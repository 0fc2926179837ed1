"""A folder with a file of every token's activations for each example, as vLLM writes them."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float

from probing_jax.activations.array_files import open_arrays
from probing_jax.activations.scratch import assembled
from probing_jax.activations.slabs import TOKEN_POOLINGS, Pooled
from probing_jax.activations.tokens import Tokens
from probing_jax.errors import InputError
from probing_jax.support.files import StrPath
from probing_jax.support.phrases import listed

_SUFFIX = ".safetensors"
_KEY = "hidden_states"


def read_example_files(
    folder: Path, files: Sequence[str], pooling: str, cache_dir: StrPath | None
) -> Float[np.ndarray, "layers examples width"] | Tokens:
    """Checks every file, and then pools one at a time. With the pooling "none" every token is kept."""
    if pooling not in (*TOKEN_POOLINGS, "none"):
        raise InputError(
            f"pooling (--pooling) must be {', '.join(TOKEN_POOLINGS)} or none for {folder}, not {pooling!r}."
        )
    paths = _locate(folder, files)
    kinds = [(states.shape, states.dtype) for states in map(_states, paths)]
    (_, layers, width), dtype = kinds[0]
    for path, (shape, own) in zip(paths, kinds, strict=True):
        if (shape[1:], own) != ((layers, width), dtype):
            raise InputError(
                f"{path} holds {shape[1]} layers of width {shape[2]} in {own}, but {paths[0].name} holds {layers} of "
                f"width {width} in {dtype}. All files must come from one model, and be [tokens, layers, width]."
            )
    offsets = np.cumsum([0, *(shape[0] if pooling == "none" else 1 for shape, _ in kinds)])

    def blocks() -> Iterator[tuple[int, int, np.ndarray]]:
        for path, row in zip(paths, offsets.tolist(), strict=False):
            states = _states(path)
            for layer in range(layers):
                values = states[:, layer]
                if pooling != "none":
                    values = Pooled(values, np.array([0, len(states)]), pooling)[:]
                if not np.isfinite(values).all():
                    raise InputError(f"{path} holds NaN or infinity. Write it again in bfloat16, or remove its row.")
                yield layer, row, values

    stored = np.promote_types(dtype, np.float32) if pooling == "mean" else dtype
    x = assembled((layers, int(offsets[-1]), width), stored, blocks(), cache_dir)
    return Tokens(x, offsets) if pooling == "none" else x


def _locate(folder: Path, files: Sequence[str]) -> list[Path]:
    """The table may give request ids, names within the folder, or the paths at which the files once lay."""
    top = Path(os.path.commonpath([os.path.dirname(file) for file in files]))
    names = [os.path.relpath(file, top).removesuffix(_SUFFIX) + _SUFFIX for file in files]
    places = [folder.joinpath(*top.parts[i:]) for i in range(1, len(top.parts) + 1)]
    place = next((each for each in places if any((each / name).is_file() for name in names)), folder)
    paths = [place / name for name in names]
    if missing := [name for name, path in zip(names, paths, strict=True) if not path.is_file()]:
        raise InputError(
            f"{len(missing):,} of the {len(paths):,} files that file_column (--file_column) names are not in {place}: "
            f"{listed(missing, 5)}. Run those examples again, or remove their rows."
        )
    return paths


def _states(path: Path) -> Float[np.ndarray, "tokens layers width"]:
    _refuse_locked(path)
    readers = open_arrays(path, 0)
    if _KEY not in readers and len(readers) != 1:
        raise InputError(f"{path} has no array {_KEY!r}. It holds {listed(list(readers))}.")
    states = readers.get(_KEY, next(iter(readers.values())))()
    if states.ndim != 3 or not states.size or states.dtype.kind in "iub":
        raise InputError(
            f"{path} must hold floating-point numbers [tokens, layers, width], not {states.dtype} {list(states.shape)}."
        )
    return states


def _refuse_locked(path: Path) -> None:
    """vLLM holds this lock until the file is complete."""
    import fcntl

    if (lock := Path(f"{path}.lock")).exists():
        try:
            with lock.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            raise InputError(f"{path} may still be being written ({lock.name}: {error.strerror}). Try again.") from None
