"""The child process's side of `probing_jax.models.child`."""

import gc
import os
import sys
import threading
import traceback
import warnings
from importlib import import_module
from multiprocessing.connection import Connection

from extract.tasks import run
from probing_jax.activations.cache import API_PREFIX
from probing_jax.errors import InputError


def main(descriptor: str, model: str) -> None:
    """Waits for a task. Sends back its warnings as they come, and then its reply or an InputError."""

    def pass_on(message: Warning | str, category: type[Warning], *_: object) -> None:
        builtin = next(kind for kind in category.__mro__ if kind.__module__ == "builtins")  # which needs no import
        pipe.send(builtin(str(message)))

    def follow_parent() -> None:
        pipe.poll(None)  # nothing more comes but the end
        os._exit(1)

    pipe = Connection(int(descriptor))
    os.set_inheritable(pipe.fileno(), False)  # the parent reads until its last writer is gone
    warnings.showwarning = pass_on  # type: ignore[assignment]
    try:
        if not model.startswith(API_PREFIX) and not model.lower().endswith((".pt", ".pth")):  # which need none of it
            import_module("extract.loading")
        # The collector has been off, since these imports make millions of objects that all stay.
        gc.freeze()
        gc.enable()
        task, settings, arguments = pipe.recv()
        threading.Thread(target=follow_parent, daemon=True).start()
        reply = run(task, model, None, settings, **arguments)
    except InputError as error:
        reply = InputError(str(error))
    except Exception as error:
        if os.environ.get("PROBING_JAX_DEBUG"):
            traceback.print_exc()
        reply = InputError(f"Running {model} failed: {error!r}. Set PROBING_JAX_DEBUG=1 to see where.")
    sys.stdout.flush()
    sys.stderr.flush()
    try:
        pipe.send(reply)
    finally:
        os._exit(0)  # tearing down torch takes a second and saves nothing
