"""Compiles every kind of probe with the real TPU compiler, and no TPU: python -m benchmarks.tpu_compile [--json]

libtpu goes into a folder of its own in the cache. The compiler runs under `unshare -n`, so that it can ask no cloud
service anything, and so needs Linux. libtpu allows one process at a time. These are times to compile: nothing is run.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from importlib import metadata
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

from probing_jax.activations.layers import Layout
from probing_jax.backend import compiling, devices
from probing_jax.backend.compute import Compute
from probing_jax.data.dataset import make_dataset
from probing_jax.probes.base import KINDS, Probe
from probing_jax.probes.erased import Erased
from probing_jax.probes.logistic import Logistic
from probing_jax.probes.recipes import RECIPES
from probing_jax.solvers.fits import Task
from probing_jax.solvers.sentences import TreeTask
from probing_jax.support.files import cache_root
from probing_jax.train.calls import Calls
from probing_jax.train.chunks import Machine
from probing_jax.train.plan import Fit, Plan

MODELS = {"Qwen3-4B": (36, 2560), "Qwen3-32B": (64, 5120)}  # Layers and width.
EXAMPLES, FOLDS, TOKENS_EACH, CHIP_BYTES = 3000, 5, 32, 16e9
VARIABLES = {
    "JAX_PLATFORMS": "cpu",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_SKIP_MDS_QUERY": "1",
}
COUNTED = {"products": "convolution", "loops": "while", "fusions": "fusion", "sorts": "sort"}


def every_probe() -> dict[str, Probe]:
    """`linear`, the toxicity recipe's logistic probe, comes first, since the others are measured against it."""
    toxicity, concepts = RECIPES["toxicity"], RECIPES["concepts"]
    kinds = {name: kind() for name, kind in KINDS.items() if name != "linear"}
    return {
        "linear": toxicity.logistic,
        **kinds,
        "l1": Logistic(l1_ratio=1.0),
        "toxicity_mlp": toxicity.mlp,
        "concepts_linear": concepts.logistic,
        "concepts_mlp": concepts.mlp,
        **{f"erased_{name}": Erased(kinds[name]) for name in ("logistic", "mlp")},
    }


def plan_for(probe: Probe) -> Plan:
    """Contrast pairs, each in one fold. For a probe of trees, each is a sentence of a root and its dependant."""
    rows = np.arange(EXAMPLES)
    y, pairs, folds = (rows % 2).astype(np.float32), rows // 2, rows // 2 % FOLDS
    fits = [
        Fit(train=rows[folds != i], validation=rows[(folds != i) & (pairs % 7 == 0)], test=rows[folds == i], fold=i)
        for i in range(FOLDS)
    ]
    examples = make_dataset("pairs", [], y, pairs=pairs)
    trees = probe.tasks == ("tree",)
    return Plan(
        probes={"probe": probe},
        fits=fits,
        targets=(-y if trees else y)[None, :, None],
        task=TreeTask.of(rows % 2 + 1) if trees else Task("binary", 1),
        folds=folds,
        datasets=[examples],
    )


def layout_for(probe: Probe) -> Layout:
    return Layout(offsets=np.arange(EXAMPLES + 1) * TOKENS_EACH if probe.traits.tokens else None)


def measure(probe: Probe, layers: int, width: int, chips: list[Any]) -> dict[str, Any]:
    """The program that the trainer would run on these chips, with the options that it would give the compiler."""
    machine = Machine(len(chips), cores=0, memory=CHIP_BYTES, tpu=True)
    with mock.patch.object(devices, "this_machine", lambda: machine), mock.patch.object(jax, "devices", lambda: chips):
        calls = Calls(plan_for(probe), [EXAMPLES], width, layers, Compute(), layout_for(probe))
    start = time.process_time()
    with mock.patch.object(devices, "_local_devices", lambda: chips):
        executable = compiling.lower(calls.programs[0], calls.mesh, calls.shapes(0)).compile()
    seconds, used, text = time.process_time() - start, executable.memory_analysis(), executable.as_text()
    return {
        "seconds": seconds,
        "call": f"{calls.chunks.layers} x {calls.chunks.fits[0]}",
        "planner": calls.chunks.bytes / 1e9,
        "compiler": (used.argument_size_in_bytes + used.temp_size_in_bytes + used.output_size_in_bytes) / 1e9,
        **{name: len(re.findall(rf" {operation}\(", text)) for name, operation in COUNTED.items()},
    }


def report(flags: argparse.Namespace) -> None:
    chips, probes = topologies.get_topology_desc("v5e:2x2", "tpu").devices[: flags.chips], every_probe()
    # The compiler's own start would otherwise count as `linear`'s.
    jax.jit(abs).lower(
        jax.ShapeDtypeStruct((), np.float32, sharding=jax.sharding.SingleDeviceSharding(chips[0]))
    ).compile()
    layers, width = MODELS[flags.model]
    print(f"{flags.model}: {layers} x {EXAMPLES:,} x {width:,}, {FOLDS} folds, on {flags.chips} x v5e")
    print(f"{'probe':16} CPU s  / linear  layers x fits  planner GB  compiler GB  ratio ", *COUNTED)
    seconds = {}
    for name in flags.probes or probes:
        row = measure(probes[name], layers, width, chips)
        seconds[name] = round(row["seconds"], 2)
        print(
            f"{name:16} {seconds[name]:5.1f} {seconds[name] / seconds.get('linear', np.nan):9.2f} {row['call']:>14} "
            f"{row['planner']:11.2f} {row['compiler']:12.2f} {row['planner'] / row['compiler']:6.2f} ",
            *(f"{row[count]:{len(count)}}" for count in COUNTED),
            flush=True,
        )
    if flags.json:
        print(json.dumps(seconds))


def installed_compiler() -> str:
    """The libtpu that `jax[tpu]` names."""
    wanted = next(line.partition(";")[0] for line in metadata.requires("jax") or () if line.startswith("libtpu"))
    folder = cache_root(None) / "libtpu" / jax.__version__
    if not (library := folder / "libtpu" / "libtpu.so").exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(folder), wanted]
        subprocess.run(install, check=True, stdout=sys.stderr)
    return str(library)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", choices=MODELS, default="Qwen3-4B", help="whose shape")
    parser.add_argument("--chips", type=int, choices=(1, 4), default=1)
    parser.add_argument("--probes", nargs="+", choices=every_probe(), metavar="NAME", help="by default all")
    parser.add_argument("--json", action="store_true", help="end with a line that maps each probe to its CPU seconds")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.isolated:
        return report(flags)
    environment = (
        os.environ | VARIABLES | {"TPU_LIBRARY_PATH": installed_compiler(), "JAX_ENABLE_COMPILATION_CACHE": "0"}
    )
    unshare = ["unshare", "-n", *(["--map-root-user"] if os.geteuid() else [])]
    os.execvpe("unshare", [*unshare, sys.executable, "-m", __spec__.name, "--isolated", *sys.argv[1:]], environment)


if __name__ == "__main__":
    main()
