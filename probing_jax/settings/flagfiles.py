"""Reads flagfiles as people write them, and writes flags so that they read back exactly. Standard library only.

A line holds one flag: `--name`, `--name=value` or `--name value`. Comments start with `#` or `//`. A value in single
quotes is literal, and one in double quotes takes JSON's escapes, such as `\\n`. `~/` is the home folder.
"""

import csv
import io
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from probing_jax.data.limits import MAX_NESTING
from probing_jax.data.user_files import decode, read_bytes
from probing_jax.errors import InputError
from probing_jax.support.phrases import suggest

_MAX_BYTES = 4 * 2**20
_MAX_FLAGS = 10_000
_COMMAND_LINE = "the command line"

_FLAG = re.compile(r"--?(?P<name>[A-Za-z?][\w.-]*)(?:(?P<equals>\s*=)|(?=\s|$))(?P<rest>.*)", re.DOTALL)
_QUOTED = re.compile(r"""\s*(?:"(?P<escaped>(?:[^"\\]|\\.)*)"|'([^']*)'|\u201c([^\u201d]*)\u201d|\u2018(.*)\u2019)""")
_COMMENT = re.compile(r"\s(#+|//)(\s|$)|(\s\s|\t)(#|//)")
_NEXT_FLAG = re.compile(r"\s--[A-Za-z]")
_HOME = re.compile(r"^~$|(?:^|(?<=,)|(?<=, ))~(?=/)")
_PLAIN = re.compile(r"[\w./:,+@-]*", re.ASCII)


@dataclass(frozen=True)
class Argument:
    """One flag. `value` is None where none was given; `origin` is "FILE, line N" or "the command line"."""

    name: str
    value: str | None
    origin: str

    @property
    def text(self) -> str:
        """The flag as one element of argv."""
        return f"--{self.name}" if self.value is None else f"--{self.name}={self.value}"


def expand(argv: Sequence[str]) -> list[Argument]:
    """The flags of `argv` (without the program's name) in order, with each --flagfile replaced by its content."""
    arguments = []
    for count, argument in enumerate(_include(_parse_argv(argv), ())):
        if count == _MAX_FLAGS:
            raise InputError(f"{argument.origin}: the flagfiles hold more than the limit of {_MAX_FLAGS:,} flags.")
        if argument.name != "flagfile":
            arguments.append(argument)
    return arguments


def format_flag(name: str, value: object) -> str:
    """A flagfile line from which `expand` reads `value` back. A list is written as absl's list flags read it."""
    if isinstance(value, bool):
        text = str(value).lower()
    elif isinstance(value, list | tuple):
        row = io.StringIO()
        csv.writer(row).writerow(value)
        text = row.getvalue().removesuffix("\r\n")
    else:
        text = str(value)
    if _PLAIN.fullmatch(text):
        return f"--{name}={text}"
    # An escaped tilde is not taken for the home folder.
    quoted = json.dumps(text, ensure_ascii=not text.isprintable()).replace("~", "\\u007e")
    return f"--{name}={quoted}"


