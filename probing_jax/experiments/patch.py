"""Activation patching: the user's prompt pairs, and one grid per model that a resumed run keeps."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from probing_jax.data.tables.columns import read_text_column
from probing_jax.data.tables.formats import read_table
from probing_jax.errors import InputError
from probing_jax.experiments.layer_choice import choose_layers
from probing_jax.flags.study import Study
from probing_jax.models.interventions import DEFAULT_PAIR
from probing_jax.models.protocol import Model
from probing_jax.outputs.folder import safe_name
from probing_jax.scores.records import PatchingGrid
from probing_jax.support.manifests import read_versioned, write_json
from probing_jax.train.devices import is_primary, wait_for_hosts

FORMAT_VERSION = 1
_COLUMNS = ["clean", "corrupted"]
Pairs = Sequence[tuple[str, str]]


def read_pairs(source: object) -> Pairs:
    """From any table with the columns `clean` and `corrupted`, or from a list of such pairs."""
    if source is None:
        return [DEFAULT_PAIR]
    if isinstance(source, list | tuple):
        if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in source):
            raise InputError("patch_pairs must be a table, or a list of (clean, corrupted) prompts.")
        source = pd.DataFrame(source, columns=_COLUMNS)
    table = read_table(source, _COLUMNS)
    pairs = list(zip(*(read_text_column(table, table.find(name)) for name in _COLUMNS), strict=True))
    for row, (clean, corrupted) in enumerate(pairs):
        if not clean.strip() or not corrupted.strip():
            raise InputError(f"{table.place(row)}: a pair needs both a clean and a corrupted prompt. Add or remove it.")
    return pairs


def patching_grid(name: str, model: Model, pairs: Pairs, study: Study, output: Path | None) -> PatchingGrid:
    """With an output folder the first host alone computes it, so that all hosts and every resume choose alike."""

    def compute() -> PatchingGrid:
        return choose_layers(name, model.patch(pairs, study.answer_texts, study.extraction))

    if output is None:
        return compute()
    file = output / "patching" / f"{safe_name(name)}.json"
    try:
        if is_primary() and not file.exists():
            grid = compute()
            write_json(file, {"format_version": FORMAT_VERSION, **vars(grid), "grid": grid.grid.tolist()})
    finally:
        wait_for_hosts("patched")
    stored = read_versioned(file, FORMAT_VERSION)
    del stored["format_version"]
    return PatchingGrid(**{**stored, "grid": np.array(stored["grid"], np.float32)})
