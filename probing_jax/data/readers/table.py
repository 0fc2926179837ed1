"""A table of cells as the user wrote them."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from probing_jax.data.readers.cells import follow
from probing_jax.errors import InputError
from probing_jax.support.phrases import listed, suggest

TEXT_NAMES = frozenset(
    {"text", "texts", "sentence", "statement", "comment", "comment_text", "message", "body", "content", "post"}
    | {"tweet", "review", "prompt", "input", "utterance", "document", "test_case"}
)
LABEL_NAMES = frozenset({"label", "labels", "class", "target", "y", "gold", "gold_label", "label_gold"})
WORD_NAMES = frozenset({"word", "words", "token", "tokens", "form", "forms"})
GROUP_NAMES = frozenset({"group", "groups", "group_id"})

Span: TypeAlias = tuple[int, int]


@dataclass
class Table:
    """Columns of cells. `lines` says where each row is, in the `unit` by which the user would look for it.

    Each step of reading adds to `notes` and `doubts`, which a table shares with those that are made from it.
    """

    name: str
    header: list[str]
    columns: list[Sequence[Any]]
    lines: Sequence[int]
    unit: str = "line"
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    class_names: dict[str, list[str]] = field(default_factory=dict)  # For columns that hold codes.
    spans: Sequence[Span] | None = None  # If each row is a word: where it lies in the sentence, which is its "text".
    tags: list[str] = field(default_factory=list)  # The columns that may then hold the labels.
    positions: Sequence[int] = ()  # Each row's among those of the source.
    files: Sequence[str] = ()  # Each row's, if the table is made of several.
    folder: str = ""  # Where its file lies.
    saved: Collection[str] = ()  # The columns that `Dataset.save` wrote beside the texts and labels.

    def __post_init__(self) -> None:
        self.positions = self.positions or range(len(self))

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, name: str) -> Sequence[Any]:
        return self.columns[self.find(name)]

    def place(self, row: int) -> str:
        return f"{self.files[row] if self.files else f'{self.name}, {self.unit}'} {self.lines[row]}"

    def named(self, names: Collection[str], among: Iterable[int] | None = None) -> list[int]:
        """The columns with one of the names. A nested key counts by its last part, unless that is a mere letter."""
        among = range(len(self.header)) if among is None else among
        return [i for i in among if re.sub(r".*\.(?=..)", "", name_key(self.header[i])) in names]

    def take(self, rows: np.ndarray) -> "Table":
        index = rows.tolist()
        per_row = {name: getattr(self, name) for name in ("lines", "positions", "files", "spans")}
        taken: dict[str, Any] = {name: values and [values[i] for i in index] for name, values in per_row.items()}
        return replace(self, columns=[[cells[i] for i in index] for cells in self.columns], **taken)

    def with_columns(self, added: Mapping[str, Sequence[Any]], without: Collection[int] = ()) -> "Table":
        """The table with `added` first, in place of any columns of those names and of those at `without`."""
        replaced = set(map(name_key, added))
        kept = [i for i, name in enumerate(self.header) if i not in without and name_key(name) not in replaced]
        header = [*added, *(self.header[i] for i in kept)]
        return replace(self, header=header, columns=[*added.values(), *(self.columns[i] for i in kept)])

    def with_paths(self, names: Collection[str]) -> "Table":
        """The table with a column for each name that reaches into another's lists, as "annotations.0.label" does."""
        columns = dict(zip(self.header, self.columns, strict=True))
        paths = [re.split(r"\.(?=-?\d)", name, maxsplit=1) for name in names if name not in columns]
        paths = [path for path in paths if len(path) == 2 and path[0] in columns]
        added = {f"{top}.{rest}": [follow(cell, rest.split(".")) for cell in columns[top]] for top, rest in paths}
        return self.with_columns(added, [self.header.index(top) for top, _ in paths if top not in names])

    def find_all(self, names: Sequence[str], argument: str) -> list[int]:
        """The positions of columns whose names may be joined by commas."""
        parts = [part.strip() for name in names for part in ([name] if name in self.header else name.split(","))]
        return [self.find(part, argument) for part in parts]

    def find(self, name: str, argument: str | None = None) -> int:
        """A column's position. Letter case and spacing count only where they tell two columns apart."""
        alike = self._positions.get(name_key(name), [])
        matches = [i for i in alike if self.header[i] == name] or alike
        if len(matches) > 1:
            raise InputError(f"{self.name} has {len(matches)} columns called {name!r}. Rename all but one.")
        if not matches:
            asked = f", which {argument} (--{argument}) asks for" if argument else ""
            raise InputError(
                f"{self.name} has no column {name!r}{asked}.{suggest(name, self.header)} "
                f"Its columns are {listed(self.header)}."
            )
        return matches[0]

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for i, name in enumerate(self.header):
            positions.setdefault(name_key(name), []).append(i)
        return positions


def stacked(name: str, tables: Sequence[Table]) -> Table:
    """The rows of several tables in turn. A column that one lacks is empty there."""
    if len({table.spans is None for table in tables}) > 1:
        raise InputError(f"The files of {name} must all hold texts, or all hold words.")
    spellings = {name_key(key): key for table in reversed(tables) for key in table.header}
    header = list(dict.fromkeys(spellings[name_key(key)] for table in tables for key in table.header))
    columns: list[Any] = [[] for _ in header]
    for table in tables:
        for key, cells in zip(header, columns, strict=True):
            cells += table[key] if key and name_key(key) in table._positions else [None] * len(table)
    return Table(
        name,
        header,
        columns,
        [line for table in tables for line in table.lines],
        notes=list(dict.fromkeys(note for table in tables for note in table.notes)),
        spans=None if tables[0].spans is None else [span for table in tables for span in table.spans or ()],
        tags=list(dict.fromkeys(tag for table in tables for tag in table.tags)),
        folder=tables[0].folder,
        files=[origin for table in tables for origin in [f"{table.name}, {table.unit}"] * len(table)],
    )


def name_key(name: object) -> str:
    """A name without its letter case, its spacing and the marks that editors leave in it."""
    text = unicodedata.normalize("NFKC", str(name)).casefold()
    return re.sub(r"[\s_-]+", "_", text.strip("\ufeff\u200b\"'#*: \t\r\n"))


def is_blank(cell: object) -> bool:
    if isinstance(cell, str):
        return not cell or cell.isspace()
    return cell is None or pd.isna(cell) is True


def is_turn(item: object) -> bool:
    """Whether an item of a list is a turn of a conversation, in the layout of OpenAI or of ShareGPT."""
    keys = set(item) if isinstance(item, dict) else set()
    return bool(keys & {"role", "from"} and keys & {"content", "value", "text", "tool_calls", "function_call"})
