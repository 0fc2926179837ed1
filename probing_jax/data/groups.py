"""Which examples must stay on one side of a split."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd
from jaxtyping import Int
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from probing_jax.data.texts import Text, flatten

Column: TypeAlias = Sequence[object] | np.ndarray | pd.Series | pd.Index  # One value for each example.


def text_key(text: Text) -> str:
    """Texts count as duplicates when they differ only in letter case and whitespace."""
    return " ".join(flatten(text).lower().split())


def names_of(groups: Column) -> np.ndarray:
    """The groups as strings, with None for a missing one. 7 and "7" are one name, as are "Lucas" and "lucas "."""
    names = [None if pd.isna(name) is True else str(name).strip().casefold().removesuffix(".0") for name in groups]
    return np.array(names, dtype=object)


def link(*keys: Column) -> Int[np.ndarray, " examples"]:
    """Group ids such that rows that agree on any key share one, transitively. A missing key links nothing."""
    count = len(keys[0])
    starts, ends = [], []
    for key in keys:
        codes = pd.factorize(pd.Series(key, dtype=object))[0]
        rows = np.flatnonzero(codes >= 0)
        first = rows[np.unique(codes[rows], return_index=True)[1]]
        starts.append(rows)
        ends.append(first[codes[rows]])
    edges = np.concatenate(starts), np.concatenate(ends)
    graph = sparse.coo_array((np.ones(len(edges[0]), bool), edges), shape=(count, count))
    return connected_components(graph, directed=False)[1].astype(np.int64)
