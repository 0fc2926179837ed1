"""Several runs as one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from probing_jax.errors import InputError
from probing_jax.scores import records
from probing_jax.scores.records import FINDINGS, Run
from probing_jax.scores.storage import load_run
from probing_jax.support.files import StrPath


def load_runs(folders: Sequence[StrPath]) -> Run:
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


def with_earlier(run: Run, earlier: Run) -> Run:
    """Keeps what an earlier attempt found and this one, having skipped a model or dataset, did not."""
    merged: dict[str, Any] = {}
    for kind in FINDINGS:
        records = getattr(run, kind)
        have = set(map(_origin, records))
        merged[kind] = [*records, *(record for record in getattr(earlier, kind) if _origin(record) not in have)]
    return replace(run, **merged)


def _origin(record: Any) -> tuple[str, ...]:
    return tuple(getattr(record, name, "") for name in ("experiment", "model", "train", "eval"))


def _contents(run: Run) -> list[str]:
    return [
        *(f"the {e.experiment} of {e.model} trained on {e.train} and scored on {e.eval}" for e in run.evaluations),
        *(f"the online code of {block.model} on {block.train}" for block in run.online),
        *(f"the intervention in {effect.model} from {effect.train}" for effect in run.interventions),
    ]


def _distinct(grids: list[records.PatchingGrid]) -> list[records.PatchingGrid]:
    """Runs that choose layers by patching each hold the model's grid, which no test counts."""
    return list({(grid.model, tuple(grid.tokens), grid.grid.round(2).tobytes()): grid for grid in grids}.values())
