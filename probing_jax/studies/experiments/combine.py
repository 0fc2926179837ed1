"""Combining: one set of tables, tests and figures over several runs."""

import zlib
from collections.abc import Sequence

from probing_jax.results.folder import Work
from probing_jax.results.result import Result
from probing_jax.scores.combining import load_runs
from probing_jax.support.manifests import digest


def check_combining(folders: Sequence[str]) -> Work:
    run = load_runs(folders)
    scores = [(e.key, zlib.crc32(each.logits.tobytes())) for e in run.real for each in e.probes.values()]
    return Work(lambda _: Result(run), lambda: {"scores": digest(scores)[:16]})
