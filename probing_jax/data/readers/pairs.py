"""Contrast pairs: a row with a negative and a positive member becomes two."""

from collections.abc import Sequence

import numpy as np

from probing_jax.data.cleaning import RawData
from probing_jax.data.readers.table import Table
from probing_jax.data.targets import Targets
from probing_jax.data.texts import show
from probing_jax.errors import InputError
from probing_jax.support.phrases import listed


def in_turn(table: Table, names: Sequence[str]) -> Table:
    """Each row twice, with its member as "text". A member that is a record gives a column for each of its keys."""
    negative, positive = (_member(table, name) for name in names)
    if set(negative) != set(positive):
        raise InputError(
            f"The members of a pair in {table.name} must be alike, but {names[0]!r} holds {listed(negative)} and "
            f"{names[1]!r} holds {listed(positive)}. Name other pair_columns (--pair_columns)."
        )
    members = {}
    for key in negative:
        both = zip(table.columns[negative[key]], table.columns[positive[key]], strict=True)
        members[key] = [cell for pair in both for cell in pair]
    doubled = table.take(np.arange(len(table)).repeat(2))
    return doubled.with_columns(members, without={*negative.values(), *positive.values()})


def _member(table: Table, name: str) -> dict[str, int]:
    nested = {key.removeprefix(f"{name}."): i for i, key in enumerate(table.header) if key.startswith(f"{name}.")}
    return nested if nested and name not in table.header else {"text": table.find(name, "pair_columns")}


def label_pairs(table: Table, names: Sequence[str], rows: RawData, kept: np.ndarray) -> None:
    """Labels the rows of `in_turn` that were `kept`: the first of each pair is negative."""
    rows.pairs = kept // 2
    rows.sides = False
    rows.targets = Targets((kept % 2).astype(np.float32)[:, None], "binary", (names[1],), tuple(names))
    members = set(zip(kept // 2, show(rows.texts, rows.spans), strict=True))
    if len(members) == len(set(kept // 2)) < len(kept):
        raise InputError(
            f"The two members of every pair in {table.name} read the same. Put what differs into text_format "
            f"(--text_format) or turn_columns (--turn_columns); the columns are now {listed(table.header)}."
        )
    rows.notes.append(f"Each row gives a pair, with {names[0]!r} and then {names[1]!r} as its text, in one fold.")
