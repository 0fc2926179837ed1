"""A run's records in one file, scores.npz, and several such files combined into one run.

The file is a NumPy archive. Its entry "index" is UTF-8 JSON with the format version and the records, in which each
array is replaced by {"array": its entry} and each list of texts by its position in "texts". Nothing is pickled.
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

from probing_jax.errors import InputError
from probing_jax.files import replacing
from probing_jax.results import records
from probing_jax.results.records import Evaluation, Run

FORMAT_VERSION = 1
SCORES_FILE = "scores.npz"


def save_run(run: Run, folder: Path) -> None:
    arrays: dict[str, Any] = {}
    texts: dict[tuple[str, ...], int] = {}

    def encode(value: Any, name: str) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, np.ndarray):
            entry = f"{len(arrays)}_{name}"
            arrays[entry] = value.astype(str) if value.dtype == object else value
            return {"array": entry}
        if is_dataclass(value):
            return {f.name: encode_field(getattr(value, f.name), f.name) for f in fields(value)}
        if isinstance(value, Mapping):
            return [[encode(key, name), encode(item, name)] for key, item in value.items()]
        if isinstance(value, Sequence) and not isinstance(value, str):
            return [encode(item, name) for item in value]
        return value

    def encode_field(value: Any, name: str) -> Any:
        if name == "texts" and value is not None:
            return texts.setdefault(tuple(value), len(texts))
        if name == "settings":
            return [[key, str(setting)] for key, setting in value.items()]
        return encode(value, name)

    index = {"format_version": FORMAT_VERSION, "run": encode(run, "run"), "texts": list(texts)}
    with replacing(folder / SCORES_FILE) as file:
        np.savez(file, index=np.frombuffer(json.dumps(index).encode(), np.uint8), **arrays)


def load_run(folder: str | os.PathLike[str]) -> Run:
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
            if index["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"{path} has format version {index['format_version']}, and this probing_jax reads up to "
                    f"{FORMAT_VERSION}. Upgrade probing_jax."
                )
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

    def evaluation(stored: dict[str, Any]) -> Evaluation:
        return build(
            Evaluation,
            stored,
            probes={name: build(records.ProbeScores, scores) for name, scores in stored["probes"]},
            texts=None if stored["texts"] is None else index["texts"][stored["texts"]],
            slots=dict(stored["slots"]),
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
        notes=run["notes"],
    )


def load_runs(folders: Sequence[str | os.PathLike[str]]) -> Run:
    """The runs in these output folders as one. A result that two of them hold would count twice, and is refused."""
    if not folders:
        raise InputError("Give at least one output folder.")
    runs = [load_run(folder) for folder in folders]
    owners: dict[str, int] = {}
    for position, run in enumerate(runs):
        for content in _contents(run):
            if (owner := owners.setdefault(content, position)) != position:
                raise InputError(
                    f"{folders[owner]} and {folders[position]} both hold {content}. Leave one of them out."
                )
    values: dict[str, dict[str, None]] = {}
    for run in runs:
        for name, value in run.settings.items():
            values.setdefault(name, {})[str(value)] = None
    notes = [note for run in runs for note in run.notes]
    if len(values.get("recipe", ())) > 1:
        notes.append(f"The combined runs used different recipes: {', '.join(values['recipe'])}.")
    return Run(
        evaluations=[e for run in runs for e in run.evaluations],
        online=[block for run in runs for block in run.online],
        patching=_distinct([grid for run in runs for grid in run.patching]),
        interventions=[effect for run in runs for effect in run.interventions],
        failures=list(dict.fromkeys(failure for run in runs for failure in run.failures)),
        settings={name: " | ".join(seen) for name, seen in values.items()},
        notes=list(dict.fromkeys(notes)),
    )


def _contents(run: Run) -> list[str]:
    return [
        *(f"the {e.experiment} of {e.model} trained on {e.train} and scored on {e.eval}" for e in run.evaluations),
        *(f"the online code of {block.model} on {block.train}" for block in run.online),
        *(f"the intervention in {effect.model} from {effect.train}" for effect in run.interventions),
    ]


def _distinct(grids: list[records.PatchingGrid]) -> list[records.PatchingGrid]:
    """Runs that choose layers by patching each hold the model's grid, which no test counts."""
    return list({(grid.model, tuple(grid.tokens), grid.grid.round(2).tobytes()): grid for grid in grids}.values())
