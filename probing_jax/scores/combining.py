"""Several runs as one, and a part of one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from probing_jax.errors import InputError
from probing_jax.scores.records import RECORDS, VARIANTS, Evaluation, Run, group_by
from probing_jax.scores.storage import load_run
from probing_jax.support.files import StrPath
from probing_jax.support.findings import Finding
from probing_jax.support.phrases import listing

NAMELESS = "data"  # What examples are called that come without a name.


def joined(runs: Iterable[Run]) -> Run:
    """All their records, each once. A setting on which they differ lists its values."""
    runs = list(runs)
    records: dict[str, Any] = {kind: [each for run in runs for each in getattr(run, kind)] for kind in RECORDS}
    for kind in ("failures", "notes"):
        records[kind] = list(dict.fromkeys(each for run in runs for each in getattr(run, kind)))
    settings = group_by(dict.fromkeys(item for run in runs for item in run.settings.items()), lambda item: item[0])
    return Run(**records, settings={name: " | ".join(value for _, value in items) for name, items in settings.items()})


def load_runs(folders: Sequence[StrPath]) -> Run:
    """The runs in these output folders as one. A result that two of them hold would count twice, and is refused."""
    if not folders:
        raise InputError("Give at least one output folder.")
    runs = _told_apart([load_run(folder) for folder in folders], folders)
    for name in VARIANTS:
        runs = _with_variant(runs, name)
    owners: dict[str, int] = {}
    for position, run in enumerate(runs):
        for content in _contents(run):
            if (owner := owners.setdefault(content, position)) != position:
                raise InputError(
                    f"{folders[owner]} and {folders[position]} both hold {content}. Leave one of them out. If their "
                    "examples differ, give each sweep a name; if their activations do, name those: sweep({'a': x}, y)."
                )
    if len(recipes := dict.fromkeys(run.recipe for run in runs if run.real)) > 1:
        runs.append(Run(notes=[Finding("recipes_differ", {"recipes": list(recipes)})]))
    whole = joined(runs)
    # Runs that choose layers by patching each hold the model's grid, which no test counts.
    grids = {(grid.model, tuple(grid.tokens), grid.grid.round(2).tobytes()): grid for grid in whole.patching}
    return replace(whole, patching=list(grids.values()))


def with_earlier(run: Run, earlier: Run) -> Run:
    """Keeps what an earlier attempt found and this one, having skipped a model or dataset, did not."""
    missing: dict[str, Any] = {}
    for kind in RECORDS:
        have = set(map(_origin, getattr(run, kind)))
        missing[kind] = [record for record in getattr(earlier, kind) if _origin(record) not in have]
    return joined([run, Run(**missing)])


def narrowed(run: Run, wanted: Mapping[str, str | None]) -> Run:
    """The records whose fields have the wanted values, and those without such a field."""
    for name, value in wanted.items():
        if value is None:
            continue
        if value not in (known := dict.fromkeys(getattr(e, name) for e in run.real)):
            found = listing(filter(None, known), 30) or "none to tell apart"
            raise InputError(f"There is no {name} {value!r} in this result. It has {found}.")
        kept: dict[str, Any] = {
            kind: [record for record in getattr(run, kind) if getattr(record, name, value) == value] for kind in RECORDS
        }
        run = replace(run, **kept)
    return run


def _origin(record: object) -> tuple[str, ...]:
    return tuple(getattr(record, name, "") for name in ("experiment", "model", "train", "eval", *VARIANTS))


def _contents(run: Run) -> list[str]:
    return [
        *(f"the {e.experiment} of {e.title} trained on {e.train} and scored on {e.eval}" for e in run.evaluations),
        *(f"the online code of {block.title} on {block.train}" for block in run.online),
        *(f"the intervention in {effect.model} from {effect.train}" for effect in run.interventions),
    ]


def _with_variant(runs: list[Run], name: str) -> list[Run]:
    """Where the runs read one model at different sites, poolings or revisions (`name`), every record says at which."""
    read = [
        {e.model: e.reading.get(name, run.settings.get(f"--{name}", "")) for e in run.real if not getattr(e, name)}
        for run in runs
    ]
    every = {(e.model, getattr(e, name) or read[i][e.model]) for i, run in enumerate(runs) for e in run.real}
    found = {(model, value) for model, value in every if value}  # An older folder may not say.
    if len(found) == len({model for model, _ in found}):
        return runs

    def named(records: Sequence[Any], values: dict[str, str]) -> list[Any]:
        return [each if getattr(each, name) else replace(each, **{name: values[each.model]}) for each in records]

    return [
        replace(run, evaluations=named(run.evaluations, values), online=named(run.online, values))
        for run, values in zip(runs, read, strict=True)
    ]


def _told_apart(runs: list[Run], folders: Sequence[StrPath]) -> list[Run]:
    """Where "data" stands for different examples, each set is named after the first folder that holds it."""
    own = {i: e for i, run in enumerate(runs) for e in run.real if e.eval == NAMELESS}
    first = {i: next(j for j, other in own.items() if _agree(e, other)) for i, e in own.items()}
    if len(set(first.values())) < 2:
        return runs
    return [_renamed(run, f"{NAMELESS} ({folders[first[i]]})") if i in own else run for i, run in enumerate(runs)]


def _agree(a: Evaluation, b: Evaluation) -> bool:
    """On the rows that both scored."""
    _, ours, theirs = np.intersect1d(a.rows, b.rows, return_indices=True)
    texts = not (a.texts and b.texts) or all(a.texts[i] == b.texts[j] for i, j in zip(ours, theirs, strict=True))
    return texts and np.array_equal(a.labels[ours], b.labels[theirs], equal_nan=True)


def _renamed(run: Run, name: str) -> Run:
    def rename(record: Any) -> Any:
        return replace(record, **{role: name for role in ("train", "eval") if getattr(record, role, "") == NAMELESS})

    records: dict[str, Any] = {kind: list(map(rename, getattr(run, kind))) for kind in RECORDS}
    return replace(run, **records)
