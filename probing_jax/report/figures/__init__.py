"""The figures, and which of them a run has data for."""
