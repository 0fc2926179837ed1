"""Writing a file whole or not at all, and CSVs that are safe to open in a spreadsheet."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import pandas as pd

from probing_jax.files import writing_to

_FORMULA_STARTS = ("=", "+", "-", "@")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with writing_to(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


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
