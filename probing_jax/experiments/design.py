"""What an experiment is asked to do, and on which examples."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np

from probing_jax.data.dataset import Dataset
from probing_jax.data.splits import hold_out
from probing_jax.data.targets import Targets
from probing_jax.errors import InputError
from probing_jax.probes.base import Probe
from probing_jax.probes.recipes import Recipe

CONTROLS = ("baselines", "shuffled", "mdl", "erasure")


def named_controls(given: Any) -> Sequence[str]:
    """Takes one name or several, "all" or "none"."""
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return CONTROLS if names == ["all"] else () if names in (["none"], [None]) else names


@dataclass(frozen=True, kw_only=True, eq=False)
class Design:
    """The arguments of `sweep`, apart from the data."""

    recipe: Recipe
    probes: Sequence[str | Probe] | None = None
    overrides: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # Settings of the probes that have them.
    folds: Any = None
    holdout: float | None = None
    seed: int = 0
    repeats: int = 1
    controls: Sequence[str] = ()
    refit: bool = False

    def __post_init__(self) -> None:
        if unknown := [control for control in self.controls if control not in CONTROLS]:
            raise InputError(f"Unknown controls {unknown}. Choose controls (--controls) among {', '.join(CONTROLS)}.")
        for name, share in {"holdout": self.holdout, "validation": self.recipe.validation}.items():
            if share is not None and not 0 < share < 1:
                raise InputError(f"{name} (--{name}) is a share of the examples between 0 and 1, not {share}.")
        for name, least in (("seed", 0), ("repeats", 1)):
            value = getattr(self, name)
            if not isinstance(value, Integral) or not least <= int(value) < 2**32:
                raise InputError(f"{name} (--{name}) must be a whole number from {least} to 2**32 - 1, not {value!r}.")

    @property
    def seeds(self) -> tuple[int, ...]:
        return tuple(range(self.seed, self.seed + self.repeats))


@dataclass(frozen=True, kw_only=True, eq=False)
class Examples:
    """Labelled examples, with or without their texts.

    Attributes:
        groups: those that are not independent, which the statistics always respect.
        together: those that splits keep on one side. The papers' recipes leave only duplicate texts here.
        rows: positions in the source.
    """

    name: str
    targets: Targets
    groups: np.ndarray
    together: np.ndarray
    rows: np.ndarray
    texts: Sequence[str] | None = None
    split: np.ndarray | None = None
    notes: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.targets)

    @classmethod
    def of(cls, data: Dataset, together: np.ndarray) -> "Examples":
        known = {name: getattr(data, name) for name in ("name", "targets", "groups", "rows", "texts", "split")}
        return cls(**known, together=together)

    def hold_out(self, rows: np.ndarray, fraction: float, recipe: Recipe, *seeds: int) -> np.ndarray:
        """A share of `rows`, chosen by their own labels and groups alone."""
        values, task = self.targets.values[rows], self.targets.task
        seed = int(np.random.SeedSequence(seeds).generate_state(1)[0])
        return rows[hold_out(values, task, fraction, groups=self.together[rows], seed=seed, stratify=recipe.stratify)]
