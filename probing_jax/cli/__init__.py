"""The command line: flags to a study, and its result to the terminal."""
