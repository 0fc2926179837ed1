"""What the experiments share: writing a plan of fits, fitting it, and reading its scores."""
