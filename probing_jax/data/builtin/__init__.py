"""The papers' datasets: where they are published, and how each is read."""
