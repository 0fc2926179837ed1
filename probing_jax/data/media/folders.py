"""A folder of images or clips, with a folder for each class, optionally under train/ and test/."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from probing_jax.data.media.decoding import SUFFIXES
from probing_jax.data.media.in_memory import MediaFile
from probing_jax.data.readers.split_column import PARTS
from probing_jax.data.readers.table import Table, name_key
from probing_jax.errors import InputError
from probing_jax.support.phrases import listed

_LEFT_BY_SYSTEMS = ("thumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r")  # And all that starts with a dot.


def read_folder(source: object, task: str | None) -> Table | None:
    """A row for each file, with its "file", "label", "split" and "folder". None for any other source."""
    if not isinstance(source, str | os.PathLike) or not (root := Path(source).expanduser()).is_dir():
        return None
    found = [PurePosixPath(path.relative_to(root).as_posix()) for path in _walk(root, frozenset())]
    files = [path for path in found if path.suffix.lower() in SUFFIXES]
    others = [str(path) for path in found if path.suffix.lower() not in SUFFIXES]
    if len(files) <= len(others) and len({path.parent for path in files}) < 2:  # Tables, and perhaps a logo.
        return None
    columns: dict[str, list] = {"file": [MediaFile(root.absolute() / path) for path in files]}
    columns["folder"] = [str(path.parent) for path in files]
    folders = _below_common([path.parent.parts for path in files])
    if parts := _parts(root, folders):
        columns["split"] = [parts[each[0]] for each in folders]
        folders = _below_parts(folders)
    spellings: dict[str, str] = {}  # train/Cat and test/cat are one class, as they are in a table.
    names = [unicodedata.normalize("NFC", each[0]) if each else "" for each in folders]
    labels = [spellings.setdefault(name.strip().casefold(), name) or None for name in names]
    classes = sorted({label for label in labels if label}, key=_numbers_by_value)
    table = Table(root.resolve().name, [], [], range(1, len(files) + 1), "file", folder=str(root))
    if len(classes) > 1 and task == "regression":
        columns["label"] = labels
    elif len(classes) > 1:
        codes = {label: code for code, label in enumerate(classes)}
        columns["label"] = [codes.get(label or "") for label in labels]
        table.class_names["label"] = classes
    if others:
        table.notes.append(f"Passed over as neither image nor clip: {listed(others, 3)}.")
    return table.with_columns(columns)


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """In the order of their names. Links are followed, but not in a circle."""
    if (real := folder.resolve()) in above:
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from None
    for entry in entries:
        if entry.name.startswith(".") or entry.name.lower() in _LEFT_BY_SYSTEMS:
            continue
        yield from _walk(Path(entry), above | {real}) if entry.is_dir() else [Path(entry)]


def _below_common(folders: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Without the outer folders that hold everything, as an unpacked archive has them."""
    while folders[0] and all(each[:1] == folders[0][:1] for each in folders):
        folders = [each[1:] for each in folders]
    return folders


def _parts(root: Path, folders: list[tuple[str, ...]]) -> dict[str, str]:
    """The part of a split that each outer folder is, if they are parts. One called train may be a class of vehicles."""
    outer = {"".join(each[:1]): name_key("".join(each[:1])) for each in folders}
    nested = {each[0] for each in folders if each[1:]}
    parts = {name: PARTS[key] for name, key in outer.items() if key in PARTS}
    # Two such as seg_train and seg_test are parts too, but train_station alone is not.
    worded = {name: PARTS[word] for name in nested for word in outer[name].split("_") if word in PARTS}
    if len(set((worded | parts).values())) > 1:
        parts = worded | parts
    strays = sorted(name or "." for name in outer if name not in parts)
    if strays and nested & parts.keys():
        raise InputError(
            f"{root} holds the parts of a split, and also images or clips in {listed(strays)}. Move those away, or "
            "into train, dev or test; or name one part's folder."
        )
    return {} if strays else parts


def _below_parts(folders: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Without the parts, nor a folder that holds all of each, as in train/train/cat or train/images/cat."""
    depth, count = 1, len({each[0] for each in folders})
    while len({each[: depth + 1] for each in folders}) == count and any(each[depth + 1 :] for each in folders):
        depth += 1
    return [each[depth:] for each in folders]


def _numbers_by_value(name: str) -> tuple[float, str]:
    return int(name) if name.isdecimal() else float("inf"), name
