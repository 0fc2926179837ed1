"""Lists and records in a table's cells, as they are or as a CSV file spells them."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

NESTED = (list, tuple, np.ndarray)

_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^\s,]+""")


def as_list(cell: object) -> list[object] | None:
    """A list, or its spelling by JSON, Python, NumPy (without commas) or a person (without quotes); else None."""
    if isinstance(cell, NESTED):
        return list(cell)
    text = cell.strip() if isinstance(cell, str) else ""
    if not (text.startswith("[") and text.endswith("]")):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_float=str, strict=False)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if text[1:].lstrip().startswith("{"):  # NumPy puts a line break between records.
            return ast.literal_eval(re.sub(r"\}\r?\n \{", "}, {", text))
        items = _ITEM.findall(text[1:-1])
        if any(item[0] in "'\"" for item in items) or all(re.fullmatch(r"None|nan|[-+.\de]+", item) for item in items):
            return [ast.literal_eval(item) if item[0] in "'\"" or item == "None" else item for item in items]
        return [item.strip() for item in text[1:-1].split(",") if item.strip()]
    return None


def follow(cell: object, path: Sequence[str]) -> object:
    """What a path of keys and list positions reaches in a cell, or None."""
    for step in path:
        if isinstance(cell, dict):
            cell = cell.get(step)
        elif re.fullmatch(r"-?\d+", step) and (items := as_list(cell)) and -len(items) <= int(step) < len(items):
            cell = items[int(step)]
        else:
            return None
    return cell
