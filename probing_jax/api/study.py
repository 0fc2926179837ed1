"""`study`: all that the command line does, from Python."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import pandas as pd

from probing_jax.data.dataset import Dataset
from probing_jax.errors import InputError
from probing_jax.results.result import Result
from probing_jax.settings.kinds import TEXTS
from probing_jax.settings.parsing import from_flagfiles, from_keywords, read_studies
from probing_jax.settings.study import refuse_folds_with_holdout
from probing_jax.studies.distributed import speaker
from probing_jax.studies.runner import run_study
from probing_jax.support.files import StrPath
from probing_jax.support.progress import warn

_Model: TypeAlias = StrPath | Callable[..., object]  # Naming a loaded model's type would import PyTorch.
_Data: TypeAlias = StrPath | Dataset | pd.DataFrame


def study(
    models: _Model | Sequence[_Model] | Mapping[str, _Model] | None = None,
    datasets: _Data | Sequence[_Data] | Mapping[str, _Data] | None = None,
    experiment: str | Sequence[str] | None = None,
    *,
    output_dir: StrPath | None = None,
    flagfile: StrPath | Sequence[StrPath] = (),
    tokenizer: StrPath | Callable[..., object] | None = None,
    progress: bool | None = None,
    **flags: object,
) -> Result:
    """Runs experiments on models and datasets, from texts to tables.

    Args:
        models: hub names, folders, `openai:NAME` or loaded models: one, a list, or a dict that names them.
        datasets: built-in names, paths, Datasets or DataFrames: one, a list, or a dict that names them.
        experiment: any of "sweep" (the default), "transfer", "patching" and "intervene"; or "score"; or "combine".
        output_dir: a folder for the probes, tables and report. The same call resumes from it.
        flagfile: one or several, which the other arguments override.
        tokenizer: for loaded models whose own cannot be found.
        progress: whether to print progress; by default only on a terminal.
        flags: any other flag of the command line, under its own name. A list flag also takes a single value.

    Returns:
        What all experiments found. `select` picks one model or dataset.

    >>> import probing_jax
    >>> result = probing_jax.study("HuggingFaceTB/SmolLM2-135M-Instruct", "demo", layers=[0, 2], probes="mass_mean")
    >>> sorted(set(result.table.layer))
    [0, 2]
    """
    refuse_folds_with_holdout(flags.get("folds"), flags.get("holdout"))
    if not isinstance(flagfile, str | os.PathLike | list | tuple):
        raise InputError(f"flagfile must be {TEXTS.wanted}, not {flagfile!r}.")
    named = {"models": models, "datasets": datasets, "experiment": experiment, "output_dir": output_dir}
    keywords = {name: value for name, value in named.items() if value is not None} | flags
    files = flagfile if isinstance(flagfile, list | tuple) else [flagfile]
    settings = [*from_flagfiles(map(str, files)), *from_keywords(keywords)]
    shown = sys.stderr.isatty() if progress is None else progress
    result = run_study(*read_studies(settings, progress=progress, tokenizer=tokenizer), speaker(shown))
    warn(*result.warnings, *(f"{name}: {text}" for name, part in result.parts.items() for text in part.warnings))
    return result
