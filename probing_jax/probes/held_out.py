"""A run's held-out scores, from which a fitted probe takes its thresholds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from probing_jax.activations.dump import Dump
from probing_jax.activations.tokens import Tokens
from probing_jax.errors import InputError
from probing_jax.probes import inputs
from probing_jax.probes.ensemble import Ensemble


class HeldOut(NamedTuple):
    """The training set's scores, each from the probe of the fold that held the example out.

    Attributes:
        positions, rows: where the examples stand in their dataset, and in its source.
        ensemble_of: gives a fold's probe.
    """

    scores: Float[np.ndarray, "examples outputs"]
    labels: Float[np.ndarray, "examples labels"]
    groups: Int[np.ndarray, " examples"]
    folds: Int[np.ndarray, " examples"]
    positions: Int[np.ndarray, " examples"]
    rows: Int[np.ndarray, " examples"]
    ensemble_of: Callable[[int], Ensemble]

    def highest(self, tokens: Dump | Tokens, values: Any, offsets: np.ndarray | None) -> np.ndarray:
        """Each negative's highest score, by its own fold's probe. The run's scores show which examples are meant.

        `values` and `offsets` are what the probe reads of `tokens`.
        """
        count, allowed = len(inputs.offsets_of(offsets)) - 1, 0.1 * np.nanstd(self.scores, axis=0)
        probes = {fold: self.ensemble_of(fold) for fold in np.unique(self.folds).tolist()}
        for examples in (self.positions, self.rows):
            examples = inputs.among_kept(examples, tokens)
            if examples.max() >= count:
                continue
            highest, last = np.full((2, *self.scores.shape), np.nan)
            for i in np.flatnonzero((self.labels == 0).any(1)):
                [scores] = probes[self.folds[i]].running(values, offsets, examples[i : i + 1])
                highest[i], last[i] = scores.max(0), scores[-1]
            if not (np.abs(last - self.scores) > allowed).any(1).sum() > 0.01 * len(last):
                return highest
        raise InputError(
            "These tokens do not give the run's held-out scores, so they are not its examples. Read the same examples "
            'in the same order and the same way, with pooling="none"; or give new negatives as negatives=.'
        )
