"""The child process's side of `probing_jax.models.child`."""

import os
import sys
import threading
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Any

from extract.stream import fill, open_source
from probing_jax.activations.cache import Request
from probing_jax.activations.extraction import Extraction
from probing_jax.errors import InputError
from probing_jax.models.child import receive, send
from probing_jax.models.interventions import Steering


def main(folder: str) -> None:
    """Does the task in a folder, and leaves the reply beside it."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    task = receive(Path(folder, "task.json"))
    name, model, settings = task.pop("task"), task.pop("model"), Extraction(**task.pop("settings"))
    try:
        reply = _TASKS[name](model, settings, **task)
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


def _extract(model: str, settings: Extraction, revision: str, cache_dir: str, work: list[Any]) -> dict[str, Any]:
    with open_source(model, None, settings) as source:
        for name, texts, outputs in work:
            request = Request(model, revision, texts, settings, cache_dir)
            try:
                fill(request, [tuple(output) for output in outputs], source, Path(name).name)
            except InputError as error:
                raise InputError(f"{name}: {error}") from None
    return {}


def _measure(model: str, settings: Extraction) -> dict[str, Any]:
    from extract.loading import load_config

    config = load_config(model, settings).get_text_config()
    return {"size": [config.num_hidden_layers, config.hidden_size]}


def _patch(model: str, settings: Extraction, pairs: list[Any], answers: list[str]) -> dict[str, Any]:
    from extract.patching import patch_pairs

    return asdict(patch_pairs(model, None, pairs, answers, settings))


def _steer(model: str, settings: Extraction, steering: dict[str, Any]) -> dict[str, Any]:
    from extract.steering import steer_texts

    return asdict(steer_texts(model, None, Steering(**steering), settings))


_TASKS: dict[str, Any] = {"extract": _extract, "measure": _measure, "patch": _patch, "steer": _steer}
