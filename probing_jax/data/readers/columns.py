"""Which columns of a user's table hold the texts, labels and groups, and what is in them."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from probing_jax.data.label_values import is_flag, label_value
from probing_jax.data.readers.cells import NESTED, as_list
from probing_jax.data.readers.split_column import PARTS
from probing_jax.data.readers.table import GROUP_NAMES, LABEL_NAMES, TEXT_NAMES, Table, is_blank, is_turn, name_key
from probing_jax.errors import InputError
from probing_jax.support.phrases import listed

_ID = re.compile(
    r"|unnamed.*|_index_level.*|level_0|(.*[_.])?(u{0,2}id|idx|index)|row(_?(number|no))?|n[or]\.?"
    r"|(.*[_.])?((k_?)?folds?|splits?|partition|cv)(_?(\d+|no|number|name))?"
)
_SPLIT_FLAG = re.compile(
    r"(.*\.|(.*[_.])?(is|in|for|split)_?)?(train(ing)?|test(ing)?|dev|eval(uation)?|val(idation)?|h[oe]ld_?out)"
    r"(_?((sub)?set|data|mask|flag|example|row|sample|test))?\??"
)
_SAMPLE = 2000


def is_bookkeeping(name: str, cells: Sequence[object]) -> bool:
    """Whether a column holds ids, folds or a split, which are never guessed to be labels."""
    key = name_key(name)
    parts = key not in LABEL_NAMES and all(name_key(cell) in PARTS for cell in cells if not is_blank(cell))
    return parts or bool(_ID.fullmatch(key) or (_SPLIT_FLAG.fullmatch(key) and looks_like_flags(cells)))


def free_columns(table: Table, taken: Sequence[int]) -> list[int]:
    """The columns that are not yet used, not empty, and hold no ids or split. Groups count only if alone."""
    used = {*taken, *(i for i, name in enumerate(table.header) if name in table.saved)}
    free = [
        i
        for i, (name, cells) in enumerate(zip(table.header, table.columns, strict=True))
        if i not in used and not all(map(is_blank, cells)) and not is_bookkeeping(name, cells)
    ]
    return [i for i in free if name_key(table.header[i]) not in GROUP_NAMES] or free


def named_texts(table: Table, taken: Sequence[int]) -> list[int]:
    """The columns whose names say that they hold the texts."""
    exact = [i for i in table.named({"text"}) if i not in taken]
    return exact or table.named(TEXT_NAMES, free_columns(table, taken))


def find_text_column(table: Table, name: str | None, taken: Sequence[int]) -> int:
    if name is not None:
        return table.find(name, "text_column")
    free = free_columns(table, [*taken, *table.named(LABEL_NAMES)])
    choices = (
        named_texts(table, taken)
        or [i for i in free if looks_like_text(table.columns[i])]
        or [i for i in free if not looks_like_flags(table.columns[i])]
    )
    if len(choices) != 1:
        raise InputError(
            f"Cannot tell which column of {table.name} holds the texts: "
            f"{listed([table.header[i] for i in choices] or table.header)}. Name it with text_column (--text_column). "
            "To read several, give text_format, turn_columns for a conversation, or pair_columns for contrast pairs."
        )
    return choices[0]


def read_text_column(table: Table, column: int) -> list[str]:
    """The cells as texts, with "" for an empty one."""
    texts = []
    for row, cell in enumerate(table.columns[column]):
        if isinstance(cell, (*NESTED, dict, bytes)):
            raise InputError(
                f"{table.place(row)}: {table.header[column]!r} holds a {type(cell).__name__}, not a text. Name the "
                "column of texts with text_column (--text_column). A list of tokens needs as many tags beside "
                "it, and each turn of a conversation a 'role' and a 'content'. An image is a PIL image or an array of "
                "uint8, and a clip is a tuple (array, rate)."
            )
        texts.append(str(cell) if isinstance(cell, str) or not is_blank(cell) else "")
    return texts


def other_columns(table: Table, used: Sequence[int]) -> dict[str, np.ndarray]:
    """The named columns but those `used`. Of several with one name, the first counts."""
    first = {name: i for i, name in reversed(list(enumerate(table.header))) if name}
    return {table.header[i]: as_array(table.columns[i]) for i in sorted(set(first.values()) - set(used))}


def as_array(cells: Sequence[object]) -> np.ndarray:
    """Numbers and truth values if the source has them in every cell, and else strings, with "" for an empty cell."""
    if all(isinstance(cell, int | float | np.number | np.bool_) and not is_blank(cell) for cell in cells):
        return np.array(cells)
    return np.array(["" if is_blank(cell) else str(cell).strip() for cell in cells], dtype=object)


def find_label_columns(table: Table, asked: Sequence[int], taken: Sequence[int], task: str | None) -> list[int]:
    if columns := list(dict.fromkeys(asked)):
        if both := [table.header[i] for i in columns if i in taken]:
            raise InputError(f"{listed(both)} cannot be a label as well as the texts or groups of {table.name}.")
        return columns
    free = free_columns(table, taken)
    # A task that is not about yes and no gives such columns no precedence.
    flags = [i for i in free if task not in ("multiclass", "regression") and looks_like_flags(table.columns[i])]
    varied = [i for i in flags if len({label_value(cell) for cell in set(table.columns[i])} - {None}) > 1]
    named = table.named({"label", "labels"}, free) or table.named(LABEL_NAMES, free)
    if len(named) == 1 and (set(varied) <= set(named) or name_key(table.header[named[0]]).startswith("label")):
        return named
    if len(free) == 1:
        return free
    others = [i for i in sorted(set(free) - set(flags)) if len(set(map(str, table.columns[i]))) > 1]
    rivals = [i for i in others if not looks_like_text(table.columns[i])]
    if not named and not rivals and (varied or len(flags) == len(free) > 0):
        return varied if len(varied) == 1 else flags
    if not free:
        raise InputError(
            f"{table.name} has no filled column of labels among {listed(table.header)}; ids, folds and split flags "
            "count only if label_columns (--label_columns) names them. Add one, or check that the columns are "
            "separated by commas, semicolons or tabs, or else give a CoNLL file the suffix .conll."
        )
    choices = sorted({*varied, *named}) if named else free
    raise InputError(
        f"Cannot tell which columns of {table.name} hold the labels: {listed([table.header[i] for i in choices])}. "
        "Name them with label_columns (--label_columns)."
    )


def looks_like_text(cells: Sequence[object]) -> bool:
    sample = [cell for cell in cells[:: len(cells) // _SAMPLE + 1] if not is_blank(cell)]
    phrases = {cell for cell in sample if isinstance(cell, str) and re.search(r"[^\W\d]\S* +\S*[^\W\d]", cell[:200])}
    return len(phrases) > len(sample) / 3


def looks_like_flags(cells: Sequence[object]) -> bool:
    """Nearly all yes or no: a label with a typing error must be refused, not passed over."""
    try:
        counts = [(label_value(cell), count) for cell, count in Counter(cells).items()]
    except TypeError:
        return False
    flags = sum(count for value, count in counts if is_flag(value))
    others = sum(count for value, count in counts if value is not None) - flags
    return flags > 0 and others <= min(flags // 5, 1 + flags // 100)


def unread_texts(table: Table, read: Sequence[int], used: Sequence[int]) -> list[str]:
    """A warning of columns that may be the other half of each example, as a reply is of its prompt."""
    names = [
        table.header[i]
        for i in free_columns(table, used)
        if looks_like_text(table.columns[i]) or any(map(is_turn, as_list(table.columns[i][0]) or ()))
    ]
    if not names:
        return []
    return [
        f"The model reads only {listed(table.header[i] for i in read)}, and not {listed(names)}. If the labels depend "
        "on what is there, bring it in with text_format (--text_format), turn_columns or span_column. If not, name the "
        "column to read with text_column (--text_column)."
    ]
