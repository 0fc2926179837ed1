"""The answer in words, the figures, the output folder, and the `Result` that Python users get."""
