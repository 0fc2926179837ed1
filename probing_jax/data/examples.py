"""Labelled examples as an experiment takes them: from a dataset, or beside a user's arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Int

from probing_jax.data.dataset import Dataset
from probing_jax.data.groups import link
from probing_jax.data.splits import hold_out
from probing_jax.data.targets import Targets
from probing_jax.support.manifests import digest

Rows = Int[np.ndarray, " rows"]


@dataclass(frozen=True, kw_only=True, eq=False)
class Examples:
    """Attributes:
    groups: those that are not independent, which the statistics always respect.
    together: those that splits keep on one side. The papers' recipes leave only duplicate texts here.
    rows: positions in the source.
    warnings: what weakens any result on them.
    """

    name: str
    targets: Targets
    groups: Rows
    together: Rows
    rows: Rows
    texts: Sequence[str] | None = None
    split: np.ndarray | None = None
    warnings: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.targets)

    @classmethod
    def of(cls, data: Dataset) -> "Examples":
        names = ("name", "targets", "groups", "rows", "texts", "split", "warnings")
        return cls(**{name: getattr(data, name) for name in names}, together=data.groups)

    @property
    def fingerprint(self) -> str:
        return digest([self.targets.values.tolist(), self.groups.tolist(), self.texts])[:16]

    def take(self, rows: Rows) -> "Examples":
        return replace(
            self,
            targets=replace(self.targets, values=self.targets.values[rows]),
            groups=link(self.groups[rows]),
            together=link(self.together[rows]),
            rows=self.rows[rows],
            texts=None if self.texts is None else [self.texts[row] for row in rows],
            split=None if self.split is None else self.split[rows],
        )

    def hold_out(self, rows: Rows, fraction: float, stratify: bool, *seeds: int) -> Rows:
        """A share of `rows`, chosen by their own labels and groups alone."""
        values, task = self.targets.values[rows], self.targets.task
        seed = int(np.random.SeedSequence(seeds).generate_state(1)[0])
        return rows[hold_out(values, task, fraction, groups=self.together[rows], seed=seed, stratify=stratify)]
