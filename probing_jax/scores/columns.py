"""A user's columns to slice by, lined up with the examples of an evaluation."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from probing_jax.errors import InputError
from probing_jax.scores.records import Evaluation
from probing_jax.support.phrases import listed, suggest

ColumnsLike: TypeAlias = pd.DataFrame | pd.Series | Mapping[str, ArrayLike] | Sequence[str] | str


def lined_up(e: Evaluation, columns: ColumnsLike) -> dict[str, np.ndarray]:
    """Name -> [examples], from a table or from the names of columns that the run kept."""
    if isinstance(columns, pd.Series):
        columns = {"slice" if columns.name is None else columns.name: columns}
    if not isinstance(columns, pd.DataFrame | Mapping):
        columns = {name: _kept(e, name) for name in ([columns] if isinstance(columns, str) else columns)}
    if not (found := {str(name): _scored(e, str(name), values) for name, values in columns.items()}):
        raise InputError("There is no column to slice by. Give a table, such as {'topic': topics}.")
    return found


def _kept(e: Evaluation, name: object) -> np.ndarray:
    if not isinstance(name, str) or name not in e.columns:
        raise InputError(
            f"The run kept no column {name!r}; it has {listed(e.columns) or 'none'}.{suggest(str(name), e.columns)} "
            "Give a table of values, such as {'topic': topics}, or run again with --slice_columns."
        )
    return e.columns[name]


def _scored(e: Evaluation, name: str, given: ArrayLike) -> np.ndarray:
    """Values may be given for the scored examples, for their whole dataset, or for the file that it was read from."""
    if np.ndim(given) != 1:
        raise InputError(f"The column {name!r} has shape {list(np.shape(given))}. Give one value for each example.")
    values = pd.Series(given).to_numpy()
    if len(values) == len(e.rows):
        return values
    if len(values) == e.total and e.positions is not None:
        return values[e.positions]
    # Where no row was dropped, nothing shows that the file was longer than the dataset.
    if len(values) > e.rows.max() and not (e.total and np.array_equal(e.rows, e.positions)):  # type: ignore[arg-type]
        return values[e.rows]
    raise InputError(
        f"The column {name!r} has {len(values):,} values, but {len(e.rows):,} examples of {e.eval} were scored. Give "
        "one for each, in the order of result.examples: for a longer table, table.iloc[result.examples['row']]."
    )
