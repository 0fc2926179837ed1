"""Finds a dataset's files, downloading those that are missing. A file appears only once it is whole and checked."""

import hashlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from probing_jax.data.user_files import check_size
from probing_jax.errors import InputError
from probing_jax.support.files import StrPath, cache_root

_TIMEOUT_SECONDS = 30


class DatasetUnavailable(InputError):
    """A built-in dataset's file could not be had. A run over several datasets can go on without it."""


class ManualDownloadNeeded(DatasetUnavailable):
    """The file lies behind an account or a form, so the user must fetch it."""


@dataclass(frozen=True)
class PublishedFile:
    """A file as its publisher distributes it. `path` is its place in the data folder."""

    path: str
    url: str
    size: int | None = None
    sha256: str | None = None
    git_blob: str | None = None  # Git's hash, where the publisher's repository gives no other.
    by_hand: str | None = None  # What `url` asks of a visitor, if it is a page and not the file.


def folders(data_dir: StrPath | None, cache_dir: StrPath | None) -> list[Path]:
    """Where files are sought, in order."""
    cache = cache_root(cache_dir) / "data"
    if data_dir and Path(data_dir).expanduser().is_file():
        raise InputError(f"data_dir (--data_dir) must be a folder, but {data_dir} is a file.")
    return [Path(data_dir).expanduser(), cache] if data_dir else [cache]


def find(file: PublishedFile, places: list[Path]) -> Path | None:
    return next((place / file.path for place in places if os.path.isfile(place / file.path)), None)


def fetch(file: PublishedFile, places: list[Path]) -> tuple[Path, list[str]]:
    """The file's path, and notes on how far it could be checked."""
    path = find(file, places)
    if path is None:
        path = next((place for place in places if _writable(place / file.path)), places[-1]) / file.path
        if file.by_hand:
            raise ManualDownloadNeeded(
                f"{Path(file.path).name} must be fetched by hand from {file.url} ({file.by_hand}). "
                f"Unpack it if need be, and save it as {path}."
            )
        _download(file, path)
    elif not _matches(file, path):
        if file.sha256:
            raise InputError(
                f"{path} is not the published file: its hash differs, so it was changed or cut short. Delete it to "
                "have it downloaded again, or pass its path as a dataset of your own."
            )
        return path, [f"{file.path} differs from the published version that we know."]
    return path, [] if file.sha256 or file.git_blob else [f"{file.path} has no published hash, and was not checked."]


def _writable(path: Path) -> bool:
    folder = next(parent for parent in path.absolute().parents if os.path.exists(parent))
    # The superuser may write anywhere, but a folder marked read-only is meant to stay as it is.
    return os.access(folder, os.W_OK) and bool(folder.stat().st_mode & 0o222)


def _matches(file: PublishedFile, path: Path) -> bool:
    if not (file.sha256 or file.git_blob):
        return True
    try:
        digest = hashlib.sha256() if file.sha256 else hashlib.sha1(b"blob %d\0" % path.stat().st_size)
        with path.open("rb") as content:
            return hashlib.file_digest(content, lambda: digest).hexdigest() == (file.sha256 or file.git_blob)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def _download(file: PublishedFile, path: Path) -> None:
    import pooch

    def check_reply(reply: Any, **_: object) -> None:
        if reply.status_code == 200 and reply.headers.get("Content-Type", "").startswith("text/html"):
            raise ValueError("it gave a web page in place of the file")
        check_size("the file", int(reply.headers.get("Content-Length", 0)))

    def download(url: str, partial: str, _: object) -> None:
        os.remove(partial)  # Made anew, it gets the user's usual permissions, which a shared folder needs.
        with open(partial, "wb") as out:
            http(url, out, None)
            os.fsync(out.fileno())
        if file.size and (received := os.path.getsize(partial)) < file.size:
            raise ValueError(f"it broke off after {received:,} of {file.size:,} bytes")
        # Pooch does not know Git's hash, so both kinds are checked here, before it moves the file into place.
        if not _matches(file, Path(partial)):
            raise ValueError(f"it has the wrong hash (expected {file.sha256 or file.git_blob})")

    http = pooch.HTTPDownloader(sys.stderr.isatty(), 2**16, timeout=_TIMEOUT_SECONDS, hooks={"response": check_reply})
    folder = pooch.Pooch(path.parent, "", registry={path.name: None}, urls={path.name: file.url})
    try:
        folder.fetch(path.name, downloader=download)
    except (OSError, ValueError) as error:
        raise DatasetUnavailable(
            f"Could not download {file.url}: {error}. Nothing was kept. Try again, or fetch the file yourself and "
            f"save it as {path}."
        ) from None
