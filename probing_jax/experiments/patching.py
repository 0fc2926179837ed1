"""Activation patching for a study: the user's prompt pairs, and one grid per model that a resumed run keeps."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from probing_jax.activations.extraction import Extraction
from probing_jax.data.tables.columns import read_text_column
from probing_jax.data.tables.formats import read_table
from probing_jax.errors import InputError
from probing_jax.experiments.layer_choice import choose_layers
from probing_jax.models.bridge import run_patching
from probing_jax.outputs.folder import safe_name
from probing_jax.scores.records import PatchingGrid
from probing_jax.support.manifests import read_versioned, write_json
from probing_jax.train.devices import is_primary, wait_for_hosts

FORMAT_VERSION = 1
Pairs = Sequence[tuple[str, str]]


def read_pairs(path: str) -> Pairs:
    """From any table with the columns `clean` and `corrupted`."""
    table = read_table(path, ["clean", "corrupted"])
    pairs = list(zip(*(read_text_column(table, table.find(name)) for name in ("clean", "corrupted")), strict=True))
    for row, (clean, corrupted) in enumerate(pairs):
        if not clean.strip() or not corrupted.strip():
            raise InputError(f"{table.place(row)}: a pair needs both a clean and a corrupted prompt. Add or remove it.")
    return pairs


def patching_grid(model: str, pairs: Pairs, answers: Sequence[str], settings: Extraction, output: Path) -> PatchingGrid:
    """Computed by the first host alone, so that all hosts and every resume choose the same layers."""
    file = output / "patching" / f"{safe_name(model)}.json"
    try:
        if is_primary() and not file.exists():
            grid = choose_layers(model, run_patching(model, pairs, answers, settings))
            write_json(file, {"format_version": FORMAT_VERSION, **vars(grid), "grid": grid.grid.tolist()})
    finally:
        wait_for_hosts("patched")
    stored = read_versioned(file, FORMAT_VERSION)
    del stored["format_version"]
    return PatchingGrid(**{**stored, "grid": np.array(stored["grid"], np.float32)})
