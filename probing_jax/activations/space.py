"""Whether the cache has room."""

import errno
import os
import shutil
from pathlib import Path

from probing_jax.errors import InputError
from probing_jax.support.files import writing_to


def check_free_space(folder: Path, needed: int) -> None:
    """Refuses dumps that will not fit in a folder, which is created if need be."""
    with writing_to(folder, "cache_dir"):
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError(errno.EACCES, "it is read-only")
        free = shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(
            f"The activations need {needed / 1e9:.2f} GB, but {folder} has only {free / 1e9:.2f} GB of free space. "
            "Free some disk space, choose another cache_dir (--cache_dir), or ask for fewer layers or examples."
        )
