"""Telling apart the datasets of several runs where they had no names."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from probing_jax.scores.records import FINDINGS, Evaluation, Run
from probing_jax.support.files import StrPath

_NAMELESS = "data"


def told_apart(runs: Sequence[Run], folders: Sequence[StrPath]) -> list[Run]:
    """Where "data" stands for different examples, each set is named after the first folder that holds it."""
    own = {i: e for i, run in enumerate(runs) for e in run.real if e.eval == _NAMELESS}
    first = {i: next(j for j, other in own.items() if _agree(e, other)) for i, e in own.items()}
    if len(set(first.values())) < 2:
        return list(runs)
    return [_renamed(run, f"{_NAMELESS} ({folders[first[i]]})") if i in own else run for i, run in enumerate(runs)]


def _agree(a: Evaluation, b: Evaluation) -> bool:
    """On the rows that both scored."""
    _, ours, theirs = np.intersect1d(a.rows, b.rows, return_indices=True)
    texts = not (a.texts and b.texts) or all(a.texts[i] == b.texts[j] for i, j in zip(ours, theirs, strict=True))
    return texts and np.array_equal(a.labels[ours], b.labels[theirs], equal_nan=True)


def _renamed(run: Run, name: str) -> Run:
    def rename(record: Any) -> Any:
        return replace(record, **{role: name for role in ("train", "eval") if getattr(record, role, "") == _NAMELESS})

    records: dict[str, Any] = {kind: list(map(rename, getattr(run, kind))) for kind in FINDINGS}
    return replace(run, **records)
