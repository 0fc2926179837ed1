"""Activation patching: the user's prompt pairs, and one grid per model that a resumed run keeps."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from probing_jax.activations.extraction import Extraction
from probing_jax.backend.devices import is_primary, wait_for_hosts
from probing_jax.data.loading import load_text_columns
from probing_jax.errors import InputError
from probing_jax.models.interventions import DEFAULT_PAIR
from probing_jax.models.model import Model
from probing_jax.results.folder import safe_name
from probing_jax.scores.records import PatchingGrid
from probing_jax.settings.stages import InterventionSettings
from probing_jax.studies.experiments.layer_choice import choose_layers
from probing_jax.support.manifests import read_versioned, write_json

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
    pairs = list(zip(*load_text_columns(source, _COLUMNS), strict=True))
    for number, (clean, corrupted) in enumerate(pairs, 1):
        if not clean.strip() or not corrupted.strip():
            raise InputError(
                f"Pair {number} of patch_pairs needs both a clean and a corrupted prompt. Add or remove it."
            )
    return pairs


def patching_grid(
    name: str,
    model: Model,
    pairs: Pairs,
    settings: InterventionSettings,
    extraction: Extraction,
    cache_dir: str | None,
    output: Path | None,
) -> PatchingGrid:
    """With an output folder the first host alone computes it, so that all hosts and every resume choose alike."""

    def compute() -> PatchingGrid:
        return choose_layers(name, model.patch(pairs, settings.answer_texts, extraction, cache_dir))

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
