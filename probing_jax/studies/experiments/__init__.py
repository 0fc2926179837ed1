"""One file for each experiment that a user can name."""
