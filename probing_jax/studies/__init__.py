"""From datasets and models to results: the one driver, and what feeds it."""
