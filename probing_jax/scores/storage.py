"""A run's records in one file, scores.npz.

The file is a NumPy archive. Its entry "index" is UTF-8 JSON with the format version and the records, in which each
array is replaced by {"array": its entry} and each list or column of texts by its position in "texts". Nothing is
pickled. Version 1 lacks `ProbeScores.ended`, and holds regression targets and predictions in float32. Before version
3, all notes are sentences. A field that a file lacks takes its default.
"""

import json
import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from probing_jax.errors import InputError
from probing_jax.scores import records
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
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, np.ndarray):
            entry = f"{len(arrays)}_{name}"
            arrays[entry] = value.astype(str) if value.dtype == object else value
            return {"array": entry}
        if isinstance(value, Finding):
            return {"kind": value.kind, "facts": dict(value.facts)}
        if is_dataclass(value):
            return {
                f.name: encode_field(getattr(value, f.name), f.name) for f in fields(value) if f.name not in DERIVED
            }
        if isinstance(value, Mapping):
            return [[encode(key, name), encode(item, name)] for key, item in value.items()]
        if isinstance(value, Sequence) and not isinstance(value, str):
            return [encode(item, name) for item in value]
        return value

    def encode_field(value: Any, name: str) -> Any:
        if name == "texts" and value is not None:
            return texts.setdefault(tuple(value), len(texts))
        if name == "columns":
            return [[key, encode_column(column)] for key, column in value.items()]
        if name == "settings":
            return [[key, str(setting)] for key, setting in value.items()]
        return encode(value, name)

    def encode_column(column: np.ndarray) -> Any:
        if column.dtype.kind not in "OTU":
            return encode(column, "column")
        cells = np.where(pd.isna(column), None, column.astype(object))  # type: ignore[call-overload]
        return encode_field([c if isinstance(c, str | int | float | None) else str(c) for c in cells], "texts")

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
            return _decode(index, archive)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the file, or copy it again.") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is truncated or damaged. Copy it again, or repeat the run with the run.flags beside it."
        ) from error


def _decode(index: dict[str, Any], archive: Mapping[str, np.ndarray]) -> Run:
    def build(kind: Any, stored: dict[str, Any], **decoded: Any) -> Any:
        plain = {
            name: archive[value["array"]] if isinstance(value, dict) else value
            for name, value in stored.items()
            if name not in decoded
        }
        return kind(**plain, **decoded)

    def column(stored: int | dict[str, str]) -> np.ndarray:
        return np.array(index["texts"][stored], object) if isinstance(stored, int) else archive[stored["array"]]

    def notes(stored: list[Any]) -> list[Finding | str]:
        return [note if isinstance(note, str) else Finding(**note) for note in stored]

    def evaluation(stored: dict[str, Any]) -> Evaluation:
        return build(
            Evaluation,
            stored,
            probes={name: build(records.ProbeScores, scores) for name, scores in stored["probes"]},
            texts=None if stored["texts"] is None else index["texts"][stored["texts"]],
            notes=notes(stored["notes"]),
            slots=dict(stored["slots"]),
            reading=dict(stored.get("reading", ())),
            columns={name: column(values) for name, values in stored.get("columns", ())},
            shaded=tuple(build(records.ShadedText, text) for text in stored.get("shaded", ())),
            latents=tuple(build(records.ShadedText, text) for text in stored.get("latents", ())),
            projection=stored["projection"] and build(records.Projection, stored["projection"]),
        )

    run = index["run"]
    return Run(
        evaluations=[evaluation(stored) for stored in run["evaluations"]],
        online=[records.OnlineBlock(**stored) for stored in run["online"]],
        patching=[build(records.PatchingGrid, stored, chosen=dict(stored["chosen"])) for stored in run["patching"]],
        interventions=[records.InterventionEffect(**stored) for stored in run["interventions"]],
        failures=[records.Failure(**stored) for stored in run["failures"]],
        settings=dict(run["settings"]),
        notes=notes(run["notes"]),
    )
