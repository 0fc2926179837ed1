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
from probing_jax.cli.relevance import unused_flags
from probing_jax.errors import InputError
from probing_jax.experiments.forecast import Needs
from probing_jax.models.ranks import is_rank_zero
from probing_jax.outputs.folder import OutputFolder
from probing_jax.outputs.writing import write_output
from probing_jax.report.summary import closing_table
from probing_jax.scores.combining import with_earlier
from probing_jax.scores.csv_files import write_csv
from probing_jax.scores.records import Run
from probing_jax.scores.storage import SCORES_FILE, load_run
from probing_jax.support.files import cache_root, write_atomically
from probing_jax.support.manifests import digest
from probing_jax.train.devices import is_primary, join_hosts

_PREDICTIONS_FILE = "predictions.csv"


def say(line: str) -> None:
    if is_primary() and is_rank_zero():
        print(line, flush=True)


def start_jax(f: FlagValues) -> None:
    if f.distributed or f.coordinator:
        join_hosts(f.coordinator, f.processes, f.process_id)
    elif f.processes is not None or f.process_id is not None:
        raise InputError("--processes and --process_id need --coordinator=HOST:PORT, the address of process 0.")
    if cache_root(f.cache_dir).is_file():
        raise InputError(f"The cache must be a folder, but {cache_root(f.cache_dir)} is a file. Change --cache_dir.")
    if f.dry_run or jax.config.values["jax_compilation_cache_dir"]:
        return
    compiled = cache_root(f.cache_dir) / "compiled"
    with suppress(OSError):  # A read-only cache can still serve its activations.
        compiled.mkdir(parents=True, exist_ok=True)
        if os.access(compiled, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(compiled))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


class Command:
    """One set of flags and its output folder. Making it checks the input, and does no long work."""

    def __init__(self, f: FlagValues, path: Path | None) -> None:
        self.flags, self.settings = f, identity(f)
        for warning in unused_flags(f):
            say(warning)
        if path is not None:
            OutputFolder(path).check(self.settings)
        self.job = jobs.make_job(f, say)
        self.fingerprints = self.job.fingerprints()
        self.folder = OutputFolder(path or _default_folder(f, self.settings, self.fingerprints))

    def run(self, needs: Needs) -> None:
        """A dry run only adds to `needs`."""
        folder = self.folder
        if self.flags.dry_run:
            folder.check(self.settings)
            say("\n".join([*self.job.forecast(needs), f"Output folder: {folder.path}"]))
        elif not is_rank_zero():  # The other ranks of torchrun only help to extract.
            with tempfile.TemporaryDirectory() as scratch:
                self.job.extract(Path(scratch))
        else:
            finished = folder.finished
            with folder.claimed(self.settings, self.fingerprints):
                if finished:
                    say(f"{folder.path} already holds this run, finished. Nothing was overwritten.")
                else:
                    self._work(folder.path)

    def _work(self, path: Path) -> None:
        if is_primary():
            write_atomically(path / "run.flags", as_flagfile(self.flags).encode())
        self.job.extract(path)
        found = self.job.compute(path)
        if not is_primary():
            return
        if isinstance(found, Run):
            shown = {name: ",".join(v) if isinstance(v, list) else str(v) for name, v in self.settings.items()}
            found = replace(found, settings={**found.settings, **shown})
            if self.job.incomplete and (path / SCORES_FILE).exists():
                found = with_earlier(found, load_run(path))
            write_output(found, path)
            say(f"\n{closing_table(found)}")
        else:
            write_csv(found, path / _PREDICTIONS_FILE)
        if not self.job.incomplete:
            self.folder.finish()


def close(f: FlagValues, folder: Path, needs: Needs, status: int) -> None:
    if status and is_primary():
        print("Some of the work was skipped, as said above. The same command tries it again.", file=sys.stderr)
    if f.dry_run and needs.probes + len(needs.downloads):
        say(f"\n{needs}")
    elif not f.dry_run:
        scored = f.experiment == ["score"]
        say(f"Scores: {folder / _PREDICTIONS_FILE}" if scored else f"Report: {folder / 'report.html'}")


def _default_folder(f: FlagValues, settings: Mapping[str, Any], fingerprints: Mapping[str, Any]) -> Path:
    """The first folder of this command's that is not finished, so that it resumes or else starts afresh."""
    name = f"{'-'.join(f.experiment)}-{digest(settings)[:6]}"
    paths = (Path("outputs") / (f"{name}-{count}" if count > 1 else name) for count in itertools.count(1))

    def open_to_us(path: Path) -> bool:
        folders = [OutputFolder(path), *(OutputFolder(path / Path(also).stem) for also in f.also)]
        return not all(folder.finished for folder in folders) and folders[0].agrees(fingerprints)

    return next(filter(open_to_us, paths))
