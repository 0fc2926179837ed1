"""Readers of the built-in toxicity and truth datasets. Each takes the paths of its files."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from probing_jax.data.cleaning import RawData
from probing_jax.data.groups import Column, link
from probing_jax.data.identities import SHIPPED, indicators
from probing_jax.data.readers.columns import other_columns, read_text_column
from probing_jax.data.readers.formats import read_table
from probing_jax.data.readers.group_column import group_keys
from probing_jax.data.readers.table import Table
from probing_jax.data.targets import Targets

_TOXIC = ("non-toxic", "toxic")
_TRUE = ("false", "true")


def demo() -> RawData:
    table = read_table(SHIPPED / "demo.csv")
    rows = _rows(table, "text", "label", "rude", ("civil", "rude"))
    rows.notes.append("These comments are model-written and model-labelled: they show the tool, and prove nothing.")
    return rows


def hatecheck(path: Path) -> RawData:
    table = read_table(path)
    rows = _rows(table, "test_case", "label_gold", "hateful", _TOXIC)
    # A misspelt or contrasting template names its source. Listing each row under both ids joins them into a family.
    templates = group_keys([*table["templ_id"], *table["ref_templ_id"]])
    rows.groups = link(templates, 2 * list(range(len(table))))[: len(table)]
    rows.identities = indicators([[target] if target else [] for target in table["target_ident"]])
    return rows


def messages(path: Path) -> RawData:
    """The code reviews and the Gitter chat."""
    table = read_table(path)
    return _rows(table, "message", "is_toxic", 1, _TOXIC)


def comments(path: Path) -> RawData:
    table = read_table(path)
    threads = [key.rpartition("/")[0] for key in table["_id"]]
    return _rows(table, "text", "toxicity", "y", _TOXIC, threads)


def cities(path: Path) -> RawData:
    table = read_table(path)
    return _rows(table, "statement", "label", "1", _TRUE, table["city"])


def translations(path: Path) -> RawData:
    table = read_table(path)
    words = [statement.split("'")[1] for statement in table["statement"]]
    return _rows(table, "statement", "label", "1", _TRUE, words)


def with_negations(read: Callable[[Path], RawData], plain: Path, negated: Path) -> RawData:
    """Contrast pairs: each statement, and then its negation, which stands in the same row of the other file."""
    halves = read(plain), read(negated)

    def in_turn(columns: Iterable[object]) -> np.ndarray:
        return np.stack([np.asarray(cells, dtype=object) for cells in columns], axis=1).ravel()

    labels = in_turn(half.targets.values[:, 0] for half in halves if half.targets).astype(np.float32)
    pairs = np.arange(len(labels)) // 2
    columns = {name: in_turn(half.columns[name] for half in halves) for name in halves[0].columns}
    return RawData(
        in_turn(half.texts for half in halves).tolist(),
        Targets(labels[:, None], "binary", _TRUE[1:], _TRUE),
        groups=in_turn(half.groups for half in halves),
        positions=pairs,
        pairs=pairs,
        sides=True,
        columns=columns | {"negated": np.arange(len(labels)) % 2 == 1},
        place=lambda row: halves[row % 2].place(row // 2),
    )


def _rows(
    table: Table, text: str, label: str, positive: object, classes: tuple[str, str], groups: Column | None = None
) -> RawData:
    values = np.array([cell == positive for cell in table[label]], np.float32)[:, None]
    rows = RawData(read_text_column(table, table.find(text)), Targets(values, "binary", classes[1:], classes), groups)
    rows.columns, rows.place = other_columns(table, [table.find(text), table.find(label)]), table.place
    return rows
