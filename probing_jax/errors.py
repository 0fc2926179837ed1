"""How a run ends early without a traceback."""

INTERRUPTED = 130  # The exit status after Ctrl-C.


class InputError(ValueError):
    """Something the user can mend. The message says what is wrong, where, and what to do."""
