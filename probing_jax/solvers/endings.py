"""Why a solve ended. It stands apart, so that tables and reports can name the reasons without JAX."""

from enum import IntEnum


class Ending(IntEnum):
    """The numbers are stored in checkpoints and scores, so they never change."""

    UNRECORDED = 0  # In the first release's files, which kept only whether a fit converged.
    CONVERGED = 1  # The tolerance was met, a formula gave the answer, or the loss had settled.
    STOPPED_EARLY = 2  # The loss on the inner split stopped falling.
    SCHEDULE_DONE = 3  # The learning rate was annealed to zero.
    OUT_OF_STEPS = 4  # The limit or the set number of steps came while the loss was still falling.
    STALLED = 5  # No step lowered the loss, though the tolerance was not met.
    DIVERGED = 6
    ONE_CLASS = 7  # The label had one value on the training rows.


SETTLED = (Ending.CONVERGED, Ending.STOPPED_EARLY, Ending.SCHEDULE_DONE)  # What counts as `converged`.
