"""Multiple-choice questions: an example for each choice, which is positive if the question's answer names it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from probing_jax.data.cleaning import RawData
from probing_jax.data.groups import link, text_key
from probing_jax.data.label_values import is_flag, is_yes, label_value
from probing_jax.data.readers.cells import as_list
from probing_jax.data.readers.options import ColumnOptions
from probing_jax.data.readers.table import LABEL_NAMES, Table, is_blank
from probing_jax.errors import InputError

_ANSWER_NAMES = LABEL_NAMES | {"answer", "answers", "answerkey", "answer_key", "answer_index", "correct"}
_POSITION = "a position counted from 0"
_MANY_QUESTIONS = 30  # Among so many, the first choice is sometimes right.


def row_for_each_choice(table: Table, options: ColumnOptions, labelled: bool) -> tuple[Table, ColumnOptions]:
    """The table with the columns "choice" and, if `labelled`, "correct"; and the options that read it."""
    sources = table.find_all([options.choice_column or ""], "choice_column")
    choices = [_choices(table, sources, row) for row in range(len(table))]
    flat = [choice for own in choices for choice in own]
    added: dict[str, Sequence[object]] = dict.fromkeys(["choice", *(table.header[i] for i in sources[:1])], flat)
    if options.text_format is None and not options.turn_columns:
        question = options.text_column or ("question" if table.named({"question"}) else None)
        options = replace(options, text_column=question, text_format="{text} {choice}")
    elif options.text_column is None and not table.named({"text"}):
        added["text"] = flat
    if labelled:
        answer = [table.find(name, "label_columns") for name in options.label_columns] or table.named(_ANSWER_NAMES)
        if len(answer) != 1:
            raise InputError(
                f"Which column of {table.name} names the right choice? Give label_columns (--label_columns)."
            )
        added["correct"] = _correct(table, answer[0], choices)
        options = replace(options, label_columns=["correct"])
        sources += answer
    spread = table.take(np.repeat(np.arange(len(table)), list(map(len, choices)))).with_columns(added, sources)
    return spread.take(np.flatnonzero([choice.strip() != "" for choice in flat])), options


def refuse_unasked(table: Table) -> None:
    """The position of the right choice would pass for a class of the question."""
    for i in table.named({"choices", "options", "endings"}):
        if as_list(table.columns[i][0]) and table.named(_ANSWER_NAMES):
            raise InputError(
                f"{table.name} seems to hold multiple-choice questions. For an example for each choice, set "
                f"choice_column (--choice_column={table.header[i]}). For one for each question, name its label with "
                "label_columns (--label_columns)."
            )


def group_questions(table: Table, sources: Sequence[int], rows: RawData) -> None:
    """The choices of a question share a fold, also with those of a row that asks the same."""
    asked = [table.columns[i] for i in sources if table.columns[i] != table["choice"]]
    if len(asked) == len(sources):
        raise InputError(f"All choices in {table.name} read the same. Put {{choice}} into text_format (--text_format).")
    wordings = [text_key(str(cells)) for cells in zip(*asked, strict=True)]
    rows.groups = link(table.positions, wordings or table.positions, *([] if rows.groups is None else [rows.groups]))


def _choices(table: Table, columns: Sequence[int], row: int) -> list[str]:
    cells = [table.columns[i][row] for i in columns]
    items = cells if len(cells) > 1 else as_list(cells[0])
    if not items or any(isinstance(item, dict | list) for item in items):
        raise InputError(
            f"{table.place(row)}: choice_column (--choice_column) needs a list of texts, or a column for each choice "
            f"as in A,B,C,D, but finds {cells[0]!r:.60}."
        )
    return ["" if is_blank(item) else str(item) for item in items]


def _correct(table: Table, column: int, choices: list[list[str]]) -> list[int | None]:
    """For each choice of each question, 1 if it is right, 0 if it is wrong, and None if the answer is unknown."""
    name, cells = table.header[column], table.columns[column]
    readings = list(map(_readings, cells, choices))
    fitting = list(readings[0])
    for row, marks in enumerate(readings):
        hidden = label_value(cells[row]) in (None, -1) and not any(map(any, marks.values()))
        if not hidden and not (fitting := [how for how in fitting if any(marks[how])]):
            raise InputError(
                f"{table.place(row)}: {name!r} holds {cells[row]!r:.60}, which names none of the {len(choices[row])} "
                f"choices. Write every answer alike, as {' or '.join(marks)}."
            )
    found = [[marks[how] for marks in readings] for how in fitting]
    if fitting[0] == _POSITION and len(cells) >= _MANY_QUESTIONS and not any(marks[0] for marks in found[0]):
        raise InputError(f"No {name!r} in {table.name} is 0, so they may count from 1. Write letters: A, B, C.")
    if any(other != found[0] for other in found):
        raise InputError(f"Each {name!r} in {table.name} may be {' or '.join(fitting)}. Write letters: A, B, C.")
    table.notes.append(f"Each choice is an example, and is correct if {name!r} names it, as {fitting[0]}.")
    return [int(mark) if any(marks) else None for marks in found[0] for mark in marks]


def _readings(cell: object, choices: list[str]) -> dict[str, list[bool]]:
    """Which choices an answer names, under each way of writing it."""
    answer, places = str(cell).strip(), range(len(choices))
    flags = [label_value(item) for item in as_list(cell) or ()]
    one_each = len(flags) == len(choices) and all(map(is_flag, flags))
    return {
        _POSITION: [label_value(answer) == i for i in places],
        "a letter": [answer.strip("(). ").upper() == chr(ord("A") + i) for i in places],
        "the text of a choice": [answer == text.strip() != "" for text in choices],
        "a list with 0 or 1 for each choice": [one_each and is_yes(flags[i]) for i in places],
    }
