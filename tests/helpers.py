import os
import socket
import subprocess
import sys

import numpy as np

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # Examples name it, and their tests put a tiny one in its place.
COMMAND = [sys.executable, "-m", "probing_jax.run"]
WITHOUT_FIGURES = [
    sys.executable,
    "-c",
    "import gc, runpy; gc.disable(); from probing_jax.report import page; page.charts = lambda *_, **__: [];"
    "gc.freeze(); gc.enable(); runpy.run_module('probing_jax.run', run_name='__main__')",
]


def run(*flags, cwd, status=0, env=None, command=COMMAND):
    """The command line as a user runs it. Returns what it printed."""
    done = subprocess.run(
        [*command, *map(str, flags)], cwd=cwd, capture_output=True, text=True, env=os.environ | (env or {})
    )
    text = done.stdout + done.stderr
    assert "Traceback" not in text and done.returncode == status, text[-3000:]
    return text


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def signal(layers=3, n=180, width=10, seed=0):
    """Activations whose concept grows with depth, on top of an offset."""
    rng = np.random.default_rng(seed)
    y = np.arange(n) % 2
    x = rng.normal(size=(layers, n, width)) + 5
    x[:, :, 0] += np.linspace(0, 3, layers)[:, None] * y
    return x.astype(np.float32), y


def planned(*datasets, **flags):
    """The plan that trains on the first of these examples: a sweep, or with several a transfer."""
    from probing_jax.settings.study import Study
    from probing_jax.studies.driver import Driver

    study = Study(**{"experiment": "transfer" if datasets[1:] else "sweep"} | flags)
    names = [data.name for data in datasets]
    return Driver.for_study(study, dict(zip(names, datasets, strict=True)), names[:1], names).plans[0]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}
