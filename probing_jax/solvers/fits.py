"""What a probe is given and what it returns, for a batch of fits on one layer.

Fits never own a copy of the activations: they name rows of one shared `x` [examples, width].
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from probing_jax.solvers.ops import project

# {"kernel": [inputs, outputs], "bias": [outputs]}, and "hidden_kernel", "hidden_bias" for a ReLU layer before them.
# "centre", if there is one, is subtracted from the activations first.
Weights = dict[str, Array]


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
    """Every array has a leading axis of fits. Lists of rows are padded with the number of examples."""

    y: Array  # [labels, examples], NaN where missing
    train: Array  # rows
    inner: Array  # `train` without `validation`
    validation: Array  # All padding where a fit has no inner split.
    positive_weight: Array  # [labels]
    key: Array
    task: Task = field(metadata={"static": True})


class Fitted(NamedTuple):
    """A batch of probes and how each fit ended. All but the weights are [fits, labels]."""

    weights: Weights
    converged: Array
    steps: Array
    inner_loss: Array
    penalty: Array


def forward(weights: Weights, x: Array, rows: Array) -> Array:
    """Logits [rows, outputs] of one fitted probe."""
    if weights.keys() == {"kernel", "bias"}:  # Scoring every row is quicker than copying some.
        return project(weights["kernel"].T, x).T[rows] + weights["bias"][None]
    x = x[rows]
    if "centre" in weights:
        x = x - weights["centre"][None]
    if "hidden_kernel" in weights:
        x = jax.nn.relu(x @ weights["hidden_kernel"] + weights["hidden_bias"][None])
    return x @ weights["kernel"] + weights["bias"][None]


def first_layer(weights: Weights) -> tuple[str, str]:
    """The names of the kernel and the bias that read the activations."""
    return ("hidden_kernel", "hidden_bias") if "hidden_kernel" in weights else ("kernel", "bias")


def row_mask(rows: Array, examples: int) -> Array:
    """[..., rows] -> [..., examples], one at each row and zero elsewhere."""
    mark = jnp.vectorize(lambda r: jnp.zeros(examples, jnp.float32).at[r].set(1, mode="drop"), signature="(r)->(n)")
    return mark(rows)


def take_labels(y: Array, rows: Array) -> Array:
    """The labels [labels, rows] at some rows; padding counts as missing."""
    return jnp.take(y, rows, axis=-1, mode="fill", fill_value=jnp.nan)


def take_rows(x: Array, rows: Array) -> Array:
    """The activations at some rows. Padding repeats the first, so that no row from outside the list is read."""
    return x[jnp.where(rows < len(x), rows, rows[:1])]
