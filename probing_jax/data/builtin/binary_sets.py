"""Readers of the built-in toxicity and truth datasets. Each takes the paths of its files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from probing_jax.data.cleaning import Rows
from probing_jax.data.groups import link
from probing_jax.data.identities import SHIPPED, indicators
from probing_jax.data.tables.columns import read_groups, read_text_column
from probing_jax.data.tables.formats import read_table
from probing_jax.data.tables.grid import Table
from probing_jax.data.targets import Targets

_TOXIC = ("non-toxic", "toxic")
_TRUE = ("false", "true")


def demo() -> Rows:
    table = read_table(SHIPPED / "demo.csv")
    rows = _rows(table, "text", [label == "rude" for label in table["label"]], ("civil", "rude"))
    rows.notes.append("These comments are model-written and model-labelled: they show the tool, and prove nothing.")
    return rows


def hatecheck(path: Path) -> Rows:
    table = read_table(path)
    rows = _rows(table, "test_case", [label == "hateful" for label in table["label_gold"]], _TOXIC)
    # A misspelt or contrasting template names its source. Listing each row under both ids joins them into a family.
    templates = read_groups(table, "templ_id") + read_groups(table, "ref_templ_id")
    rows.groups = link(templates, 2 * list(range(len(table))))[: len(table)]
    rows.identities = indicators([[target] if target else [] for target in table["target_ident"]])
    return rows


def messages(path: Path) -> Rows:
    """The code reviews and the Gitter chat."""
    table = read_table(path)
    return _rows(table, "message", [label == 1 for label in table["is_toxic"]], _TOXIC)


def comments(path: Path) -> Rows:
    table = read_table(path)
    threads = [key.rpartition("/")[0] for key in table["_id"]]
    return _rows(table, "text", [label == "y" for label in table["toxicity"]], _TOXIC, threads)


def cities(path: Path) -> Rows:
    table = read_table(path)
    return _rows(table, "statement", [label == "1" for label in table["label"]], _TRUE, table["city"])


def translations(path: Path) -> Rows:
    table = read_table(path)
    words = [statement.split("'")[1] for statement in table["statement"]]
    return _rows(table, "statement", [label == "1" for label in table["label"]], _TRUE, words)


def _rows(table: Table, text: str, positive: Sequence[bool], classes: tuple[str, str], groups: Any = None) -> Rows:
    targets = Targets(np.array(positive, np.float32)[:, None], "binary", classes[1:], classes)
    return Rows(read_text_column(table, table.find(text)), targets, groups, place=table.place)
