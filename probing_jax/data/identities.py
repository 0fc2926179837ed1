"""Identity groups: found in texts by a lexicon, and matched across datasets by a table. Users can replace both."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from probing_jax.data.dataset import Dataset
from probing_jax.data.limits import MAX_LABELS
from probing_jax.data.readers.columns import read_text_column
from probing_jax.data.readers.formats import read_table
from probing_jax.data.readers.options import ColumnOptions
from probing_jax.data.readers.table import Table, name_key
from probing_jax.data.targets import Targets
from probing_jax.errors import InputError
from probing_jax.support.files import StrPath

SHIPPED = Path(__file__).parent / "shipped"

_NO_GROUP = "none"  # Its terms hide the words inside them, as "white house" hides "white".
# Punctuation is a token too, so that no phrase runs across it. Hyphens and apostrophes only part words.
_TOKEN = re.compile(r"[^\W_]+|[,;:.!?/]")


def indicators(members: Sequence[Collection[str]], names: Sequence[str] | None = None) -> Targets:
    """Multi-label targets from each example's groups. Without `names`, every group that occurs is a label."""
    if names is None:
        names = sorted({name for groups in members for name in groups})
    values = np.array([[name in groups for name in names] for groups in members], np.float32)
    return Targets(values.reshape(len(members), len(names)), "multilabel", tuple(names))


def find_groups(texts: Sequence[str], lexicon: StrPath | None = None, names: Sequence[str] | None = None) -> Targets:
    """Labels each text with the groups whose terms it holds as whole words. The longest term at a place wins."""
    terms = _read_lexicon(lexicon)
    longest: dict[str, int] = defaultdict(int)
    for term in terms:
        longest[term[0]] = max(longest[term[0]], len(term))
    members = []
    for text in texts:
        words, found, end = _words(text), set(), 0
        for start, word in enumerate(words):
            if start < end or word not in longest:
                continue
            for length in range(longest[word], 0, -1):
                if (phrase := words[start : start + length]) in terms:
                    found |= terms[phrase]
                    end = start + length
                    break
        members.append(found - {_NO_GROUP})
    return indicators(members, names)


def matched_groups(data: Dataset, table: StrPath | None = None) -> Dataset:
    """The dataset with one label for each row of the matching table that it has, under that row's name.

    Where a cell lists several labels, an example is positive if it has any, and missing if it has none but lacks one.
    """
    matches = read_table(table or SHIPPED / "group_matches.csv", ColumnOptions(label_columns=["group", "default"]))
    own = name_key(data.name.removesuffix(":groups"))
    column = own if own in map(name_key, matches.header) else "default"
    usable = data.label_names if data.task in ("binary", "multilabel") else ()
    position = {name_key(name): i for i, name in enumerate(usable)}
    values = data.targets.values
    labels = {}
    for group, names in _read_lists(matches, column).items():
        if columns := [position[key] for key in map(name_key, names) if key in position]:
            labels[group] = np.where((values[:, columns] == 1).any(axis=1), 1, values[:, columns].max(axis=1))
    stacked = np.array(list(labels.values()), np.float32).reshape(len(labels), len(data)).T
    return replace(data, labels=stacked, task="multilabel", label_names=tuple(labels), classes=())


def _words(text: str) -> tuple[str, ...]:
    return tuple(_TOKEN.findall(text.casefold()))


def _read_lists(table: Table, column: str) -> dict[str, list[str]]:
    """Each group with the items that a column lists for it, parted by semicolons or commas."""
    lists: dict[str, list[str]] = defaultdict(list)
    groups, cells = (read_text_column(table, table.find(name)) for name in ("group", column))
    for row, (group, cell) in enumerate(zip(groups, cells, strict=True)):
        if not group.strip():
            raise InputError(f"{table.place(row)}: the group has no name.")
        lists[group.strip()] += [item.strip() for item in re.split("[;,]", cell) if item.strip()]
    if len(lists) > MAX_LABELS:
        raise InputError(f"{table.name} has {len(lists):,} groups, and the limit is {MAX_LABELS:,}.")
    return lists


def _read_lexicon(path: StrPath | None) -> dict[tuple[str, ...], set[str]]:
    """Each term's words, with its groups. "jew(s)" stands for two terms."""
    terms = defaultdict(set)
    table = read_table(path or SHIPPED / "lexicon.csv", ColumnOptions(label_columns=["group", "terms"]))
    for group, items in _read_lists(table, "terms").items():
        for item in items:
            for spelling in (re.sub(r"\(\w*\)", "", item), re.sub(r"[()]", "", item)):
                if words := _words(spelling):
                    terms[words].add(group)
    return dict(terms)
