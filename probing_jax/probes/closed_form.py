"""Probes that are a formula in the moments of their training rows."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from probing_jax.probes.base import Cost, Probe, Shape, Traits
from probing_jax.solvers.endings import Ending
from probing_jax.solvers.features import Features
from probing_jax.solvers.fits import Fits, Fitted, Task, row_mask, take_labels
from probing_jax.solvers.lists import for_rows
from probing_jax.solvers.losses import known, mean_loss, one_hot
from probing_jax.solvers.moments import SEARCH_TOLERANCE, Moments, moments
from probing_jax.solvers.preprocessing import Preprocessing, preprocess


@dataclass(frozen=True, kw_only=True)
class ClosedForm(Probe):
    """A subclass gives `solve`, for one label and one penalty. All of them share each fit's `Moments`."""

    @property
    def penalties(self) -> tuple[float, ...]:
        """The candidates, among which the inner split chooses."""
        return (float("nan"),)

    def candidates(self, variance: Array) -> Array:
        """The `penalties`, for features whose typical variance is this."""
        return jnp.array(self.penalties, jnp.float32)

    def solve(self, task: Task, rows: Moments, y: Array, penalty: Array) -> tuple[Array, Array]:
        """Fits one label.

        Args:
            task: its kind and number of classes.
            rows: the preprocessed training rows.
            y: [rows], NaN off their mask.
            penalty: a scalar, one of the `candidates`.

        Returns:
            The kernel [width, classes] on the preprocessed rows, and the bias [classes].
        """
        raise NotImplementedError

    def validation_loss(self, task: Task, logits: Array, y: Array) -> Array:
        return mean_loss(task, logits, y, known(y))

    @property
    def shares_work(self) -> Hashable:
        return ClosedForm, self.scaling

    @property
    def traits(self) -> Traits:
        return Traits(validation=True)

    def cost(self, shape: Shape) -> Cost:
        examples, width, outputs = shape
        copy = (shape.block or examples) * width
        column = 3 * (examples + width) + 4 * min(examples, width) + 3 * shape.classes
        candidates = (outputs * len(self.penalties) + 4) * column
        return Cost(
            max(2 * copy, copy // 2 + gram_floats(shape)) + candidates, outputs * width + preprocessing_floats(shape)
        )

    @classmethod
    def fit_layer(cls, probes: Sequence[Self], x: Features, fits: Fits) -> list[Fitted]:
        # Labels that are missing on different rows have moments of their own. Others share theirs.
        y = fits.y[:, :, None] if fits.task.missing else fits.y[:, None]
        masks = row_mask(fits.train, x.shape[0])[:, None] * known(y[:, :, 0])

        def one(fit: Fits, *sets: Any) -> list[Fitted]:
            fitted = lax.map(lambda each: _fit_labels(probes, x, fit, *each), sets)
            return [join_labels(each) for each in jax.tree.map(lambda a: lax.collapse(a, 0, 2), fitted)]

        # In turn, since each holds a copy of its rows.
        return lax.map(lambda each: one(*each), (fits, y, masks, preprocess(x, masks, probes[0].scaling)))


def gram_floats(shape: Shape) -> int:
    """A Gram matrix and what solving it takes, with the rows of a layer that is wider than it is long."""
    side = min(shape.examples, shape.width)
    return side * (3 * side + (0 if shape.whole else shape.width))


def preprocessing_floats(shape: Shape) -> int:
    """For one fit, each of whose labels may have rows of its own."""
    return shape.outputs // shape.classes * (8 * shape.examples + 40 * shape.width)


def class_means(task: Task, mask: Array, y: Array) -> tuple[Array, Array]:
    """The matrix [rows, classes] that averages the rows of each class, centred, and the classes' shares."""
    members = one_hot(task, y).T
    counts, total = members.sum(0), mask.sum()
    return (members / jnp.maximum(counts, 1)[None] - (mask / total)[:, None]) * (counts > 0)[None], counts / total


def as_logits(task: Task, kernel: Array, bias: Array, shares: Array) -> tuple[Array, Array]:
    """Adds the prior to each class's log likelihood. A binary label keeps the difference of its two."""
    bias = bias + jnp.log(jnp.maximum(shares, 1e-30))
    return (kernel, bias) if task.kind == "multiclass" else (kernel[:, 1:] - kernel[:, :1], bias[1:] - bias[:1])


def _fit_labels(
    probes: Sequence[ClosedForm], x: Features, fit: Fits, y: Array, mask: Array, preprocessing: Preprocessing
) -> list[Fitted]:
    """For labels [labels, examples] that are known on the same rows. Every result has a leading axis of labels."""
    y = preprocessing.targets(fit.task, y, mask)
    inner_y, train_y, validation_y = (take_labels(y, rows) for rows in (fit.inner, fit.train, fit.validation))
    inner = moments(x, fit.inner, known(inner_y[0]), preprocessing)._replace(tolerance=SEARCH_TOLERANCE)
    train = moments(x, fit.train, known(train_y[0]), preprocessing, most=inner)
    validation_shrink = jnp.take(preprocessing.shrink, fit.validation, mode="clip")

    def fit_probe(probe: ClosedForm) -> Fitted:
        penalties = probe.candidates(preprocessing.variance)

        def fit_label(inner_y: Array, train_y: Array, validation_y: Array) -> Fitted:
            def trial(penalty: Array) -> tuple[Array, Array]:
                kernel, bias = probe.solve(fit.task, inner, inner_y, penalty)
                scores = for_rows(x, fit.validation, lambda rows: inner.scale(x.take(rows)) @ kernel)
                logits = scores * validation_shrink[:, None] + (bias - inner.mean @ kernel)[None]
                return probe.validation_loss(fit.task, logits.T, validation_y), logits

            losses, logits = jax.vmap(trial)(penalties)
            best = jnp.where(jnp.isnan(losses).all(), len(penalties) * 2 // 3, jnp.nanargmin(losses))
            kernel, bias = probe.solve(fit.task, train, train_y, penalties[best])
            kernel, bias = train.scale.fold(kernel, bias - train.mean @ kernel)
            ended, steps = jnp.int32(Ending.CONVERGED), jnp.int32(0)
            weights = {"kernel": kernel, "bias": bias}
            return Fitted(weights, ended, steps, losses[best], penalties[best], inner={"logits": logits[best]})

        return jax.vmap(fit_label)(inner_y, train_y, validation_y)

    return [fit_probe(probe) for probe in probes]


def join_labels(fitted: Fitted) -> Fitted:
    """One probe with the outputs of all, from a leading axis of labels."""

    def side_by_side(matrices: Array) -> Array:
        return matrices.swapaxes(0, 1).reshape(matrices.shape[1], -1)

    weights = {"kernel": side_by_side(fitted.weights["kernel"]), "bias": fitted.weights["bias"].reshape(-1)}
    return fitted._replace(weights=weights, inner=jax.tree.map(side_by_side, fitted.inner))
