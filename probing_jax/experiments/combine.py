"""Combining: one set of tables, tests and figures over several runs."""

import zlib

from probing_jax.flags.study import Study
from probing_jax.outputs.folder import Work
from probing_jax.outputs.result import Result
from probing_jax.scores.combining import load_runs
from probing_jax.support.manifests import digest


def check_combining(study: Study) -> Work:
    run = load_runs(study.runs)
    scores = [(e.key, zlib.crc32(each.logits.tobytes())) for e in run.real for each in e.probes.values()]
    return Work(lambda _: Result(run), lambda: {"scores": digest(scores)[:16]})
