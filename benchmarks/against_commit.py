"""This checkout beside another: python -m benchmarks.against_commit OTHER_CHECKOUT

Make the other with `git worktree add ../release 1f3b06b`. Each side is a process of its own, with empty caches, and
calls `sweep` with every default on 30 x 3,728 x 768 synthetic activations. The demo is timed on its second run.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.scale import synthetic

PROBES = ("mass_mean", "ridge", "logistic", "mlp", "logistic,mlp")
SWEEP = """
import json, sys, time, warnings
import numpy as np
from probing_jax import sweep
warnings.simplefilter("ignore")
x, y, seconds = np.load("x.npy"), np.load("y.npy"), []
for _ in range(int(sys.argv[2])):
    start = time.perf_counter()
    result = sweep(x, y, sys.argv[1].split(","), progress=False)
    seconds.append(time.perf_counter() - start)
print(json.dumps([seconds, result.table.auroc.mean()]))
"""


def run(checkout: Path, folder: str, cache: str, *arguments: str) -> str:
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve()), "PROBING_JAX_CACHE": cache}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=True).stdout


def time_sweep(checkout: Path, folder: str, probes: str, calls: int) -> tuple[list[float], float]:
    with tempfile.TemporaryDirectory() as cache:
        return tuple(json.loads(run(checkout, folder, cache, "-c", SWEEP, probes, str(calls)).splitlines()[-1]))


def time_demo(checkout: Path, folder: str) -> list[float]:
    seconds = []
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(2):
            start = time.perf_counter()
            flags = [
                f"--flagfile={checkout.resolve() / 'configs/demo.flags'}",
                f"--output_dir={tempfile.mkdtemp(dir=folder)}",
            ]
            run(checkout, folder, cache, "-m", "probing_jax.run", *flags)
            seconds.append(time.perf_counter() - start)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("--only", nargs="+", choices=[*PROBES, "demo"], default=[*PROBES, "demo"])
    flags, here = parser.parse_args(), Path(__file__).parents[1]
    print("| Work | Ours | Again | The other | Ratio | AUROC |\n|---|--:|--:|--:|--:|---|")
    with tempfile.TemporaryDirectory() as folder:
        x = np.empty((30, 3728, 768), np.float32)
        np.save(Path(folder, "y.npy"), synthetic(x, 1)[:, 0])
        np.save(Path(folder, "x.npy"), x)
        for probes in (each for each in PROBES if each in flags.only):
            (first, again), auroc = time_sweep(here, folder, probes, 2)
            [theirs], their_auroc = time_sweep(flags.other, folder, probes, 1)
            cells = f"{first:.1f} s | {again:.1f} s | {theirs:.1f} s | {theirs / first:.1f}x"
            print(f"| {probes} | {cells} | {auroc:.4f} and {their_auroc:.4f} |", flush=True)
        if "demo" in flags.only:
            runs = zip(("cold", "cached"), time_demo(here, folder), time_demo(flags.other, folder), strict=True)
            for state, ours, theirs in runs:
                print(f"| Demo, {state} | {ours:.1f} s | | {theirs:.1f} s | {theirs / ours:.1f}x | |", flush=True)


if __name__ == "__main__":
    main()
