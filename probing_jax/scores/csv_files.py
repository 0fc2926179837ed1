"""CSVs that are safe to open in a spreadsheet."""

from pathlib import Path

import pandas as pd

from probing_jax.support.files import replacing

_FORMULA_STARTS = ("=", "+", "-", "@")


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe. Numbers are left as they are."""
    safe = {}
    for name, column in table.select_dtypes(exclude=["number", "bool"]).items():
        risky = {v for v in column.unique() if isinstance(v, str) and v.lstrip().startswith(_FORMULA_STARTS)}
        if risky:
            safe[name] = column.mask(column.isin(risky), "'" + column.astype(str))
    text = table.assign(**safe).to_csv(index=False, lineterminator="\r\n")
    with replacing(path) as file:
        # Excel reads UTF-8 only after a byte-order mark, which other readers stumble on; plain ASCII needs none.
        file.write(text.encode("utf-8" if text.isascii() else "utf-8-sig", "replace"))
