"""Opens any kind of table: a file, known by its content and name, or an object in memory."""

import itertools
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from probing_jax.data.media.in_memory import column_with_files, hugging_face_columns, record_with_files
from probing_jax.data.readers.conll import is_conll, read_conll
from probing_jax.data.readers.delimited import read_delimited
from probing_jax.data.readers.json_files import from_records, read_json
from probing_jax.data.readers.options import ColumnOptions
from probing_jax.data.readers.table import Table
from probing_jax.data.readers.workbooks import read_workbook
from probing_jax.data.user_files import check_size, decode, read_bytes
from probing_jax.errors import InputError
from probing_jax.support.files import StrPath

_FORMATS = "CSV, TSV, JSON, JSON Lines, Parquet, CoNLL or Excel (.xlsx)"
Source: TypeAlias = StrPath | pd.DataFrame | Mapping[str, Iterable[object]] | Iterable[object]

_NO_TABLE = rb"\s*<(!doctype|html|\?xml)|version https://git-lfs|\xd0\xcf\x11\xe0"
_NO_OPTIONS = ColumnOptions()
_BATCH_ROWS = 128
_PICKLES = (".pkl", ".pickle", ".pt", ".pth", ".joblib")


def read_table(source: Source, options: ColumnOptions = _NO_OPTIONS, lines: bool = False) -> Table:
    """Reads a path, a DataFrame, a Hugging Face dataset, a dict of columns or a list of records.

    The names in `options` help to find the header. Without any, and with `lines`, each line of a .txt file is a text.
    """
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        refuse_pickle(path, _FORMATS)
        table = parse_table(str(path), read_bytes(path), options, lines and not options.names)
        table.folder = str(path.parent)
    else:
        table = _from_object(source)
    if not len(table) or not table.header:
        raise InputError(f"{table.name} has no rows of data.")
    return table.with_paths(options.names)


def refuse_pickle(path: Path, formats: str) -> None:
    if path.suffix.lower() in _PICKLES:
        raise InputError(f"{path} is a pickle, which can run code and is never opened. Save it as {formats}.")


def parse_table(name: str, data: bytes, options: ColumnOptions = _NO_OPTIONS, lines: bool = False) -> Table:
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    if data.startswith(b"PAR1") or suffix == ".parquet":
        return _read_parquet(name, data)
    if data.startswith(b"PK\x03\x04"):
        return read_workbook(name, data, options.names, options.sheet)
    if re.match(_NO_TABLE, data[:200], re.IGNORECASE):
        raise InputError(
            f"{name} is a web page, a Git LFS pointer, or an old or locked workbook. Save the data as {_FORMATS}."
        )
    text, encoding = decode(data, name)
    if lines and suffix == ".txt" and not is_conll(suffix, text):
        texts = re.split(r"\r\n|\r|\n", text.rstrip("\r\n"))
        table = Table(name, ["text"], [texts], range(1, len(texts) + 1))
    elif suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', text[:200]):
        table = read_json(name, text, lines=suffix != ".json")
    elif is_conll(suffix, text):
        table = read_conll(name, suffix, text, options)
    else:
        table = read_delimited(name, text, options.names)
    if encoding == "cp1252":
        table.notes.append("The file is not UTF-8, so it was read as Windows-1252.")
    return table


def _from_columns(name: str, columns: Sequence[tuple[Any, Sequence[Any]]]) -> Table:
    lengths = {len(cells) for _, cells in columns}
    if len(lengths) > 1:
        raise InputError(f"The columns of {name} differ in length: {sorted(lengths)}.")
    table = Table(name, [], [], range(max(lengths, default=0)), "row")
    for key, given in columns:
        cells = column_with_files(given, name)
        if isinstance(next((cell for cell in cells if cell is not None), None), dict):
            nested = from_records(name, [{key: cell or {}} for cell in cells], table.lines, "row")
            table.header += nested.header
            table.columns += nested.columns
        else:
            table.header.append(str(key))
            table.columns.append(cells)
    return table


def _from_object(source: Any) -> Table:
    if isinstance(source, pd.DataFrame):
        frame = source.reset_index(allow_duplicates=True) if all(source.index.names) else source
        return _from_columns("the DataFrame", [(key, cells.tolist()) for key, cells in frame.items()])
    if hasattr(source, "features") and hasattr(source, "num_rows"):
        table = _from_columns("the dataset", hugging_face_columns(source))
        kinds = {key: getattr(kind, "feature", kind) for key, kind in source.features.items()}  # A list has its items'.
        table.class_names = {key: kind.names for key, kind in kinds.items() if hasattr(kind, "names")}
        return table
    if isinstance(source, Mapping) and all(map(pd.api.types.is_list_like, source.values())):
        return _from_columns("the dict", [(key, list(cells)) for key, cells in source.items()])
    if isinstance(source, list | tuple | pd.Series | np.ndarray):
        records = [record_with_files(record, f"Item {i} of the list") for i, record in enumerate(source)]
        return from_records("the list", records, range(len(source)), "item")
    raise InputError(
        f"Cannot read a {type(source).__name__}. Pass a built-in name, a path, a DataFrame or a Hugging Face dataset."
    )


def _read_parquet(name: str, data: bytes) -> Table:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        check_size(f"{name}, unpacked,", 8 * file.metadata.num_rows * file.metadata.num_columns)
        groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
        check_size(f"{name}, unpacked,", sum(group.total_byte_size for group in groups))
        # That size counts a repeated value once, so the real one is measured before any rows are kept.
        for size in itertools.accumulate(batch.nbytes for batch in file.iter_batches(_BATCH_ROWS)):
            check_size(f"{name}, unpacked,", size)
        content = file.read()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{name} is not a readable Parquet file ({error}). Check that it is complete.") from None
    columns = zip(content.column_names, content.columns, strict=True)
    table = _from_columns(name, [(key, cells.to_pylist()) for key, cells in columns])
    # Hugging Face keeps the names of coded classes in the file's metadata.
    features = json.loads((content.schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    kinds = {key: kind.get("feature", kind) for key, kind in features.items() if isinstance(kind, dict)}
    table.class_names = {key: kind["names"] for key, kind in kinds.items() if "names" in kind}
    return table
