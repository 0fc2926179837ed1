"""An output folder's life: claimed by one run, resumed by the same settings, and never overwritten once finished."""

import errno
import os
import platform
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock

from probing_jax.backend.devices import is_primary, wait_for_hosts
from probing_jax.errors import InputError
from probing_jax.results.checkpoints import PLAN_FILE, Checkpoints
from probing_jax.results.migrations import comparable_with_older_folder
from probing_jax.results.result import Result
from probing_jax.scores.combining import with_earlier
from probing_jax.scores.records import Failure
from probing_jax.scores.storage import SCORES_FILE, load_run
from probing_jax.support.files import StrPath, writing_to
from probing_jax.support.findings import Finding
from probing_jax.support.manifests import differences, digest, read_versioned, require_same, write_json
from probing_jax.support.progress import warn
from probing_jax.train.plan import Plan

FORMAT_VERSION = 3  # The same fields as 1 and 2, whose runs had other default probes, controls and folds.
RUN_FILE = "run.json"
_LOCK_FILE = ".lock"
_MADE = ("*.csv", "*.html", "*.jsonl", "*.npz", "*/*/layer_*")
_PACKAGES = ("probing-jax", "jax", "flax", "optax", "numpy", "scipy", "torch", "transformers")

Identity = Mapping[str, object]


@dataclass(frozen=True)
class Work:
    """What is left to do once a study's input has been checked.

    Attributes:
        run: does it, and keeps in the folder, if there is one, whatever a resumed run needs.
        fingerprints: of the content of the inputs. One that an earlier attempt lacked may be added.
        forecast: lines for a dry run. It adds the bytes that the run needs to the counter.
        warnings, failures: those that are known already.
        read: runs the models into the cache, which the other ranks of torchrun help with.
    """

    run: Callable[["OutputFolder | None"], Result]
    fingerprints: Callable[[], Identity]
    forecast: Callable[[Counter[str]], Iterable[str]] = lambda _: ["The input is sound."]
    warnings: Sequence[Finding | str] = ()
    failures: Sequence[Failure] = ()
    read: Callable[["OutputFolder | None"], object] = lambda _: None


