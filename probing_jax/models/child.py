"""Running PyTorch work in a child process, whose memory is all returned before training starts."""

import atexit
import multiprocessing
import os
import signal
import subprocess
import sys
import warnings
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from probing_jax.activations.extraction import Extraction
from probing_jax.errors import INTERRUPTED, InputError

# With -P and our own folder first on the path, a user's extract.py cannot stand in for the package. The handler makes
# a Ctrl-C during the slow imports as quiet as a later one, and is safe because dumps survive a kill at any point.
_START = (
    f"import gc, os, signal, sys; gc.disable(); signal.signal(signal.SIGINT, lambda *_: os._exit({INTERRUPTED})); "
    "sys.path.insert(0, sys.argv[1]); from extract.worker import main; main(*sys.argv[2:])"
)
# JAX compiles here while the model runs. By default an OpenMP thread spins for milliseconds at each barrier, and so
# holds a core while the thread that it waits for shares another with the compiler.
_SHORT_SPINS = {"GOMP_SPINCOUNT": "10000"}


class _Child:
    """A process that does its slow imports, and then waits for one task. It ends when its pipe closes."""

    def __init__(self, model: str) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        root = Path(__file__).resolve().parents[2]
        command = [sys.executable, "-P", "-c", _START, str(root), str(theirs.fileno()), model]
        with theirs:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], env=_SHORT_SPINS | os.environ
            )

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.pipe.close()


_waiting: dict[str, _Child] = {}


def start_early(model: str) -> None:
    """Starts the process for this model's first task, so that it imports PyTorch while we import JAX."""
    _waiting[model] = child = _Child(model)
    atexit.register(child.close)


def run_in_child(task: str, model: str, settings: Extraction, arguments: dict[str, Any]) -> Any:
    """Runs one of `extract.tasks`. Its progress and warnings become ours, and its failure is an InputError."""
    child = _waiting.pop(model, None) or _Child(model)
    with closing(child):
        with suppress(EOFError, OSError):  # it has died, and its status says how
            child.pipe.send((task, settings, arguments))
            while isinstance(reply := child.pipe.recv(), Warning):
                warnings.warn(reply, stacklevel=2)
            if isinstance(reply, InputError):
                raise reply
            return reply
        status = child.process.wait()
    if status in (INTERRUPTED, -signal.SIGINT):
        raise KeyboardInterrupt
    cause = "was killed, most likely for lack of memory" if status == -9 else f"ended with status {status}"
    raise InputError(
        f"The process that ran {model} {cause}. Finished work is kept, and the same command resumes from it. "
        "To use less memory, try dtype bfloat16 (--dtype) or a smaller model."
    )
