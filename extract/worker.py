"""The child process's side of `probing_jax.models.child`."""

import os
import sys
import threading
import traceback
from pathlib import Path

from extract.tasks import TASKS
from probing_jax.activations.extraction import Extraction
from probing_jax.errors import InputError
from probing_jax.models.child import receive, send


def main(folder: str) -> None:
    """Does the task in a folder, and leaves the reply beside it."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    task = receive(Path(folder, "task.json"))
    name, model, settings = task.pop("task"), task.pop("model"), Extraction(**task.pop("settings"))
    try:
        reply = TASKS[name](model, None, settings, **task)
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


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)
