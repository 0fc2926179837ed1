"""Any probe, fitted after the linear trace of its targets has been erased."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import jax.numpy as jnp
from jax import Array, lax

from probing_jax.errors import InputError
from probing_jax.probes.base import Cost, Probe, Shape, Traits
from probing_jax.probes.closed_form import gram_floats
from probing_jax.solvers.features import Features, Scaling
from probing_jax.solvers.fits import Fits, Fitted, Task, Weights, row_mask, take_labels
from probing_jax.solvers.leace import Eraser, fit_eraser
from probing_jax.solvers.losses import known, one_hot
from probing_jax.solvers.ops import add_axis, batched, first
from probing_jax.solvers.preprocessing import preprocess


@dataclass(frozen=True)
class Erased(Probe, by_name=False):
    """Each fit has an eraser of its own, from its training rows, which comes first in its forward pass."""

    probe: Probe

    def __post_init__(self) -> None:
        if self.probe.traits.tokens:
            raise InputError(
                f"The erasure control needs one vector for each example, and the {self.probe.kind} probe reads tokens. "
                "Leave one of them out of controls (--controls) or probes (--probes)."
            )
        object.__setattr__(self, "pooling", self.probe.pooling)
        object.__setattr__(self, "scaling", self.probe.scaling)

    @property
    def kind(self) -> str:  # type: ignore[override]
        return self.probe.kind

    def apply(self, weights: Weights, x: Array) -> Array:
        erased = Eraser(**weights["eraser"])(x) * weights["kept"][None] - weights["centre"][None]
        return jnp.where(weights["flat"][None], weights["mean"][None], self.probe.apply(weights["probe"], erased))

    def identity(self, width: int, task: Task) -> str:
        return f"Erased(probe={self.probe.identity(width, task)})"

    @property
    def shares_work(self) -> Hashable:
        return Erased, self.centring, self.scaling

    @property
    def centring(self) -> str:
        return "typical" if self.probe.centring == "own" else self.probe.centring  # The eraser needs the precision.

    @property
    def traits(self) -> Traits:
        return replace(self.probe.traits, exact=True)

    def cost(self, shape: Shape) -> Cost:
        copy = (shape.block or shape.examples) * shape.width
        erasing = 2 * copy + gram_floats(shape) + 4 * shape.outputs * (shape.examples + shape.width + shape.outputs)
        fitting = self.probe.cost(shape)
        return Cost(copy + max(erasing, fitting.shared + fitting.each), shape.outputs * shape.width, one_per_core=True)

    @classmethod
    def fit_layer(cls, probes: Sequence[Self], x: Features, fits: Fits) -> list[Fitted]:
        def one(fit: Fits) -> list[Fitted]:
            mask = row_mask(fit.train, x.shape[0])
            preprocessing = preprocess(x, mask, "robust" if probes[0].scaling == "robust" else "standardise")
            concepts = _concepts(fit, preprocessing.targets(fit.task, fit.y, mask))
            eraser = fit_eraser(x, fit.train, concepts, preprocessing)
            # A feature that is erased whole keeps its rounding errors, and standardising would blow them up.
            left = x.total(_squares_left(eraser, preprocessing.scale), mask * preprocessing.shrink) / mask.sum()
            kept = (left > 1e-8 * preprocessing.variance).astype(jnp.float32)
            erased = x.mapped(lambda x: eraser(x) * kept[None])
            return [each._fit_erased(erased, fit, {"eraser": eraser._asdict(), "kept": kept}) for each in probes]

        # In turn, since each holds a copy of the layer, and so shares no product with the others.
        return lax.map(one, fits) if len(fits.y) > 1 else batched(one, fits)

    def _fit_erased(self, erased: Features, fit: Fits, eraser: Weights) -> Fitted:
        fitted = first(self.probe.fit_layer([self.probe], erased, add_axis(fit))[0])
        centre = jnp.zeros(erased.shape[1], jnp.float32) if fitted.centre is None else fitted.centre
        logits = erased.select(fit.train).rowwise(lambda x: self.probe.apply(fitted.weights, x - centre[None]))
        real = (fit.train < erased.shape[0])[:, None]
        # What a linear probe finds now is rounding error, which would still rank examples.
        flat = (logits.std(0, where=real) <= 1e-4) & self.traits.linear
        mean = logits.mean(0, where=real)
        weights = {**eraser, "probe": fitted.weights, "centre": centre, "flat": flat, "mean": mean}
        return fitted._replace(weights=weights, centre=None)


def _squares_left(eraser: Eraser, scale: Scaling) -> Callable[[Array, Array], Array]:
    return lambda x, shrink: jnp.square(scale(eraser(x)) * shrink[:, None]).sum(0)


def _concepts(fit: Fits, y: Array) -> Array:
    """The centred targets [rows, outputs] of the training rows; zero where missing."""
    y = take_labels(y, fit.train)
    values = one_hot(fit.task, y[0]) if fit.task.kind == "multiclass" else jnp.nan_to_num(y)
    mean = values.sum(1, keepdims=True) / jnp.maximum(known(y).sum(1, keepdims=True), 1)
    return ((values - mean) * known(y)).T
