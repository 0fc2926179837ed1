"""The functions that Python calls. Each turns its arguments into a study."""
