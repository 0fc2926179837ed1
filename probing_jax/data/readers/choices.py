"""Multiple-choice questions: an example for each choice, which is positive if the question's answer names it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from probing_jax.data.cleaning import RawData
from probing_jax.data.groups import link, text_key
from probing_jax.data.label_values import is_flag, is_yes, label_value
from probing_jax.data.readers.cells import as_list
from probing_jax.data.readers.columns import find_text_column, named_columns
from probing_jax.data.readers.options import ColumnOptions
from probing_jax.data.readers.table import LABEL_NAMES, Table, is_blank
from probing_jax.errors import InputError
from probing_jax.support.phrases import listed

_ANSWER_NAMES = LABEL_NAMES | {"answer", "answers", "answerkey", "answer_key", "answer_index", "correct"}
_FLAGS = "a yes or no for each choice"
_MANY_QUESTIONS = 30  # Among so many, the first choice is sometimes right.

# Whether an answer names the choice with this position and text.
_READINGS: dict[str, Callable[[str, int, str], bool]] = {
    "a position counted from 0": lambda answer, i, _: label_value(answer) == i,
    "a position counted from 1": lambda answer, i, _: label_value(answer) == i + 1,
    "a letter": lambda answer, i, _: answer.strip("(). ").upper() == chr(ord("A") + i),
    "the text of a choice": lambda answer, _, text: answer == text.strip(),
}


def row_for_each_choice(
    table: Table, options: ColumnOptions, labelled: bool
) -> tuple[Table, ColumnOptions, np.ndarray]:
    """The table with the columns "choice" and, if `labelled`, "correct"; the options to read it; each row's question.

    The column of choices, and "text" if there is no other, hold the choice too, for `text_format` to name.
    """
    sources = table.find_all([options.choice_column or ""], "choice_column")
    choices = [_choices(table, sources, row) for row in range(len(table))]
    answer = [_answer_column(table, options, sources)] if labelled else []
    if options.text_format is None and not options.turn_columns:
        asked = named_columns(table, range(len(table.header)), {"question"})
        name = options.text_column or (table.header[asked[0]] if asked else None)
        question = table.header[find_text_column(table, name, sources + answer)]
        options = replace(options, text_column=question, text_format="{text} {choice}")

    flat = [choice for own in choices for choice in own]
    added: dict[str, Sequence[object]] = {"choice": flat}
    if len(sources) == 1:
        added[table.header[sources[0]]] = flat
    if options.text_column is None and not named_columns(table, range(len(table.header)), {"text"}):
        added.setdefault("text", flat)
    if labelled:
        added["correct"] = _correct(table, answer[0], choices)
        options = replace(options, label_columns=["correct"])
    questions = np.repeat(np.arange(len(table)), list(map(len, choices)))
    spread = table.take(questions).with_columns(added, without=sources + answer)
    filled = np.flatnonzero([choice.strip() != "" for choice in flat])
    return spread.take(filled), options, questions[filled]


def refuse_unasked(table: Table) -> None:
    """The position of the right choice would pass for a class of the question."""
    for i in named_columns(table, range(len(table.header)), {"choices", "options", "endings"}):
        if as_list(table.columns[i][0]) and named_columns(table, range(len(table.header)), _ANSWER_NAMES):
            raise InputError(
                f"{table.name} seems to hold multiple-choice questions. For an example for each choice, set "
                f"choice_column (--choice_column={table.header[i]}). For one for each question, name its label with "
                "label_columns (--label_columns)."
            )


def _choices(table: Table, columns: Sequence[int], row: int) -> list[str]:
    cells = [table.columns[i][row] for i in columns]
    items = cells if len(cells) > 1 else [] if is_blank(cells[0]) else as_list(cells[0])
    if not items or any(isinstance(item, dict | list) for item in items):
        raise InputError(
            f"{table.place(row)}: choice_column (--choice_column) needs a list of texts, or a column for each choice "
            f"as in A,B,C,D, but finds {cells[0]!r:.60}."
        )
    return ["" if is_blank(item) else str(item) for item in items]


def _answer_column(table: Table, options: ColumnOptions, taken: Sequence[int]) -> int:
    found = [table.find(name, "label_columns") for name in options.label_columns]
    if not found:
        found = named_columns(table, [i for i in range(len(table.header)) if i not in taken], _ANSWER_NAMES)
    if len(found) != 1:
        raise InputError(
            f"Cannot tell which column of {table.name} names the right choice: "
            f"{listed([table.header[i] for i in found] or table.header)}. Name one with label_columns "
            "(--label_columns)."
        )
    return found[0]


def _correct(table: Table, column: int, choices: list[list[str]]) -> list[int | None]:
    """For each choice of each question, 1 if it is right, 0 if it is wrong, and None if the answer is unknown."""
    name, cells = table.header[column], table.columns[column]
    answers: dict[int, list[str]] = {}
    for row, cell in enumerate(cells):
        if (items := as_list(cell)) is None:
            known = str(cell).strip() in choices[row] or label_value(cell) not in (None, -1)  # -1 hides a test answer.
            items = [cell] if known and not is_blank(cell) else []
        if items:
            answers[row] = [str(item).strip() for item in items]

    def flags(row: int) -> list[bool] | None:
        values = list(map(label_value, answers[row]))
        return list(map(is_yes, values)) if len(values) == len(choices[row]) and all(map(is_flag, values)) else None

    def named(row: int, names: Callable[[str, int, str], bool]) -> list[bool] | None:
        hits = np.array([[names(answer, *choice) for choice in enumerate(choices[row])] for answer in answers[row]])
        return [any(column) for column in hits.T] if hits.any(axis=1).all() else None

    readings = {_FLAGS: list(map(flags, answers))}
    readings |= {how: [named(row, names) for row in answers] for how, names in _READINGS.items()}
    fitting = {how: marks for how, marks in readings.items() if None not in marks}
    if not fitting:
        closest = min(readings.values(), key=lambda marks: marks.count(None))
        row = list(answers)[closest.index(None)]
        raise InputError(
            f"{table.place(row)}: {name!r} holds {cells[row]!r:.60}, which names none of the {len(choices[row])} "
            "choices. Write every answer alike: as a position counted from 0, a letter, the choice's text, or a list "
            "with 0 or 1 for each choice."
        )
    if _FLAGS in fitting:
        fitting = {_FLAGS: fitting[_FLAGS]}
    elif "a position counted from 0" in fitting and len(answers) < _MANY_QUESTIONS:
        fitting.pop("a position counted from 1", None)
    how, marks = next(iter(fitting.items()))
    if any(other != marks for other in fitting.values()):
        raise InputError(f"Each {name!r} in {table.name} may be {' or '.join(fitting)}. Write letters: A, B, C.")
    table.notes.append(f"Each choice is an example, and is correct if {name!r} names it, as {how}.")
    by_row = dict(zip(answers, marks, strict=True))
    rows = (by_row.get(row) for row in range(len(choices)))
    return [int(right[i]) if right else None for right, own in zip(rows, choices, strict=True) for i in range(len(own))]


def group_questions(table: Table, sources: Sequence[int], rows: RawData, questions: np.ndarray) -> None:
    """The choices of a question share a fold, also with those of a row that asks the same."""
    asked = [table.columns[i] for i in sources if table.columns[i] != table["choice"]]
    if len(asked) == len(sources):
        raise InputError(
            f"The choices of every question in {table.name} read the same. Put {{choice}} into text_format "
            "(--text_format), or choice into turn_columns (--turn_columns)."
        )
    wordings = [[text_key(str(cells)) for cells in zip(*asked, strict=True)]] if asked else []
    rows.groups = link(questions, *wordings, *([] if rows.groups is None else [rows.groups]))
    rows.positions = questions
