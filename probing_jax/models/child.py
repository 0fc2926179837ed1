"""Running PyTorch work in a child process, whose memory is all returned before training starts.

A task and its reply are JSON files in a temporary folder, with their arrays in .npy files beside them.
"""

import atexit
import builtins
import json
import os
import signal
import subprocess
import sys
import tempfile
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from probing_jax.activations.extraction import Extraction
from probing_jax.errors import INTERRUPTED, InputError
from probing_jax.support.files import writing_to

# With -P and our own folder first on the path, a user's extract.py cannot stand in for the package. The handler makes
# a Ctrl-C during the slow imports as quiet as a later one, and is safe because dumps survive a kill at any point.
_START = (
    f"import gc, os, signal, sys; gc.disable(); signal.signal(signal.SIGINT, lambda *_: os._exit({INTERRUPTED})); "
    "sys.path.insert(0, sys.argv[1]); from extract.worker import main; main(*sys.argv[2:])"
)


def send(file: Path, message: dict[str, Any]) -> None:
    def store_array(array: np.ndarray) -> dict[str, str]:
        with tempfile.NamedTemporaryFile(dir=file.parent, suffix=".npy", delete=False) as stream:
            np.save(stream, array, allow_pickle=False)
        return {"__array__": Path(stream.name).name}

    with file.open("w") as stream:
        json.dump(message, stream, default=store_array)


def receive(file: Path) -> dict[str, Any]:
    def load_array(fields: dict[str, Any]) -> Any:
        return np.load(file.parent / fields["__array__"], allow_pickle=False) if "__array__" in fields else fields

    return json.loads(file.read_bytes(), object_hook=load_array)


class _Child:
    """A process that does its slow imports, and then waits for one task."""

    def __init__(self, model: str) -> None:
        self.cleanup = ExitStack()
        self.folder = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="probing_jax-")))
        source, sink = os.pipe()
        self.warned = self.cleanup.enter_context(os.fdopen(source))
        root = Path(__file__).resolve().parents[2]
        command = [sys.executable, "-P", "-c", _START, str(root), str(self.folder), str(sink), model]
        # The child ends when its input closes, so it never outlives us, however we die.
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, pass_fds=[sink])
        self.cleanup.enter_context(self.process)
        self.cleanup.callback(self.process.kill)
        os.close(sink)

    def run(self, task: dict[str, Any]) -> int:
        """Returns the exit status."""
        with writing_to(self.folder, "cache_dir"):
            send(self.folder / "task.json", task)
        assert self.process.stdin
        with suppress(BrokenPipeError):  # it has died, and its status says how
            self.process.stdin.write(b"\n")
        for message, category in map(json.loads, self.warned):
            warnings.warn(message, getattr(builtins, category), stacklevel=3)
        return self.process.wait()


_waiting: dict[str, _Child] = {}


def start_early(model: str) -> None:
    """Starts the process for this model's first task, so that it imports PyTorch while we import JAX."""
    _waiting[model] = child = _Child(model)
    atexit.register(child.cleanup.close)


def run_in_child(task: str, model: str, settings: Extraction, arguments: dict[str, Any]) -> dict[str, Any]:
    """Runs one of `extract.tasks`. Its progress and warnings become ours, and its failure is an InputError."""
    child = _waiting.pop(model, None) or _Child(model)
    with child.cleanup:
        status = child.run({"task": task, "settings": vars(settings), **arguments})
        if status in (INTERRUPTED, -signal.SIGINT):
            raise KeyboardInterrupt
        if status != 0:
            cause = "was killed, most likely for lack of memory" if status == -9 else f"ended with status {status}"
            raise InputError(
                f"The process that ran {model} {cause}. Finished work is kept, and the same command resumes from it. "
                "To use less memory, try dtype bfloat16 (--dtype) or a smaller model."
            )
        reply = receive(child.folder / "reply.json")
    if "error" in reply:
        raise InputError(reply["error"])
    return reply
