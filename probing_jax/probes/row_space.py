"""The logistic probe, for fits that each train on a few of a layer's rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import jax.numpy as jnp
from jax import Array, lax

from probing_jax.probes.base import Cost, Probe, Shape, Traits
from probing_jax.solvers import row_space
from probing_jax.solvers.conjugate import Point, unscale
from probing_jax.solvers.features import Dense, Features
from probing_jax.solvers.fits import Fits, Fitted, take_labels
from probing_jax.solvers.losses import balanced_weights, known
from probing_jax.solvers.ops import add_axis, batched
from probing_jax.solvers.preprocessing import preprocess

_USUAL_C = 0.1  # For features of unit variance. `Logistic` takes it too where a class has too few rows to choose by.
_MANY_ROWS = 256  # From here on a CPU fits one at a time, and a fit with far fewer rows skips most of its padding.


@dataclass(frozen=True, kw_only=True)
class RowSpaceLogistic(Probe, by_name=False):
    """`Logistic` with an L2 penalty and one label. Each fit takes a copy of its own rows: at most `rows`.

    Without `C` it takes a usual one, since a few rows cannot choose.
    """

    kind = "logistic"
    traits = Traits(pads=False)

    rows: int
    C: float | None = None
    class_weight: str | None = None
    max_steps: int = 5000

    def cost(self, shape: Shape) -> Cost:
        examples, width, outputs = shape
        each = self.rows * (4 * width + 24 * outputs) + 8 * outputs * width + examples * (outputs + 2)
        copy_of_test_rows = examples * width * (outputs >= 32)
        return Cost(0, each + copy_of_test_rows, one_per_core=self.rows >= _MANY_ROWS or outputs >= 32)

    @classmethod
    def fit_layer(cls, probes: Sequence[Self], x: Features, fits: Fits) -> list[Fitted]:
        probe, task = probes[0], fits.task
        count = fits.train.shape[1]
        lengths = [-(-count // share) for share in (4, 2) if count >= share * _MANY_ROWS / 2] + [count]

        def fit_one(values: Array, rows: Array, labels: Array) -> Fitted:
            y = take_labels(labels, rows)[0]
            mask = known(y)
            preprocessing = preprocess(Dense(values), mask, probe.scaling)
            z = jnp.where(mask[:, None] > 0, preprocessing.rows(Dense(values)).take(), 0)
            weight = mask * balanced_weights(task, y, mask) if probe.class_weight else mask
            c = _USUAL_C / preprocessing.variance if probe.C is None else jnp.float32(probe.C)

            def on_first(length: int) -> tuple[Point, Array, Array]:
                return row_space.solve(task, z[:length], y[:length], weight[:length], c, probe.max_steps)

            shortest = (jnp.array(lengths) < (rows < x.shape[0]).sum()).sum()
            point, ended, steps = lax.switch(shortest, [partial(on_first, length) for length in lengths])
            w, b = unscale(point, add_axis(preprocessing.scale))
            return Fitted({"kernel": w.T, "bias": b}, ended[None], steps[None], jnp.full(1, jnp.nan), c[None])

        values = x.take(fits.train.ravel()).reshape(*fits.train.shape, -1)
        return [batched(fit_one, values, fits.train, fits.y)] * len(probes)
