"""Timing a sweep with its compilation."""

import os
import tempfile
import warnings
from typing import Any
from unittest import mock

import jax

import probing_jax
from benchmarks.extraction_common import timed
from probing_jax.backend import compiling

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cold_sweep(*arguments: Any, **keywords: Any) -> tuple[float, probing_jax.Result]:
    """The seconds that `sweep` takes from an empty cache of compiled programs, and its result."""
    sweep = probing_jax.sweep
    jax.clear_caches()
    compiling.forget()
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, PROBING_JAX_CACHE=empty),
        warnings.catch_warnings(action="ignore"),
    ):
        return timed(lambda: sweep(*arguments, **keywords, progress=False))
