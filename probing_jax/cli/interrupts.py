"""Ctrl-C, also where Python would lose it. Ending at once is safe, since all that is stored survives a kill."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from probing_jax.errors import INTERRUPTED


def announce() -> int:
    print("\nInterrupted. Finished work is kept, and the same command resumes from it.", file=sys.stderr, flush=True)
    return INTERRUPTED


@contextmanager
def ending_at_once() -> Iterator[None]:
    """For the import of JAX, whose extension modules abort the process if an exception passes through them."""
    previous = signal.getsignal(signal.SIGINT)
    if previous is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda *_: os._exit(announce()))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def catch_lost_interrupts() -> None:
    """JAX runs a callback at each garbage collection, and Python discards an interrupt that is raised in one."""
    previous = sys.unraisablehook

    def hook(lost: "sys.UnraisableHookArgs") -> None:
        if isinstance(lost.exc_value, KeyboardInterrupt):
            os._exit(announce())
        previous(lost)

    sys.unraisablehook = hook
