"""What each paper did, as values for the flags. Their probes are in `probes/recipes.py`."""

from collections.abc import Mapping

_BOTH_PAPERS = {"keep_groups": False, "group_copies": "identical", "trim": False, "max_length": 512}

RECIPES: Mapping[str, Mapping[str, object]] = {
    "default": {},
    "toxicity": {**_BOTH_PAPERS, "pooling": ("last",), "balance": True, "eval_rows": "all"},
    "concepts": {
        **_BOTH_PAPERS,
        "site": ("final",),
        "pooling": ("mean",),
        "folds": 4,
        "validation": 0.1,
        "stratify": False,
    },
}
SET_BY_A_RECIPE = {name for values in RECIPES.values() for name in values}
