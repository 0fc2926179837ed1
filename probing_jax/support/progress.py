"""How work reports on itself."""

import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from tqdm.auto import tqdm

from probing_jax.errors import ProbingWarning

Say = Callable[[str], None]
_Read = TypeVar("_Read")
_PACKAGE = Path(__file__).parents[1]


def progress_bar(title: str, total: int | None, unit: str, **options: Any) -> tqdm:
    """Off a terminal it is redrawn seldom, since a log keeps every drawing."""
    seconds = 0.2 if sys.stderr.isatty() else 5
    return tqdm(desc=title, total=total, unit=unit, mininterval=seconds, **options)


def warn(*sentences: str) -> None:
    """Each is a warning from the user's own line, so that Python does not take another call's for a repeat."""
    files = (Path(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(sys._getframe()))
    level = next((level for level, file in enumerate(files, 1) if _PACKAGE not in file.parents), 1)
    for sentence in dict.fromkeys(sentences):
        warnings.warn(sentence, ProbingWarning, stacklevel=level)


def read_quietly(read: Callable[..., _Read], *arguments: object, **options: object) -> _Read:
    """Holds back what a reader lists under `warnings`, since the result will warn of that."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        data = read(*arguments, **options)
    warn(*(text for each in caught or () if (text := str(each.message)) not in getattr(data, "warnings", ())))
    return data
