"""The child process's side of `probing_jax.models.child`."""

import gc
import json
import os
import sys
import threading
import traceback
import warnings
from importlib import import_module
from pathlib import Path

from extract.tasks import run
from probing_jax.activations.cache import API_PREFIX
from probing_jax.activations.extraction import Extraction
from probing_jax.errors import InputError
from probing_jax.models.child import receive, send


def main(folder: str, warnings_pipe: str, model: str) -> None:
    """Waits for the task in a folder, and leaves the reply beside it. Warnings go to the parent as they come."""

    def pass_on(message: Warning | str, category: type[Warning], *_: object) -> None:
        builtin = next(kind.__name__ for kind in category.__mro__ if kind.__module__ == "builtins")
        print(json.dumps([str(message), builtin]), file=pipe, flush=True)

    pipe, warnings.showwarning = os.fdopen(int(warnings_pipe), "w"), pass_on  # type: ignore[assignment]
    os.set_inheritable(pipe.fileno(), False)  # the parent reads until its last writer is gone
    has_task = threading.Event()
    threading.Thread(target=_follow_parent, args=[has_task], daemon=True).start()
    try:
        if not model.startswith(API_PREFIX):
            import_module("extract.loading")
        # The collector has been off, since these imports make millions of objects that all stay.
        gc.freeze()
        gc.enable()
        has_task.wait()
        task = receive(Path(folder, "task.json"))
        name, settings = task.pop("task"), Extraction(**task.pop("settings"))
        reply = run(name, model, None, settings, **task)
    except InputError as error:
        reply = {"error": str(error)}
    except Exception as error:
        if os.environ.get("PROBING_JAX_DEBUG"):
            traceback.print_exc()
        reply = {"error": f"Running {model} failed: {error!r}. Set PROBING_JAX_DEBUG=1 to see where."}
    send(Path(folder, "reply.json"), reply)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # tearing down torch takes a second and saves nothing


def _follow_parent(has_task: threading.Event) -> None:
    """The parent sends a byte when the task is written, and its end closes our input."""
    while os.read(sys.stdin.fileno(), 1):
        has_task.set()
    os._exit(1)
