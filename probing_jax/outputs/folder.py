"""An output folder's life: claimed by one run, resumed by the same settings, and never overwritten once finished."""

import errno
import os
import platform
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock

from probing_jax.errors import InputError
from probing_jax.support.files import writing_to
from probing_jax.support.manifests import differences, digest, read_versioned, require_same, write_json
from probing_jax.train.devices import is_primary, wait_for_hosts

FORMAT_VERSION = 2  # The same fields as 1, whose runs finish with the first release's default probes.
RUN_FILE = "run.json"
_LOCK_FILE = ".lock"
_PACKAGES = ("probing-jax", "jax", "flax", "optax", "orbax-checkpoint", "numpy", "scipy", "torch", "transformers")


class OutputFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser()

    @property
    def record(self) -> dict[str, Any]:
        """What run.json says; nothing for a folder that no run has claimed."""
        file = self.path / RUN_FILE
        return read_versioned(file, FORMAT_VERSION) if file.exists() else {}

    @property
    def begun_in(self) -> int:
        """The format of the release that began the run, which a resumed folder keeps."""
        return self.record.get("format_version", FORMAT_VERSION)

    @property
    def finished(self) -> bool:
        """A run from which a checkpoint or a table was deleted is not, so that the same command makes it again."""
        made = self.record.get("finished")
        return made is not None and all((self.path / name).exists() for name in made)

    def finish(self) -> None:
        made = (path for pattern in ("*.csv", "*.html", "*.npz", "*/*/layer_*") for path in self.path.glob(pattern))
        self.note(finished=sorted(path.relative_to(self.path).as_posix() for path in made))

    def check(self, settings: Mapping[str, Any]) -> None:
        """Refuses a folder that holds anything but a run with these settings."""
        with writing_to(self.path):
            nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
            if not self.finished and not (nearest.is_dir() and os.access(nearest, os.W_OK)):
                raise PermissionError(errno.EACCES, f"{nearest} is read-only, or not a folder")
            held = [file.name for file in self.path.iterdir()] if self.path.exists() else []
        if record := self.record:
            require_same(record["settings"], settings, self.path)
        elif visible := [name for name in held if not name.startswith(".")]:
            raise InputError(
                f"{self.path} already holds files ({visible[0]}, ...) that no run of ours wrote. Nothing was "
                "overwritten. Give a new or empty folder (--output_dir)."
            )

    def agrees(self, fingerprints: Mapping[str, Any]) -> bool:
        return not differences(*self._comparable(fingerprints))

    @contextmanager
    def claimed(self, settings: Mapping[str, Any], fingerprints: Mapping[str, Any]) -> Iterator[None]:
        """`fingerprints` stand for the content of the inputs. One that was missing before may be added."""
        self.check(settings)
        require_same(*self._comparable(fingerprints), self.path)
        wait_for_hosts("checked the folder")
        with ExitStack() as stack:
            if is_primary() and not self.finished:
                with writing_to(self.path):
                    self.path.mkdir(parents=True, exist_ok=True)
                    self._lock(stack)
                known = {**self.record.get("fingerprints", {}), **fingerprints}
                self.note(format_version=self.begun_in, settings=settings, fingerprints=known, versions=_versions())
            yield
        wait_for_hosts("finished the folder")

    def note(self, **fields: Any) -> None:
        if is_primary():
            write_json(self.path / RUN_FILE, self.record | fields)

    def _comparable(self, fingerprints: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        stored = self.record.get("fingerprints", {})
        shared = [name for name in fingerprints if name in stored]
        return {name: stored[name] for name in shared}, {name: fingerprints[name] for name in shared}

    def _lock(self, stack: ExitStack) -> None:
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
