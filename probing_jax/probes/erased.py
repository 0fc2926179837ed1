"""Any probe, fitted after the linear trace of its targets has been erased."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from probing_jax.probes.base import Probe, Shape
from probing_jax.solvers.fits import Fits, Fitted, first_layer, take_labels, take_rows
from probing_jax.solvers.leace import Eraser, fit_eraser
from probing_jax.solvers.losses import known, one_hot
from probing_jax.solvers.ops import add_axis, batched


@dataclass(frozen=True)
class Erased(Probe):
    """Each fit has an eraser of its own, from its training rows. It is folded into the weights that are returned."""

    probe: Probe

    @property
    def shares_work(self) -> Hashable:
        return Erased, self.centring

    @property
    def centring(self) -> str:
        return "typical" if self.probe.centring == "own" else self.probe.centring  # The eraser needs the precision.

    @property
    def linear(self) -> bool:  # type: ignore[override]
        return self.probe.linear

    @property
    def one_per_core(self) -> bool:
        return True

    def floats(self, shape: Shape) -> tuple[int, int]:
        examples, width, _ = shape
        return 0, 4 * examples * width + 4 * min(examples, width) ** 2 + sum(self.probe.floats(shape))

    @classmethod
    def fit_layer(cls, probes: Sequence[Self], x: Array, fits: Fits) -> list[Fitted]:
        def one(fit: Fits) -> list[Fitted]:
            rows, mask = take_rows(x, fit.train), (fit.train < len(x)).astype(x.dtype)
            eraser = fit_eraser(rows, _concepts(fit), mask)
            # A feature that is erased whole keeps its rounding errors, and standardising would blow them up.
            left = mask @ jnp.square(eraser(rows) - eraser.mean[None])
            kept = (left > 1e-8 * (mask @ jnp.square(rows - eraser.mean[None]))).astype(x.dtype)
            erased = eraser(x) * kept[None]
            fitted = [each.probe.fit_layer([each.probe], erased, add_axis(fit))[0] for each in probes]
            return [
                _fold(jax.tree.map(lambda a: a[0], each), eraser, kept, take_rows(erased, fit.train)) for each in fitted
            ]

        return batched(one, fits)


def _concepts(fit: Fits) -> Array:
    """The centred targets [rows, outputs] of the training rows; zero where missing."""
    y = take_labels(fit.y, fit.train)
    values = one_hot(fit.task, y[0]) if fit.task.kind == "multiclass" else jnp.nan_to_num(y)
    mean = values.sum(1, keepdims=True) / jnp.maximum(known(y).sum(1, keepdims=True), 1)
    return ((values - mean) * known(y)).T


def _fold(fitted: Fitted, eraser: Eraser, kept: Array, erased: Array) -> Fitted:
    kernel_name, bias_name = first_layer(fitted.weights)
    kernel = fitted.weights[kernel_name] * kept[:, None]
    if kernel_name == "kernel":  # What a linear probe finds now is rounding error, which would still rank examples.
        kernel = jnp.where(jnp.std(erased @ kernel, axis=0, keepdims=True) > 1e-4, kernel, 0)
    removed, offset = eraser.read @ (eraser.write @ kernel), eraser.mean - fitted.weights.get("centre", 0)
    changed = {kernel_name: kernel - removed, bias_name: fitted.weights[bias_name] + offset @ removed}
    return fitted._replace(weights=fitted.weights | changed)
