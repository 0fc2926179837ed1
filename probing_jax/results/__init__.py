"""What a run leaves: its result, its saved probes and its folder."""
