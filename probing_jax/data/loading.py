"""The ways in: labelled datasets, texts without labels, and what loading would download."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import UnionType
from typing import Any

import numpy as np

from probing_jax.data.builtin.catalog import BUILT_IN, FILES, BuiltIn
from probing_jax.data.builtin.downloads import PublishedFile, fetch, find, folders
from probing_jax.data.cleaning import RawData, to_dataset, to_texts
from probing_jax.data.dataset import Dataset
from probing_jax.data.identities import find_groups
from probing_jax.data.label_values import Label
from probing_jax.data.media.folders import read_folder
from probing_jax.data.readers.class_files import read_class_files
from probing_jax.data.readers.columns import read_text_column
from probing_jax.data.readers.formats import Source, read_table
from probing_jax.data.readers.group_column import find_row_groups
from probing_jax.data.readers.options import ColumnOptions
from probing_jax.data.readers.parts import read_parts
from probing_jax.data.readers.rows import read_rows
from probing_jax.data.readers.table import name_key
from probing_jax.data.targets import Targets, as_targets
from probing_jax.data.texts import flatten
from probing_jax.errors import InputError
from probing_jax.support.files import StrPath
from probing_jax.support.phrases import suggest

_GROUPS = ":groups"


def load_dataset(
    source: Source | None = None,
    *,
    text_column: str | None = None,
    label_columns: str | Sequence[str] | None = None,
    group_column: str | None = None,
    span_column: str | Sequence[str] | None = None,
    second_span_column: str | Sequence[str] | None = None,
    turn_columns: Sequence[str] | None = None,
    text_format: str | None = None,
    pair_columns: Sequence[str] | None = None,
    choice_column: str | None = None,
    file_column: str | None = None,
    class_files: Sequence[StrPath] | None = None,
    split_column: str | None = None,
    task: str | None = None,
    positive: Label | None = None,
    sheet: str | None = None,
    trim: bool = False,
    deduplicate: bool = False,
    identity_groups: bool = False,
    lexicon: StrPath | None = None,
    data_dir: StrPath | None = None,
    cache_dir: StrPath | None = None,
) -> Dataset:
    """Reads labelled texts, conversations, words, images or clips. Its `notes` say what was taken and left out.

    Nothing is balanced. Whatever weakens a result is warned of, and kept in its `warnings`.

    Args:
        source: a built-in name, a file, a DataFrame or a Hugging Face dataset. A name or path followed by ":groups"
            sets `identity_groups`. CoNLL files, and lists of tokens and tags, give an example for each word. A
            publisher's split may come as {"train": "a.csv", "test": "b.csv"}, or as a folder of files so named.
            Images and clips come as a folder with a folder for each class, by `file_column`, or in memory: a column
            or a list of PIL images, of (samples, rate), or Hugging Face's.
        text_column, label_columns: needed only where they are not obvious.
        group_column: rows with the same value in it share a fold. By default a column "group"; "none" for no column.
        span_column: the example is a part of its text. A column holds that part, or "start,end" columns its offsets.
        second_span_column: the same for a second part, whose vector follows the first's. For words it is "head".
        turn_columns: the turns of a conversation, by the user and the assistant in turn.
        text_format: makes each text from columns, as in "Q: {question} A: {answer}".
        pair_columns: the negative and the positive member of a contrast pair. In `text_format` each is {text}.
        choice_column: a list of choices, each of which is an example, positive if the row's answer names it.
        file_column: each example is the file that this column names, by a path that counts from the table's folder.
        class_files: in place of `source`, a file for each class, which is named after it. The negative one is first.
        split_column: the publisher's split, as train, dev and test, or as yes and no under a name like is_test.
        task: "binary", "multilabel", "multiclass" or "regression", where the labels do not show it; or "tree".
        positive: the positive class.
        sheet: the sheet of a workbook that has several.
        trim: remove the whitespace around each text. Built-in datasets are always trimmed.
        deduplicate: keep only the first copy of a text, and none of a text with conflicting labels.
        identity_groups: label each text with the identity groups that it is about, in place of its own labels.
        lexicon: a file of groups and their terms, in place of the shipped one.
        data_dir: where the files of built-in datasets lie. Missing ones are downloaded into it, or into
            `cache_dir` if it is read-only or not given.

    >>> import probing_jax
    >>> table = {"review": ["Lovely", "Dull", "Fine", "Awful"], "stars": [4.5, 2.0, 3.5, 0.5], "film": [1, 1, 2, 2]}
    >>> data = probing_jax.load_dataset(table, label_columns="stars", group_column="film")
    >>> data.task, data.labels.tolist(), data.groups.tolist()
    ('regression', [4.5, 2.0, 3.5, 0.5], [0, 0, 1, 1])
    >>> tagged = [{"tokens": ["Cats", "purr"], "tags": ["N", "V"]}, {"tokens": ["Feed", "cats"], "tags": ["V", "N"]}]
    >>> probing_jax.load_dataset(tagged).shown
    ['⟦Cats⟧ purr', 'Cats ⟦purr⟧', '⟦Feed⟧ cats', 'Feed ⟦cats⟧']
    """
    switches = {"trim": trim, "deduplicate": deduplicate, "identity_groups": identity_groups}
    _require(int | np.bool_ | None, "True or False", **switches)
    _require(str | os.PathLike | None, "a path", lexicon=lexicon, data_dir=data_dir, cache_dir=cache_dir)
    options = ColumnOptions.of(
        sheet=sheet,
        text_column=text_column,
        text_format=text_format,
        group_column=group_column,
        split_column=split_column,
        label_columns=label_columns,
        span_column=span_column,
        second_span_column=second_span_column,
        turn_columns=turn_columns,
        pair_columns=pair_columns,
        choice_column=choice_column,
        file_column=file_column,
    )
    source, suffixed = _parse_source(source, class_files)
    identity_groups = identity_groups or suffixed
    if built_in := _built_in(source):
        others = [option for option, value in {"task": task, "positive": positive}.items() if value is not None]
        name, rows = _read_built_in(str(source), options.given + others, data_dir, cache_dir)
        trim, deduplicate = True, deduplicate or built_in.deduplicate
    else:
        name, rows = _read_own(source, class_files, options, task, positive, labelled=not identity_groups)
        if options.group_column is None and not rows.token_ids:
            find_row_groups(name, rows)
    if identity_groups and rows.files:
        raise InputError(f"Identity groups are found in texts, but {name} holds files.")
    if rows.targets is not None and options.pair_columns:
        rows.targets = as_targets(rows.targets, task, positive=positive)
    labelled_by_groups = built_in and (rows.targets is None or rows.targets.task == "multilabel")
    if identity_groups and not labelled_by_groups:
        name, rows.targets = name + _GROUPS, rows.identities
    if rows.targets is None and (built_in or identity_groups):
        rows.targets = _from_lexicon(name, rows, lexicon, built_in)
    return to_dataset(name, rows, task, trim=trim, deduplicate=deduplicate)


def load_texts(
    source: Source | None = None,
    *,
    class_files: Sequence[StrPath] | None = None,
    trim: bool = False,
    data_dir: StrPath | None = None,
    cache_dir: StrPath | None = None,
    **columns: object,
) -> Dataset:
    """Reads any source that `load_dataset` takes, a list, or a .txt file with a text a line, and asks for no labels.

    Only built-in datasets, class files and pairs have any. `columns` are options of `load_dataset`, as `text_column`.
    """
    options = ColumnOptions.of(**columns)
    source, _ = _parse_source(source, class_files)
    if _built_in(source):
        refused = [option for option in options.given if option not in ("text_column", "sheet", "group_column")]
        name, rows = _read_built_in(str(source), refused, data_dir, cache_dir)
    else:
        name, rows = _read_own(source, class_files, options, labelled=bool(class_files))
        if options.group_column is None and not rows.token_ids:
            with suppress(InputError):  # A group that may be an attribute ties nothing together here.
                find_row_groups(name, rows)
    return to_texts(name, rows, trim=trim or bool(_built_in(source)))


def load_text_columns(source: Source, names: Sequence[str]) -> list[list[str]]:
    """The named columns of any table, as texts, with "" for an empty cell."""
    table = read_table(source, ColumnOptions(label_columns=names))
    return [read_text_column(table, table.find(name)) for name in names]


def is_built_in(source: Source) -> bool:
    """Whether a source names a built-in dataset, and so takes no column options. An unknown name is refused."""
    return isinstance(source, str) and _built_in(_parse_source(source)[0]) is not None


def missing_files(
    source: Source, *, data_dir: StrPath | None = None, cache_dir: StrPath | None = None
) -> list[PublishedFile]:
    """What loading would download (`url`, and `size` in bytes where known), or ask for `by_hand`. Uses no network."""
    source, _ = _parse_source(source)
    files = FILES.get(str(source), []) if _built_in(source) else []
    return [file for file in files if find(file, folders(data_dir, cache_dir)) is None]


def _require(kind: type | UnionType, what: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, kind):
            raise InputError(f"{name} (--{name}) takes {what}, not {value!r:.80}.")


def _parse_source(source: Source | None, files: Sequence[StrPath] | None = None) -> tuple[Any, bool]:
    """The source without ":groups", a built-in name in our spelling, and whether that suffix was there."""
    _require(list | tuple | None, "a list of files", class_files=files)
    if (source is None) == (not files):
        raise InputError("Give either a source (--datasets) or class_files (--class_files), a file for each class.")
    if not isinstance(source, str):
        return source, False
    base = source.removesuffix(_GROUPS)
    for name in BUILT_IN:
        if name.replace("_", "") == name_key(base).replace("_", ""):
            return name, base != source
    if "://" in base:
        raise InputError(f"{source} is an address. Download the file, and pass its path.")
    if not os.path.exists(os.path.expanduser(base)) and not Path(base).suffix:
        names = [*BUILT_IN, *(name + _GROUPS for name in BUILT_IN if ":" in base)]
        raise InputError(
            f"There is no dataset or file called {source!r}.{suggest(base, names)} "
            f"The built-in datasets are {', '.join(BUILT_IN)}."
        )
    return base, base != source


def _built_in(source: Source) -> BuiltIn | None:
    return BUILT_IN.get(source) if isinstance(source, str) else None


def _read_own(
    source: Source,
    files: Sequence[StrPath] | None,
    options: ColumnOptions,
    task: str | None = None,
    positive: Label | None = None,
    labelled: bool = False,
) -> tuple[str, RawData]:
    if files:
        table = read_class_files(files, options)
        return table.name, read_rows(table, replace(options, label_columns=["label"]), task, positive, labelled)
    if not options.file_column and (folder := read_folder(source, task)):
        return folder.name, read_rows(folder, options, task, positive, labelled="label" in folder.header)
    if parts := read_parts(source, options, lines=not labelled):
        return parts.name, read_rows(parts, options, task, positive, labelled)
    table = read_table(source, options, lines=not labelled)
    name = Path(source).name if isinstance(source, str | os.PathLike) else "data"
    return name, read_rows(table, options, task, positive, labelled)


def _read_built_in(
    name: str, refused: Sequence[str], data_dir: StrPath | None, cache_dir: StrPath | None
) -> tuple[str, RawData]:
    if refused:
        raise InputError(f"{refused[0]} (--{refused[0]}) is for your own files, but {name!r} is built in. Remove it.")
    fetched = [fetch(file, folders(data_dir, cache_dir)) for file in FILES.get(name, [])]
    rows = BUILT_IN[name].read(*(path for path, _ in fetched))
    rows.notes[:0] = [note for _, notes in fetched for note in notes]
    return name, rows


def _from_lexicon(name: str, rows: RawData, lexicon: StrPath | None, built_in: BuiltIn | None) -> Targets:
    names = built_in.lexicon_groups if built_in and lexicon is None else None
    targets = find_groups(list(map(flatten, rows.texts)) if rows.mentions is None else rows.mentions, lexicon, names)
    if not targets.values.any():
        raise InputError(f"No text in {name} names a group of the lexicon. Give your own with lexicon (--lexicon).")
    where = "the texts" if rows.mentions is None else "the annotated targets"
    rows.notes.append(f"Labels come from the words of {lexicon or 'the shipped lexicon'} in {where}.")
    return targets
