"""What the trainer reads: preprocessed batches of one fit's vectors, or of its texts' tokens.

A batch may be too large or too ragged to run at once. So it is a function that sums something over its parts, and the
parts change what a step costs but not where it goes.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from probing_jax.backend.linalg import total_in_cache
from probing_jax.solvers.descent import RowList
from probing_jax.solvers.features import Features, Scaling
from probing_jax.solvers.fits import Task, row_mask, take_labels
from probing_jax.solvers.lists import for_rows
from probing_jax.solvers.losses import known, one_hot
from probing_jax.solvers.preprocessing import preprocess
from probing_jax.solvers.ragged import Ragged, Room, rooms_for
from probing_jax.solvers.token_scale import TokenScale
from probing_jax.solvers.whitening import Whitening, fit_whitening

SCORED_AT_ONCE = 64  # Texts.


class Size(NamedTuple):
    """Of one fit. Every automatic setting follows from it."""

    rows: Float[Array, ""]
    width: int
    outputs: int


class WeightedLabels(NamedTuple):
    """The labels of some rows, and their class weights. A missing label and padding have no weight."""

    y: Float[Array, "labels rows"]
    weights: Float[Array, "labels rows"]
    total: Float[Array, ""]  # Of the labels that are known, in the whole batch.

    def take(self, rows: RowList) -> "WeightedLabels":
        y = take_labels(self.y, rows)
        return WeightedLabels(y, known(y) * jnp.take(self.weights, rows, axis=1, mode="clip"), known(y).sum())


class Part(NamedTuple):
    inputs: Any
    targets: WeightedLabels
    places: Int[Array, " rows"] | None = None  # In the batch, so that dropout does not depend on how that is cut.


Batch = Callable[[Callable[[Any, Part], tuple[Any, Any]], Any], tuple[Any, Any]]
"""`batch(function, state)` sums the values of `value, state = function(state, part)`, and gives the last state."""


@dataclass(frozen=True, kw_only=True)
class Batches:
    task: Task
    targets: WeightedLabels  # Of all examples.
    train: RowList  # With the inner split.
    size: Size

    @property
    def centre(self) -> Float[Array, " width"] | None:
        """What the trainer's caller must subtract from raw activations before the fitted probe reads them."""
        return None

    def prior_logits(self) -> Float[Array, " outputs"]:
        """The logits of a probe that knows nothing."""
        y, weights, _ = self.targets.take(self.train)
        targets = one_hot(self.task, y[0]) if self.task.kind == "multiclass" else jnp.nan_to_num(y)
        mean = (weights * targets).sum(1) / jnp.maximum(weights.sum(1), 1e-20)
        if self.task.kind == "regression":
            return mean
        mean = jnp.clip(mean, 1e-6, 1 - 1e-6)
        return jnp.log(mean) - (jnp.log1p(-mean) if self.task.kind == "binary" else 0)

    def batch(self, rows: RowList) -> Batch:
        raise NotImplementedError

    def full_batch(self, rows: RowList) -> Batch:
        """`batch`, for all of a fit's rows."""
        return self.batch(rows)

    def logits(self, forward: Callable[[Any], Array], rows: RowList) -> Float[Array, "rows outputs"]:
        """`forward` on these rows, where no row's result depends on another row."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class VectorBatches(Batches):
    """One vector for each example.

    Attributes:
        scale, shrink: applied to each batch as it is read; the second clips outliers. See `solvers/preprocessing.py`.
        mixes_rows: whether a row's logits may depend on its batch, as under `BatchNorm`. The module then never reads a
            held-out row, and a short batch is filled with even repeats.
    """

    x: Features
    scale: Scaling | None
    shrink: Float[Array, " examples"]
    mixes_rows: bool = False

    @property
    def centre(self) -> Array | None:
        return None if self.scale is None else self.scale.mean

    def as_dict(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def prepare(self, x: Float[Array, "rows width"], shrink: Float[Array, " rows"]) -> Float[Array, "rows width"]:
        return x if self.scale is None else self.scale(x) * shrink[:, None]

    def unprepare(self, kernel: Float[Array, "width units"]) -> Float[Array, "width units"]:
        """The kernel that does to `x - centre` what this one does to prepared rows."""
        return kernel if self.scale is None else kernel * self.scale.inverse[:, None]

    def read(self, rows: RowList) -> Float[Array, "rows width"]:
        rows = _filled(rows, self.x.shape[0]) if self.mixes_rows else rows
        return self.prepare(self.x.take(rows), self._own(self.shrink, rows))

    def batch(self, rows: RowList) -> Batch:
        return lambda function, state: function(state, Part(self.read(rows), self.targets.take(rows)))

    def full_batch(self, rows: RowList) -> Batch:
        """One pass over the whole layer, under a mask, so that all folds share each read."""
        if self.mixes_rows:
            return self.batch(rows)
        examples = self.x.shape[0]
        mask = row_mask(rows, examples)[None] * known(self.targets.y)
        arrays = self.shrink, jnp.arange(examples), self.targets.y.T, (mask * self.targets.weights).T
        count = mask.sum()

        def in_blocks(function: Callable[[Any, Part], tuple[Any, Any]], state: Any) -> tuple[Any, Any]:
            def block(x: Array, shrink: Array, places: Array, y: Array, weights: Array) -> Any:
                return function(state, Part(self.prepare(x, shrink), WeightedLabels(y.T, weights.T, count), places))[0]

            return total_in_cache(self.x, block, *arrays), state

        return in_blocks

    def logits(self, forward: Callable[[Any], Array], rows: RowList) -> Array:
        if 2 * len(rows) > self.x.shape[0] and not self.mixes_rows:  # Quicker than a copy of most rows for each fold.
            return self._own(self.x.rowwise(lambda *block: forward(self.prepare(*block)), self.shrink), rows)
        return for_rows(self.x, rows, lambda some: forward(self.read(some)))

    def _own(self, values: Array, rows: RowList) -> Array:
        """As `Features.take`: padding repeats the first row, so that nothing of a held-out row is read."""
        return values[jnp.where(rows < self.x.shape[0], rows, rows[:1])]


@dataclass(frozen=True, kw_only=True)
class WhitenedBatches(VectorBatches):
    """The training rows are whitened once, since each epoch would otherwise pay for it."""

    whitening: Whitening
    whitened: Features
    places: RowList  # Of each example in `whitened`.

    @classmethod
    def of(cls, data: VectorBatches) -> "WhitenedBatches":
        examples, count = data.x.shape[0], len(data.train)
        real = (data.train < examples).astype(jnp.float32)
        scale = _common_scale(data.x, row_mask(data.train, examples)) if data.scale is None else data.scale
        # In this order XLA makes one copy of the rows.
        rows = data.x.mapped(lambda x, shrink: scale(x) * shrink[:, None], data.shrink).select(data.train)
        rows = rows.mapped(lambda x, real: x * real[:, None], real)
        whitening = fit_whitening(rows, data.size.rows)
        given: dict[str, Any] = data.as_dict() | {"scale": scale}
        places = jnp.zeros(examples, jnp.int32).at[data.train].set(jnp.arange(count, dtype=jnp.int32), mode="drop")
        return cls(**given, whitening=whitening, whitened=rows.mapped(whitening.__call__), places=places)

    def prepare(self, x: Array, shrink: Array) -> Array:
        return self.whitening(super().prepare(x, shrink))

    def unprepare(self, kernel: Array) -> Array:
        return super().unprepare(self.whitening(kernel.T).T)

    def read(self, rows: RowList) -> Array:
        return self.whitened.take(self._own(self.places, rows))


def _common_scale(x: Features, mask: Float[Array, " examples"]) -> Scaling:
    """Centres features that are not to be scaled, and brings them to about unit size in their own proportions."""
    mean, inverse = preprocess(x, mask, "standardise").scale
    variance = jnp.square(jnp.where(inverse == 0, 0, 1 / inverse)).mean()
    return Scaling(mean, jnp.full_like(mean, jnp.where(variance == 0, 0, lax.rsqrt(variance))))


def _filled(rows: RowList, examples: int) -> RowList:
    """With rows from all over the list in place of its padding."""
    place = jnp.arange(len(rows))
    count = jnp.maximum((rows < examples).sum(), 1)
    stride = (count / jnp.maximum(len(rows) - count, 1)).astype(jnp.float32)
    repeat = ((place - count).astype(jnp.float32) * stride).astype(jnp.int32)
    return rows[jnp.where(place < count, place, repeat)]


class TokenLayer(NamedTuple):
    """A layer's tokens, as a module over tokens reads them: end to end, or `padded` to a row for each text."""

    x: Ragged
    scale: TokenScale | None
    padded: bool

    @property
    def scale_weights(self) -> dict[str, Array]:
        """What a fitted probe keeps of the scale."""
        return {} if self.scale is None else self.scale._asdict()

    def read(self, rows: RowList, room: Room) -> Any:
        """One pack: `Packed`, or values [texts, tokens, width] with their mask."""
        scale = (lambda x: x) if self.scale is None else self.scale.__call__
        if not self.padded:
            texts = self.x.packed(rows, room.tokens)
            return texts._replace(values=scale(texts.values))
        values, mask = self.x.padded(rows, room.tokens)
        return jnp.where(mask[..., None], jax.vmap(scale)(values), 0), mask

    def rooms(self, texts: int) -> list[Room]:
        return rooms_for(texts, self.x.values.shape[0] / self.x.shape[0], self.x.longest, self.padded)

    def logits(self, forward: Callable[[Any], Array], rows: RowList, outputs: int) -> Float[Array, "rows outputs"]:
        def add(logits: Array, pack: RowList, places: Array, room: Room) -> Array:
            return logits.at[places].set(forward(self.read(pack, room)), mode="drop")

        return self.x.over_packs(rows, self.rooms(SCORED_AT_ONCE), add, jnp.zeros((len(rows), outputs), jnp.float32))


