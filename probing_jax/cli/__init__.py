"""The command line: the only part that knows about flags."""
