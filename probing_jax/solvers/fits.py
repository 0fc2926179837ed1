"""What a probe is given and what it returns, for a batch of fits on one layer.

Fits never own a copy of the activations: they name rows of the shared `Features`.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, UInt32

Weights = dict[str, Any]
"""Arrays, in dicts that may nest. Only the probe that made them knows what they are."""


@dataclass(frozen=True)
class Task:
    """The part of the targets that a compiled program depends on."""

    kind: str  # "binary" (for each label), "multiclass" or "regression"
    labels: int
    classes: int = 1  # Logits per label.
    missing: bool = False

    @property
    def outputs(self) -> int:
        return self.labels * self.classes


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Fits:
    """Lists of rows are padded with the number of examples. Regression targets are standardised by `train`."""

    y: Float[Array, "*fits labels examples"]  # NaN where missing
    train: Int[Array, "*fits rows"]
    inner: Int[Array, "*fits inner_rows"]  # `train` without `validation`
    validation: Int[Array, "*fits validation_rows"]  # All padding where a fit has no inner split.
    half: Int[Array, "*fits half_rows"]  # Of `train`, in whole groups; all padding unless a probe needs them.
    positive_weight: Float[Array, "*fits labels"]
    key: UInt32[Array, "*fits 2"]
    task: Task = field(metadata={"static": True})
    # Each row's contrast partner, if a probe needs pairs. Both members of a pair are in `train`, or neither is.
    partner: Int[Array, "*fits examples"] | None = None


class Fitted(NamedTuple):
    """A batch of probes, and how each fit ended."""

    weights: Weights
    ended: Int[Array, "*fits labels"]  # An `Ending`.
    steps: Int[Array, "*fits labels"]
    inner_loss: Float[Array, "*fits labels"]
    penalty: Float[Array, "*fits labels"]
    centre: Float[Array, "*fits width"] | None = None  # Subtracted from the activations before the probe reads them.
    # Under "logits" [*fits, validation_rows, outputs], what a fit without the inner split says of it.
    inner: dict[str, Array] | None = None


def row_mask(rows: Int[Array, "*fits rows"], examples: int) -> Float[Array, "*fits examples"]:
    mark = jnp.vectorize(lambda r: jnp.zeros(examples, jnp.float32).at[r].set(1, mode="drop"), signature="(r)->(n)")
    return mark(rows)


def take_labels(y: Float[Array, "labels examples"], rows: Int[Array, " rows"]) -> Float[Array, "labels rows"]:
    """Padding counts as missing."""
    return jnp.take(y, rows, axis=-1, mode="fill", fill_value=jnp.nan)
