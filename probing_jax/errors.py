"""The error that the command line shows without a traceback."""


class InputError(ValueError):
    """Something the user can mend. The message says what is wrong, where, and what to do."""
