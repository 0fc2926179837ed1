"""CSVs that are safe to open in a spreadsheet."""

from pathlib import Path
from typing import Any

import pandas as pd

from probing_jax.support.files import replacing

_FORMULA_STARTS = ("=", "+", "-", "@")


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Text that a spreadsheet would run as a formula, in a cell or the header, gets a leading apostrophe."""
    safe = table.rename(columns=_escaped)
    for i, (_, column) in enumerate(table.items()):
        if column.dtype.kind not in "biuf" and any(_escaped(value) is not value for value in column.unique()):
            safe.isetitem(i, [_escaped(value) for value in column])
    text = safe.to_csv(index=False, lineterminator="\r\n")
    with replacing(path) as file:
        # Excel reads UTF-8 only after a byte-order mark, which other readers stumble on; plain ASCII needs none.
        file.write(text.encode("utf-8" if text.isascii() else "utf-8-sig", "replace"))


def _escaped(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS) else value