def shipped_folder() -> Path:
    """Where the flagfiles that come with the package lie: inside it once installed, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def _include(arguments: Iterable[Argument], parents: tuple[Path, ...]) -> Iterator[Argument]:
    for argument in arguments:
        yield argument
        if argument.name != "flagfile":
            continue
        path = _find(argument, parents)
        if any(path.samefile(parent) for parent in parents):
            chain = " -> ".join(map(str, [*parents, path]))
            raise InputError(f"{argument.origin}: a flagfile includes itself ({chain}). Rename it or remove the line.")
        if len(parents) == MAX_NESTING:
            raise InputError(f"{argument.origin}: flagfiles are nested deeper than the limit of {MAX_NESTING}.")
        yield from _include(_parse_file(path), (*parents, path))


def _find(argument: Argument, parents: tuple[Path, ...]) -> Path:
    if not argument.value:
        raise InputError(f"{argument.origin}: --flagfile needs the name of a file.")
    folders = [Path(), *(parent.parent for parent in parents[-1:]), shipped_folder()]
    for folder in folders:
        if os.path.exists(folder / argument.value) and not (folder / argument.value).is_dir():
            return folder / argument.value
    known = [path.name for folder in folders for path in folder.glob("*.flags")]
    shipped = ", ".join(sorted(path.name for path in shipped_folder().glob("*.flags")))
    raise InputError(
        f"{argument.origin}: there is no flagfile {argument.value!r} in the working folder, "
        f"{f'beside {parents[-1]}, ' if parents else ''}or among the shipped ones ({shipped})."
        f"{suggest(argument.value, known)}"
    )


def _parse_argv(argv: Sequence[str]) -> Iterator[Argument]:
    taken = False
    for word, following in itertools.zip_longest(argv, argv[1:]):
        if taken:
            taken = False
            continue
        match = _FLAG.fullmatch(word)
        if not match or (match["rest"] and not match["equals"]):
            hint = f"--flagfile={word}" if word.endswith(".flags") else "--name=value, with commas in a list"
            raise InputError(f"{_COMMAND_LINE}: {word!r} is left over, and belongs to no flag. Write {hint}.")
        taken = not match["equals"] and following is not None and not _FLAG.fullmatch(following)
        value = following if taken else match["rest"] if match["equals"] else None
        yield Argument(match["name"], value and _expand_home(value), _COMMAND_LINE)


def _parse_file(path: Path) -> Iterator[Argument]:
    text, _ = decode(read_bytes(path, _MAX_BYTES), str(path))
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        line = line.strip().lstrip("\ufeff")
        if line and not line.startswith(("#", "//")):
            yield _parse_line(line, f"{path}, line {number}")


def _parse_line(line: str, origin: str) -> Argument:
    # A command pasted from a shell has a backslash after each flag.
    match = _FLAG.fullmatch(line.removesuffix(" \\"))
    if not match:
        raise InputError(
            f"{origin}: {line[:80]!r} is not a flag. Write --name=value, with two plain hyphens and on one line, "
            "or start the line with # to make it a comment."
        )
    name, rest = match["name"], match["rest"]
    quoted = _QUOTED.match(rest)
    tail = rest[quoted.end() :] if quoted else rest
    tail = re.sub(r"^\s*(#|//).*", "", tail) if quoted else _COMMENT.split(tail, maxsplit=1)[0]
    if _NEXT_FLAG.search(tail):
        raise InputError(f"{origin}: there are two flags on this line. Give each its own, or put the value in quotes.")
    if re.search(r"\s#", tail):
        raise InputError(
            f"{origin}: this # could start a comment or belong to the value of --{name}. "
            "Put a space after it for a comment, or the value in quotes."
        )
    tail = tail.strip()
    if (quoted and tail) or tail.startswith(('"', "'", "\u201c", "\u2018")):
        raise InputError(f"{origin}: the quotes must enclose the whole value of --{name}, on one line.")
    if quoted:
        return Argument(name, _unquote(quoted, origin), origin)
    return Argument(name, _expand_home(tail) if tail or match["equals"] else None, origin)


def _unquote(quoted: re.Match[str], origin: str) -> str:
    if quoted["escaped"] is None:
        return _expand_home(quoted[quoted.lastindex or 0])
    home = json.dumps(os.path.expanduser("~"))[1:-1]
    escaped = _HOME.sub(lambda _: home, quoted["escaped"])
    try:
        return json.loads(f'"{escaped}"', strict=False)
    except ValueError:
        raise InputError(
            f"{origin}: in double quotes a backslash starts an escape such as \\n. "
            "Double it, or use single quotes, which keep every character as it is."
        ) from None


def _expand_home(value: str) -> str:
    return _HOME.sub(lambda _: os.path.expanduser("~"), value)