@dataclass(frozen=True, kw_only=True)
class TokenBatches(Batches):
    """A batch is a random set of texts, which run in packs of a few fixed shapes."""

    texts: TokenLayer

    def batch(self, rows: RowList, texts: int | None = None) -> Batch:
        rooms = self.texts.rooms(texts or len(rows))
        count = self.targets.take(rows).total

        def in_packs(function: Callable[[Any, Part], tuple[Any, Any]], state: Any) -> tuple[Any, Any]:
            def run(state: Any, pack: RowList, room: Room) -> tuple[Any, Any]:
                return function(state, Part(self.texts.read(pack, room), self.targets.take(pack)._replace(total=count)))

            def add(carry: tuple[Any, Any], pack: RowList, _: Array, room: Room) -> tuple[Any, Any]:
                value, state = run(carry[1], pack, room)
                return jax.tree.map(jnp.add, carry[0], value), state

            shapes = jax.eval_shape(lambda: run(state, jnp.resize(rows, (rooms[0].slots,)), rooms[0])[0])
            return self.texts.x.over_packs(rows, rooms, add, (jax.tree.map(jnp.zeros_like, shapes), state))

        return in_packs

    def full_batch(self, rows: RowList) -> Batch:
        return self.batch(rows, min(len(rows), SCORED_AT_ONCE))

    def logits(self, forward: Callable[[Any], Array], rows: RowList) -> Array:
        return self.texts.logits(forward, rows, self.task.outputs)
