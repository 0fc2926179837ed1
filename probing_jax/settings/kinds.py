"""The types of flags. Each reads a command line's text or a Python value, and gives both one form."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from absl import flags

from probing_jax.errors import InputError

OFFICIAL, DEV = "official", "dev"
_MOST_LAYERS = 10_000
_PATH = str | os.PathLike


class Kind(NamedTuple):
    """Attributes:
    usage, parser: how a value is written on the command line, and what reads it.
    wanted, take: what Python may pass, and what brings it to the parser's form or raises a TypeError. What has no
        such form, as a loaded model has none, stays as it is.
    """

    usage: str
    parser: flags.ArgumentParser
    wanted: str
    take: Callable[[Any], object]


class _ChoiceParser(flags.EnumParser):
    def __init__(self, names: Iterable[str]) -> None:
        super().__init__(names)
        self.syntactic_help = f"one of {', '.join(self.enum_values)}"


def choice(*names: str) -> Kind:
    def take(value: object) -> str:
        if _only(value, str) not in names:
            raise TypeError
        return str(value)

    return Kind("|".join(names), _ChoiceParser(names), f"one of {', '.join(names)}", take)


def numbers(name: str, items: Iterable[str]) -> list[float]:
    try:
        return [float(item) for item in items]
    except ValueError:
        raise InputError(f"--{name} takes numbers with commas between them, not {','.join(items)!r}.") from None


def layer_numbers(name: str, text: str | None) -> list[int]:
    """From numbers and inclusive ranges, as in "0,4-8,-1"."""
    layers: list[int] = []
    for part in () if text is None else text.split(","):
        match = re.fullmatch(r"\s*(?:(-?\d{1,9})|(\d{1,9})\s*-\s*(\d{1,9}))\s*", part)
        first, last = (int(match[1] or match[2]), int(match[1] or match[3])) if match else (1, 0)
        if not 0 <= last - first < _MOST_LAYERS:
            raise InputError(f"--{name} has {part!r}, which is no layer or rising range. Write, say, 0,4-8,-1.")
        layers += range(first, last + 1)
    return layers


def _only(value: Any, kind: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, kind):
        raise TypeError
    return value


def _text(value: object) -> str:
    return os.fspath(_only(value, _PATH))


def _name(value: object) -> str:
    """A column or a class may be called by a number or a truth value."""
    return str(value if isinstance(value, bool) else _only(value, str | Real | np.bool_))


def _number(value: object) -> str:
    return str(_only(value, str | Real))


def _switch(value: object) -> bool:
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise TypeError
    return bool(value)


def _object(value: object) -> object:
    return os.fspath(value) if isinstance(value, _PATH) else value


def _several(take: Callable[[Any], object]) -> Callable[[Any], tuple]:
    """One value counts as a list of one."""
    return lambda value: tuple(
        map(take, value if isinstance(value, Iterable) and not isinstance(value, str) else [value])
    )


def _sources(value: object) -> tuple | dict:
    """Tables and some models can be iterated, so only a list is taken for several."""
    if isinstance(value, Mapping):
        return {_text(name): _object(source) for name, source in value.items()}
    return tuple(map(_object, value if isinstance(value, list | tuple) else [value]))


def _joined(value: object) -> str:
    return ",".join(_several(_name)(value))


def _layers(value: object) -> str:
    return value if isinstance(value, str) else ",".join(_several(lambda each: str(_only(each, Integral)))(value))


def _folds(value: object) -> int | str | np.ndarray:
    if isinstance(value, str) and value in (OFFICIAL, DEV):
        return value
    return np.asarray(value) if np.ndim(value) else int(_only(value, Integral))  # type: ignore[arg-type]


class _FoldsParser(flags.ArgumentParser):
    syntactic_help = "a whole number, official or dev"

    def parse(self, argument: str) -> int | str:
        return argument if argument in (OFFICIAL, DEV) else _WHOLE.parse(argument)


def _json(value: object) -> str:
    return json.dumps(dict(value)) if isinstance(value, Mapping) else _only(value, str)


_AS_IS: flags.ArgumentParser[str] = flags.ArgumentParser()
_COMMAS, _WHOLE = flags.ListParser(), flags.IntegerParser()

TEXT = Kind("TEXT", _AS_IS, "a string or a path", _text)
NAME = Kind("TEXT", _AS_IS, "a string or a number", _name)
JOINED = Kind("TEXT", _AS_IS, "a string or a number, or a list of them", _joined)
DATA = Kind("TEXT", _AS_IS, "a path, or the data itself", _object)
LAYERS = Kind("TEXT", _AS_IS, 'block numbers, or a string such as "0,4-8,-1"', _layers)
JSON = Kind("TEXT", _AS_IS, "a string, or a dict of plain values", _json)
TEXTS = Kind("LIST", _COMMAS, "a string or a path, or a list of them", _several(_text))
NAMES = Kind("LIST", _COMMAS, "a string or a number, or a list of them", _several(_name))
NUMBERS = Kind("LIST", _COMMAS, "a number or a list of numbers", _several(_number))
CHOICES = Kind("LIST", _COMMAS, "one choice or a list of them", _several(lambda each: each))
SOURCES = Kind("LIST", _COMMAS, "one source, a list of them, or a dict that names them", _sources)
INTEGER = Kind("INTEGER", _WHOLE, "a whole number", lambda value: int(_only(value, Integral)))
FOLDS = Kind(
    "INTEGER|official|dev", _FoldsParser(), 'a whole number, "official", "dev", or an id for each example', _folds
)
NUMBER = Kind("NUMBER", flags.FloatParser(), "a number", lambda value: float(_only(value, Real)))
SWITCH = Kind("", flags.BooleanParser(), "True or False", _switch)
