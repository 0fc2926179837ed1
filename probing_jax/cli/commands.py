"""What the command line does once its flags are read: check the input, claim a folder, run, and write."""

import itertools
import os
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
from absl.flags import FlagValues

from probing_jax.cli import jobs
from probing_jax.cli.parsing import as_flagfile, identity
from probing_jax.experiments.folder import OutputFolder
from probing_jax.files import write_text
from probing_jax.report.output import write_output
from probing_jax.report.summary import closing_table
from probing_jax.results.files import write_csv
from probing_jax.results.records import Run
from probing_jax.store import is_rank_zero
from probing_jax.store.cache import cache_root
from probing_jax.store.files import digest
from probing_jax.train.devices import is_primary, join_hosts

SCORES_FILE = "predictions.csv"


def say(line: str) -> None:
    if is_primary() and is_rank_zero():
        print(line, flush=True)


def start_jax(f: FlagValues) -> None:
    if f.distributed or f.coordinator:
        join_hosts(f.coordinator, f.processes, f.process_id)
    if f.dry_run or jax.config.values["jax_compilation_cache_dir"]:
        return
    compiled = cache_root(f.cache_dir) / "compiled"
    with suppress(OSError):  # A read-only cache can still serve its activations.
        compiled.mkdir(parents=True, exist_ok=True)
        if os.access(compiled, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(compiled))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def run(f: FlagValues, path: Path | None) -> tuple[int, Path]:
    """Returns the exit status and the output folder."""
    settings = identity(f)
    if path is not None and is_rank_zero():
        OutputFolder(path).check(settings)
    job = jobs.make_job(f, say)
    fingerprints = job.fingerprints()
    folder = OutputFolder(path or _default_folder(f, settings, fingerprints))
    if f.dry_run:
        say("\n".join([*job.forecast(), f"Output folder: {folder.path}"]))
        return int(job.incomplete), folder.path
    if not is_rank_zero():  # The other ranks of torchrun only help to extract.
        with tempfile.TemporaryDirectory() as scratch:
            job.extract(Path(scratch))
        return 0, folder.path

    finished = folder.finished
    with folder.claimed(settings, fingerprints):
        if finished:
            say(f"{folder.path} already holds this run, finished. Nothing was overwritten.")
            return 0, folder.path
        if is_primary():
            write_text(folder.path / "run.flags", as_flagfile(f))
        job.extract(folder.path)
        found = job.compute(folder.path)
        if not is_primary():
            return int(job.incomplete), folder.path
        if isinstance(found, Run):
            shown = {name: ",".join(v) if isinstance(v, list) else str(v) for name, v in settings.items()}
            found = replace(found, settings={**found.settings, **shown})
            write_output(found, folder.path)
            say(f"\n{closing_table(found)}")
        else:
            write_csv(found, folder.path / SCORES_FILE)
        if not job.incomplete:
            with suppress(FileNotFoundError):  # Left by an earlier attempt, whose failures are now made good.
                (folder.path / "failures.csv").unlink()
        folder.note(finished=not job.incomplete)
    return int(job.incomplete), folder.path


def close(f: FlagValues, folder: Path, status: int) -> None:
    if status and is_primary():
        print("Some of the work was skipped, as said above. The same command tries it again.", file=sys.stderr)
    if not f.dry_run:
        scored = f.experiment == ["score"]
        say(f"Scores: {folder / SCORES_FILE}" if scored else f"Report: {folder / 'report.html'}")


def _default_folder(f: FlagValues, settings: Mapping[str, Any], fingerprints: Mapping[str, Any]) -> Path:
    """The first folder of this command's that is not finished, so that it resumes or else starts afresh."""
    name = f"{'-'.join(f.experiment)}-{digest(settings)[:6]}"
    paths = (Path("outputs") / (f"{name}-{count}" if count > 1 else name) for count in itertools.count(1))

    def open_to_us(path: Path) -> bool:
        folders = [OutputFolder(path), *(OutputFolder(path / Path(also).stem) for also in f.also)]
        return not all(folder.finished for folder in folders) and folders[0].agrees(fingerprints)

    return next(filter(open_to_us, paths))
