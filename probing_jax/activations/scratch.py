"""Activations that are put together from pieces, in a file that is gone once nothing maps it."""

import math
import tempfile
from collections.abc import Iterable

import numpy as np
from numpy.typing import DTypeLike

from probing_jax.activations.writer import check_free_space
from probing_jax.support.files import StrPath, cache_root, writing_to


def assembled(
    shape: tuple[int, ...],
    dtype: DTypeLike,
    blocks: Iterable[tuple[int, int, np.ndarray]],
    cache_dir: StrPath | None,
) -> np.memmap:
    """A read-only array of which only one block at a time is in memory.

    Args:
        shape: [..., rows, width].
        blocks: each is a position along the flattened leading axes, its first row, and its values [rows, width].
        cache_dir: where the file lies. The system's temporary folder may be memory.
    """
    folder, size = cache_root(cache_dir), np.dtype(dtype).itemsize
    check_free_space(folder, math.prod(shape) * size)
    with writing_to(folder, "cache_dir"), tempfile.TemporaryFile(dir=folder) as file:
        for place, row, values in blocks:
            file.seek((place * shape[-2] + row) * shape[-1] * size)
            file.write(values.astype(dtype).tobytes())
        file.flush()
        return np.memmap(file, dtype, "r", shape=shape)
