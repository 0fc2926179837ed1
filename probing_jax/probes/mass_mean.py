"""The difference of the class means, from Marks and Tegmark, "The Geometry of Truth"."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from probing_jax.probes.base import Cost, Probe, Shape, Traits
from probing_jax.probes.closed_form import as_logits, class_means, join_labels, preprocessing_floats
from probing_jax.solvers.endings import Ending
from probing_jax.solvers.features import Features
from probing_jax.solvers.fits import Fits, Fitted, Task, row_mask
from probing_jax.solvers.losses import known, mean_loss
from probing_jax.solvers.preprocessing import Preprocessing, preprocess


@dataclass(frozen=True)
class MassMean(Probe):
    """Points along mean(positives) - mean(negatives) of the raw activations; for many classes, the nearest mean.

    The spread of the classes along that direction sets its length, so that the scores are logits.

    >>> import probing_jax
    >>> probe = probing_jax.MassMean(name="difference of means")
    """

    kind = "mass_mean"
    traits = Traits(validation=True, optimal=False)
    tasks = ("binary", "multiclass")

    def cost(self, shape: Shape) -> Cost:
        examples, width, outputs = shape
        classes = max(outputs, 2 * outputs // shape.classes)
        each = 8 * classes * (examples + width) + preprocessing_floats(shape)
        return Cost(2 * (shape.block or examples) * width, each, one_per_core=outputs >= 32)

    @classmethod
    def fit_layer(cls, probes: Sequence[Self], x: Features, fits: Fits) -> list[Fitted]:
        """All fits and labels share two products with the layer, of which none makes a copy."""
        train, inner = (row_mask(rows, x.shape[0])[:, None] * known(fits.y) for rows in (fits.train, fits.inner))
        preprocessing = preprocess(x, train if fits.task.missing else train[:, :1], probes[0].scaling)
        preprocessing = jax.tree.map(lambda a: jnp.broadcast_to(a, train.shape[:2] + a.shape[2:]), preprocessing)

        def fit_label(y: Array, train: Array, inner: Array, preprocessing: Preprocessing) -> Fitted:
            both = jax.vmap(lambda mask: _nearest_mean(fits.task, x, y, mask, preprocessing))
            kernel, bias, logits = both(jnp.stack([train, inner]))
            loss = mean_loss(fits.task, logits[1], y, train - inner)
            weights = {"kernel": kernel[0], "bias": bias[0]}
            return Fitted(weights, jnp.int32(Ending.CONVERGED), jnp.int32(0), loss, jnp.float32(jnp.nan))

        fitted = jax.vmap(jax.vmap(fit_label))(fits.y, train, inner, preprocessing)
        return [jax.vmap(join_labels)(fitted)] * len(probes)


def _nearest_mean(
    task: Task, x: Features, y: Float[Array, " examples"], mask: Float[Array, " examples"], preprocessing: Preprocessing
) -> tuple[Float[Array, "width classes"], Float[Array, " classes"], Float[Array, "classes examples"]]:
    """The kernel and bias on raw features from the rows under the mask, and the logits of all shrunk rows."""
    scale, shrink, _ = preprocessing
    average, shares = class_means(task, mask, jnp.where(mask > 0, y, jnp.nan))
    weights = jnp.concatenate([average.T, mask[None] / mask.sum()]) * shrink[None]
    sums = (x.accumulate(weights) - weights.sum(1, keepdims=True) * scale.mean[None]) * scale.inverse[None]
    means, centre = sums[:-1], sums[-1]

    spreads = jnp.where(scale.inverse > 0, 1 / scale.inverse, 0)
    directions = means * jnp.square(spreads / jnp.maximum(spreads.max(), 1e-37))[None]  # Undoes the standardising.
    kernel, offset = scale.fold(directions.T, jnp.zeros_like(shares))
    at_centre = directions @ centre
    scores = (x.project(kernel.T) + offset[:, None]) * shrink[None] - at_centre[:, None]

    at_means = directions @ means.T
    within = jnp.where(mask[None] > 0, scores - at_means[:, jnp.nan_to_num(y).astype(jnp.int32)], 0)
    own = jnp.diagonal(at_means)  # Each class's score at its own mean.
    between = shares @ own
    precision = between / (shares @ jnp.square(within).sum(1) / mask.sum() + 1e-6 * between**2 + 1e-30)
    scores, shift = as_logits(task, precision * scores.T, -precision * own / 2, shares)
    kernel, bias = as_logits(task, precision * kernel, precision * (offset - at_centre - own / 2), shares)
    return kernel, bias, scores.T + shift[:, None]
