"""How long work reports on itself."""

import sys
from collections.abc import Callable
from typing import Any

from tqdm.auto import tqdm

Say = Callable[[str], None]


def progress_bar(title: str, total: int | None, unit: str, **options: Any) -> tqdm:
    """Off a terminal it is redrawn seldom, since a log keeps every drawing."""
    seconds = 0.2 if sys.stderr.isatty() else 5
    return tqdm(desc=title, total=total, unit=unit, mininterval=seconds, **options)