class OutputFolder:
    def __init__(self, path: StrPath, settings: Identity) -> None:
        self.path, self._settings = Path(path).expanduser(), settings

    @property
    def finished(self) -> bool:
        """A run from which a checkpoint or a table was deleted is not, so that the same command makes it again."""
        made = self._record.get("finished")
        return made is not None and all((self.path / name).exists() for name in made)

    def checkpoints(
        self, plan: Plan, model: str, purpose: str = "probes", variant: Mapping[str, str] | None = None
    ) -> Checkpoints:
        """`variant` has the site, pooling or revision, where the run has several."""
        name = safe_name(plan.experiment, model, plan.train.name, *(variant or {}).values())
        return Checkpoints(self.path / purpose / name)

    def agrees(self, fingerprints: Identity) -> bool:
        return not differences(*self._comparable("fingerprints", fingerprints))

    def check(self, fingerprints: Identity) -> None:
        """Refuses a folder that holds anything but a run with these settings and inputs."""
        with writing_to(self.path):
            nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
            if not self.finished and not (nearest.is_dir() and os.access(nearest, os.W_OK)):
                raise PermissionError(errno.EACCES, f"{nearest} is read-only, or not a folder")
            held = [file.name for file in self.path.iterdir()] if self.path.exists() else []
        if self._record:
            require_same(*self._comparable("settings", self._settings), self.path)
            require_same(*self._comparable("fingerprints", fingerprints), self.path)
        elif visible := [name for name in held if not name.startswith(".")]:
            raise InputError(
                f"{self.path} already holds files ({visible[0]}, ...) that no run of ours wrote. Nothing was "
                "overwritten. Give a new or empty folder (--output_dir)."
            )

    def fill(self, fingerprints: Identity, run: Callable[["OutputFolder"], Result]) -> Result:
        """Claims the folder, runs, and writes the result. Only the first host writes."""
        self.check(fingerprints)
        older = self._is_older
        if older and self._holds_all_fits:  # Only a table or the report is missing.
            result = self.stored_result()
            if is_primary():
                result._write(self.path)
            return result
        wait_for_hosts("checked the folder")
        with ExitStack() as stack:
            if is_primary():
                self._lock(stack)
                known = {} if older else self._record.get("fingerprints", {})
                if older:
                    self._discard_fits()
                    warn(f"{self.path} holds an unfinished run of an earlier release, so all layers are fitted again.")
                self._note(
                    format_version=FORMAT_VERSION,
                    settings=self._settings,
                    fingerprints={**known, **fingerprints},
                    versions=_versions(),
                    finished=None,
                )
            wait_for_hosts("claimed the folder")
            result = replace(run(self), folder=self.path)
            if is_primary():
                if not result.complete and (self.path / SCORES_FILE).exists():
                    result = replace(result, _run=with_earlier(result._run, load_run(self.path)))
                result._write(self.path)
            if is_primary() and result.complete:
                made = (path for pattern in _MADE for path in self.path.glob(pattern))
                self._note(finished=sorted(path.relative_to(self.path).as_posix() for path in made))
        wait_for_hosts("finished the folder")
        return result

    def stored_result(self) -> Result:
        """That of a finished folder."""
        if self._is_older:
            warn(
                f"{self.path} holds a finished run of an earlier release, which is returned as it was fitted then. "
                "Choose another folder (--output_dir) to run with today's defaults."
            )
        return Result(load_run(self.path), folder=self.path)

    def keep_fits_of(self, groups: str) -> None:
        """Discards what was fitted under other groups, as when a model that failed before now shows further copies."""
        if self._record and is_primary() and self._record.get("groups") != groups:
            if "groups" in self._record:
                self._discard_fits()
            self._note(groups=groups)
        wait_for_hosts("compared the groups")

    def _discard_fits(self) -> None:
        with writing_to(self.path):
            for plan in self.path.glob(f"*/*/{PLAN_FILE}"):
                shutil.rmtree(plan.parent)

    @property
    def _holds_all_fits(self) -> bool:
        made = self._record.get("finished") or ()
        fits = [name for name in made if not name.endswith((".csv", ".html"))]
        return bool(fits) and all((self.path / name).exists() for name in fits)

    @property
    def _is_older(self) -> bool:
        return self._record.get("format_version", FORMAT_VERSION) < FORMAT_VERSION

    @property
    def _record(self) -> dict[str, Any]:
        """What run.json says; nothing for a folder that no run has claimed."""
        file = self.path / RUN_FILE
        return read_versioned(file, FORMAT_VERSION) if file.exists() else {}

    def _note(self, **fields: object) -> None:
        write_json(self.path / RUN_FILE, self._record | fields)

    def _comparable(self, field: str, asked: Identity) -> tuple[Identity, Identity]:
        """What the folder records and what is asked. An earlier attempt may lack some fingerprints."""
        stored = self._record.get(field, {})
        if self._is_older:
            stored, asked = comparable_with_older_folder(stored), comparable_with_older_folder(asked)
        if field == "settings":
            return stored, asked
        shared = [name for name in asked if name in stored]
        return {name: stored[name] for name in shared}, {name: asked[name] for name in shared}

    def _lock(self, stack: ExitStack) -> None:
        with writing_to(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(filelock.FileLock(self.path / _LOCK_FILE, timeout=0))
            except filelock.Timeout:
                raise InputError(
                    f"Another run is writing to {self.path}. Wait for it, or choose another folder (--output_dir)."
                ) from None


def safe_name(*parts: str) -> str:
    """One readable path component. Users' names cannot steer it, and the hash keeps similar ones apart."""
    words = (re.sub(r"[^A-Za-z0-9]+", "-", Path(part).name).strip("-")[:40] for part in parts)
    return "_".join([*words, digest(parts)[:6]])


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
