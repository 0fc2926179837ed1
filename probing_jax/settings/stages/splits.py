"""Which rows train and test each fit."""

# ruff: noqa: RUF009  (`flag` makes a dataclass field.)

from dataclasses import dataclass

import numpy as np

from probing_jax.errors import InputError
from probing_jax.settings import kinds
from probing_jax.settings.fields import Settings, flag


@dataclass(frozen=True, kw_only=True, eq=False)
class SplitSettings(Settings):
    """Which rows take part, and which of them train and test each fit."""

    title = "Splits"

    folds: int | str | np.ndarray = flag(
        kinds.FOLDS, "Folds of a sweep; or the publisher's split, or its dev rows.", 5, key=True
    )
    holdout: float | None = flag(
        kinds.NUMBER, "Score one held-out share, in place of folds. A transfer's is 0.2 by default."
    )
    validation: float = flag(
        kinds.NUMBER, "The inner split's share of the training rows. If given, C is chosen on it.", 0.15
    )
    stratify: bool = flag(kinds.SWITCH, "Spread the labels evenly over the folds.", True)
    keep_groups: bool = flag(kinds.SWITCH, "Keep a dataset's groups on one side. Duplicate texts always are.", True)
    group_copies: str = flag(
        kinds.choice("near", "identical", "none"),
        "Which copies share a fold. Near ones only where no groups or split are given.",
        "near",
    )
    balance: bool = flag(kinds.SWITCH, "Cut every class down to the smallest.", False)
    max_examples: int | None = flag(
        kinds.INTEGER, "Take at most this many rows of each dataset, stratified; 0 for all."
    )
    eval_rows: str = flag(kinds.choice("held_out", "all"), "What a transfer scores of the other datasets.", "held_out")
    seed: int = flag(kinds.INTEGER, "For subsampling, splits and training.", 0, bounds=(0, 2**32 - 1))
    repeats: int = flag(kinds.INTEGER, "How many seeds to train with.", 1, bounds=(1, 1000))
    resplit: bool = flag(kinds.SWITCH, "Each of the repeats also draws new folds.", False)
    refit: bool = flag(kinds.SWITCH, "Also fit on all rows, for load_probe and scoring.", False)

    def __post_init__(self) -> None:
        for name, share in self.given("holdout", "validation").items():
            if not 0 < share < 1:
                raise InputError(f"{name} (--{name}) is a share of the examples between 0 and 1, not {share}.")

    @property
    def seeds(self) -> range:
        return range(self.seed, self.seed + self.repeats)
