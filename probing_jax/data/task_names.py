"""The kinds of target. They stand apart, so that the flags can list them without importing NumPy."""

TASKS = ("binary", "multilabel", "multiclass", "regression")
