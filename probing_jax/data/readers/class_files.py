"""A file for each class."""

from collections.abc import Sequence
from pathlib import Path

from probing_jax.data.readers.formats import read_table
from probing_jax.data.readers.inputs import text_column
from probing_jax.data.readers.options import ColumnOptions
from probing_jax.data.readers.table import Table, stacked
from probing_jax.errors import InputError
from probing_jax.support.files import StrPath


def read_class_files(files: Sequence[StrPath], options: ColumnOptions) -> Table:
    """One table, whose column "label" gives each row's file. The files' formats and columns may differ."""
    if clash := [option for option in ("label_columns", "pair_columns", "choice_column") if option in options.given]:
        raise InputError(f"class_files (--class_files) and {clash[0]} (--{clash[0]}) both give the labels. Remove one.")
    paths = [Path(file).expanduser().absolute() for file in files]
    stems = [Path(path.name.removesuffix(".gz")).stem for path in paths]
    classes = stems if len(set(stems)) == len(paths) else [path.parent.name for path in paths]
    if not len(set(classes)) == len(paths) > 1:
        raise InputError(f"class_files (--class_files) takes two or more files with different names, not {stems}.")
    tables = []
    for code, file in enumerate(files):
        table = read_table(file, options, lines=True)
        if not (options.text_column or options.text_format or options.turn_columns):
            column = text_column(table, None, table.find_all(options.span_column, "span_column"))
            table = table.with_columns({"text": table.columns[column]}, without=[column])
        tables.append(table.with_columns({"label": [code] * len(table)}))
    table = stacked(" vs ".join(classes), tables)
    table.class_names["label"] = classes
    return table
