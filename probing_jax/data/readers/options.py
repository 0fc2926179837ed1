"""What the user has said about a table's columns."""

import string
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from probing_jax.data.readers.group_column import NO_GROUPS
from probing_jax.errors import InputError

RESHAPING = ("span_column", "turn_columns", "text_format", "pair_columns", "choice_column")
_LISTS = ("label_columns", "span_column", "second_span_column", "turn_columns", "pair_columns")


@dataclass(frozen=True)
class ColumnOptions:
    """The options of `load_dataset` that have the same names."""

    sheet: str | None = None
    text_column: str | None = None
    text_format: str | None = None
    group_column: str | None = None
    split_column: str | None = None
    choice_column: str | None = None
    file_column: str | None = None
    label_columns: Sequence[str] = ()
    span_column: Sequence[str] = ()
    second_span_column: Sequence[str] = ()
    turn_columns: Sequence[str] = ()
    pair_columns: Sequence[str] = ()

    @classmethod
    def of(cls, **options: object) -> Self:
        """From arguments as a user gives them. A DataFrame's columns may be called by numbers."""
        checked: dict[str, Any] = {}
        for option, value in options.items():
            given = (
                value if option in _LISTS and isinstance(value, Iterable) and not isinstance(value, str) else [value]
            )
            names = [_name(option, name) for name in given if name is not None]
            checked[option] = names if option in _LISTS else next(iter(names), None)
        return cls(**checked)

    def __post_init__(self) -> None:
        for first, second, reason in (
            ("turn_columns", "text_column", "both say what the model reads"),
            ("turn_columns", "text_format", "both say what the model reads"),
            ("turn_columns", "span_column", "role (--role) picks a part of a conversation"),
            *(("file_column", other, "each row is one whole file") for other in (*RESHAPING, "second_span_column")),
            ("choice_column", "pair_columns", "both make several examples of a row"),
            ("pair_columns", "label_columns", "the first of the pair is negative, and the second positive"),
        ):
            if getattr(self, first) and getattr(self, second):
                raise InputError(f"{first} (--{first}) cannot go with {second} (--{second}): {reason}. Remove one.")
        if self.pair_columns and not len(self.pair_columns) == len(set(self.pair_columns)) == 2:
            raise InputError(
                f"pair_columns (--pair_columns) takes two columns, negative and then positive, not {self.pair_columns}."
            )

    @property
    def given(self) -> list[str]:
        """The options that are set."""
        return [option for option, value in vars(self).items() if value]

    @property
    def names(self) -> list[str]:
        """The names that the header is expected to hold."""
        group = None if self.group_column == NO_GROUPS else self.group_column
        single = (self.text_column, group, self.split_column, self.file_column, *(field for _, field in self.pieces))
        joined = [*self.span_column, *self.second_span_column, *filter(None, [self.choice_column])]
        spans = [part.strip() for name in joined for part in name.split(",")]
        return [*filter(None, single), *self.label_columns, *spans, *self.turn_columns, *self.pair_columns]

    @property
    def pieces(self) -> list[tuple[str, str | None]]:
        """`text_format` as literal texts, each with the name of the column that follows it."""
        advice = 'Name columns in braces, as in "Q: {question} A: {answer}", and double any other brace.'
        try:
            parsed = list(string.Formatter().parse(self.text_format or ""))
        except ValueError as error:
            raise InputError(f"Cannot read text_format (--text_format): {error}. {advice}") from None
        if self.text_format is not None and not any(field for _, field, _, _ in parsed):
            raise InputError(f"text_format (--text_format) names no column. {advice}")
        return [(literal, f"{field}:{rest}" if rest else field) for literal, field, rest, _ in parsed]


def _name(option: str, name: object) -> str:
    if not isinstance(name, str | int | np.integer):
        advice = " (text_format joins several columns)" if option == "text_column" else ""
        raise InputError(f"{option} (--{option}) takes one string{advice}, not {name!r:.80}.")
    return str(name)
