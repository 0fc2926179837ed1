"""The kinds of target. They stand apart, so that the flags can list them without importing NumPy."""

TASKS = ("binary", "multilabel", "multiclass", "regression", "tree")
SEVERAL_OUTPUTS = ("multiclass", "tree")  # Their one label has them all: a logit for each class, or a word's scores.
