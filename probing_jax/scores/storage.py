"""A run's records in one file, scores.npz.

The file is a NumPy archive. Its entry "index" is UTF-8 JSON with the format version and the records, in which each
array is replaced by {"array": its entry} and each list or column of texts by its position in "texts". Nothing is
pickled. Version 1 lacks `ProbeScores.ended`, and holds regression targets and predictions in float32. Before version
3, all notes are sentences. A field that a file lacks takes its default, and one that is no longer kept is skipped.
"""

import json
import os
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

import numpy as np
import pandas as pd

from probing_jax.errors import InputError
from probing_jax.scores.records import DERIVED, Evaluation, Run
from probing_jax.support.files import StrPath, replacing
from probing_jax.support.findings import Finding
from probing_jax.support.manifests import refuse_newer

FORMAT_VERSION = 3
SCORES_FILE = "scores.npz"


def save_run(run: Run, folder: Path) -> None:
    arrays: dict[str, Any] = {}
    texts: dict[tuple[object, ...], int] = {}

    def encode(value: Any, name: str) -> Any:
        if name == "columns" and isinstance(value, np.ndarray) and value.dtype.kind in "OTU":
            cells = np.where(pd.isna(value), None, value.astype(object))  # type: ignore[call-overload]
            return encode([c if isinstance(c, str | int | float | None) else str(c) for c in cells], "texts")
        if name == "texts" and value is not None:
            return texts.setdefault(tuple(value), len(texts))
        if isinstance(value, np.ndarray):
            entry = f"{len(arrays)}_{name}"
            arrays[entry] = value.astype(str) if value.dtype == object else value
            return {"array": entry}
        if isinstance(value, Finding):
            return {"kind": value.kind, "facts": dict(value.facts)}
        if is_dataclass(value):
            return {f.name: encode(getattr(value, f.name), f.name) for f in fields(value) if f.name not in DERIVED}
        if isinstance(value, Mapping):
            return [[key, encode(item, name)] for key, item in value.items()]
        if isinstance(value, Sequence) and not isinstance(value, str):
            return [encode(item, name) for item in value]
        return value

    index = {"format_version": FORMAT_VERSION, "run": encode(run, "run"), "texts": list(texts)}
    with replacing(folder / SCORES_FILE) as file:
        np.savez(file, index=np.frombuffer(json.dumps(index, default=np.generic.item).encode(), np.uint8), **arrays)


def load_run(folder: StrPath) -> Run:
    path = Path(folder).expanduser() / SCORES_FILE
    if not os.path.isfile(path):
        raise InputError(
            f"{folder} holds no {SCORES_FILE} that can be read. Give the output folder of a run that has finished."
        )
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            if archive.zip.testzip():
                raise zipfile.BadZipFile("wrong checksum")
            index = json.loads(archive["index"].tobytes())
            refuse_newer(path, index["format_version"], FORMAT_VERSION)
            run = _decode(index, archive)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the file, or copy it again.") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is truncated or damaged. Copy it again, or repeat the run with the run.flags beside it."
        ) from error
    return replace(
        run, evaluations=[replace(e, source=None, probes_in=path.parent.absolute()) for e in run.evaluations]
    )


def _decode(index: dict[str, Any], archive: Mapping[str, np.ndarray]) -> Run:
    def decode(value: Any, kind: Any) -> Any:
        """By the annotation of its field, so that a new field needs nothing here."""
        kind = get_args(kind)[0] if isinstance(kind, UnionType) else kind
        if isinstance(value, int) and kind in (Sequence[str], np.ndarray):
            return np.array(index["texts"][value], object) if kind is np.ndarray else index["texts"][value]
        if isinstance(value, list) and get_origin(kind) is Mapping:
            return {key: decode(item, get_args(kind)[1]) for key, item in value}
        if isinstance(value, list):
            return [decode(item, get_args(kind)[0]) for item in value]
        if not isinstance(value, dict):
            return value
        if "array" in value:
            return archive[value["array"]]
        if kind is Finding:
            return Finding(**value)
        kinds = {f.name: f.type for f in fields(kind)}
        record = kind(**{name: decode(item, kinds[name]) for name, item in value.items() if name in kinds})
        return _migrated(record, value["projection"], archive) if "projection" in value else record

    return decode(index["run"], Run)


def _migrated(e: Evaluation, projection: dict[str, Any] | None, archive: Mapping[str, np.ndarray]) -> Evaluation:
    """Before version 3 only its name says what a probe is, and only one place has principal components."""
    probes = {}
    for name, scores in e.probes.items():
        pooling = found[1] if (found := re.search(r"@(\w+)", name)) else "mean"
        kind = re.split("[@(]", name)[0].lower()
        probes[name] = replace(scores, kind=kind, pooling=pooling, unpooled=name.replace(f"@{pooling}", ""))
    if not projection:
        return replace(e, probes=probes)
    components = np.full((len(e.layers), len(e.rows), 2), np.nan, np.float32)
    components[e.places.index((projection["layer"], projection.get("head")))] = archive[projection["points"]["array"]]
    return replace(e, probes=probes, components=components, component_rows=np.arange(len(e.rows)))
