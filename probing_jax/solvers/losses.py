"""Losses and example weights. Logits are [..., classes, examples], labels [..., examples] with NaN where missing."""

import jax
import jax.numpy as jnp
from jax import Array

from probing_jax.solvers.fits import Task


@jax.custom_jvp
def _softplus(z: Array) -> Array:
    """Has the sigmoid as its derivative outright, so that a gradient step takes no logarithm."""
    return jax.nn.softplus(z)


_softplus.defjvps(lambda tangent, _, z: tangent * jax.nn.sigmoid(z))


def known(y: Array) -> Array:
    return (~jnp.isnan(y)).astype(jnp.float32)


def one_hot(task: Task, y: Array) -> Array:
    """[..., classes, examples], with two classes for a binary label. All zero where the label is missing."""
    classes = jnp.arange(max(task.classes, 2), dtype=jnp.float32).reshape((1,) * (y.ndim - 1) + (-1, 1))
    return (y[..., None, :] == classes).astype(jnp.float32)


def example_loss(task: Task, logits: Array, y: Array) -> Array:
    """Cross-entropy, or squared error for regression, [..., examples]. Meaningless but finite at a missing label."""
    y = jnp.where(jnp.isnan(y), 0, y)
    if task.kind == "multiclass":
        return -(one_hot(task, y) * jax.nn.log_softmax(logits, axis=-2)).sum(-2)
    z = logits[..., 0, :]
    if task.kind == "tree":  # A structural probe's module is given the trees, and its output is a sentence's loss.
        return z
    return jnp.square(z - y) if task.kind == "regression" else _softplus((1 - 2 * y) * z)


def mean_loss(task: Task, logits: Array, y: Array, weights: Array) -> Array:
    """The weighted mean of `example_loss` over the examples; NaN where none has weight."""
    return jnp.where(weights > 0, weights * example_loss(task, logits, y), 0).sum(-1) / weights.sum(-1)


def balanced_weights(task: Task, y: Array, mask: Array) -> Array:
    """Scikit-learn's `class_weight="balanced"` for every example, from the classes of the rows under the mask."""
    members = one_hot(task, y)
    counts = (members * mask[..., None, :]).sum(-1, keepdims=True)
    share = counts.sum(-2, keepdims=True) / (counts > 0).sum(-2, keepdims=True, dtype=jnp.float32)
    return (members * jnp.where(counts > 0, share / counts, 0)).sum(-2)
