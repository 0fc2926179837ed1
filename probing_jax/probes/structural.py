"""The probes of Hewitt and Manning, "A Structural Probe for Finding Syntax in Word Representations"."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self, cast

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Float, Int

from probing_jax.probes.base import Shape, Traits
from probing_jax.probes.batches import Size, TokenBatches, TokenLayer, VectorBatches, WeightedLabels, WhitenedBatches
from probing_jax.probes.trainer import GradientProbe, train
from probing_jax.solvers.descent import RowList
from probing_jax.solvers.features import Dense, Features, Scaling
from probing_jax.solvers.fits import Fits, Fitted, Task, Weights
from probing_jax.solvers.ops import batched
from probing_jax.solvers.ragged import Room
from probing_jax.solvers.sentences import Sentences, TreeTask
from probing_jax.solvers.streams import Key, uniform

_PACK = 128  # Words. Each is compared with all others in its pack, and half a pack is wasted in each step.


class Pack(NamedTuple):
    """Sentences end to end. `paths` embed their trees, as `x @ B` is to. `slot` and `lengths` are as in `Packed`."""

    x: Float[Array, "words width"]
    paths: Float[Array, "words longest"]
    slot: Int[Array, " words"]
    lengths: Int[Array, " slots"]


class Projection(nnx.Module):
    """`x @ B`. B is held transposed, in which layout a CPU takes its gradient soonest."""

    def __init__(self, directions: Float[Array, "rank width"]) -> None:
        self.directions = nnx.Param(directions)

    def __call__(self, x: Float[Array, "words width"]) -> Float[Array, "words rank"]:
        return Dense(x).project(self.directions[...]).T


@dataclass(frozen=True)
class StructuralProbe(GradientProbe):
    """One matrix B [width, rank] without a bias, under which the words' vectors take the shape of their tree.

    It takes the settings of `Trainable`, where `batch_size` counts sentences. The loss is the mean over a batch's
    sentences of each one's mean absolute error. A list for `rank` makes a probe of each. `whiten` follows the
    standardising with the MLP's partial whitening, without which a short training misses a tree that lies in
    directions of little variance.
    """

    tasks = ("tree",)
    metric: ClassVar[str]

    rank: int | Sequence[int] = 128
    _: KW_ONLY
    whiten: bool = True
    schedule: str = "cosine"
    epochs: int | None = None
    batch_size: int = 20
    patience: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_counts("rank", 1)
        self._require_choice("whiten", True, False)
        self._require_choice("class_weight", None)

    def errors(self, points: Float[Array, "words rank"], pack: Pack) -> Float[Array, " words"]:
        """Each word's mean absolute error."""
        raise NotImplementedError

    def uncentred(self, scale: Scaling) -> Scaling:
        """The preprocessing, as far as it leaves the probe without a bias."""
        return scale

    @classmethod
    def fit_layer(cls, probes: Sequence[Self], x: Features, fits: Fits) -> list[Fitted]:
        return [batched(partial(probes[0]._fit, x), fits)] * len(probes)

    def _fit(self, x: Features, fit: Fits) -> Fitted:
        layer, fit = self.in_sentences(x, fit)
        return train(self, layer, fit)._replace(centre=layer.words.centre)

    def in_sentences(self, x: Features, fit: Fits) -> tuple["SentenceLayer", Fits]:
        """For the trainer an example is a sentence, and the module's one output is that sentence's loss."""
        sentences = Sentences.of(fit.y[0], cast(TreeTask, fit.task).longest)
        words: Any = super().batches(x, fit)
        if words.scale is not None:
            words = replace(words, scale=self.uncentred(words.scale))
            words = WhitenedBatches.of(words) if self.whiten else words
        lists = {name: sentences.among(getattr(fit, name)) for name in ("train", "inner", "validation")}
        return SentenceLayer(sentences, words), replace(fit, y=jnp.zeros_like(fit.y), task=Task("tree", 1), **lists)

    def batches(self, x: "SentenceLayer", fit: Fits) -> TokenBatches:
        count = (fit.train < x.shape[0]).sum(dtype=jnp.float32)
        targets = WeightedLabels(fit.y, jnp.ones_like(fit.y), count)
        return TokenBatches(task=fit.task, targets=targets, train=fit.train, size=Size(count, x.shape[1], 1), texts=x)

    def module(self, width: int, outputs: int, key: Key) -> Projection:
        return Projection(uniform(key, (self._rank, width), (width * self._rank) ** -0.5))

    def usual_learning_rate(self, size: Size) -> float:
        """An eighth of the weights' size. A higher rate outruns the weight decay, and the probe then overfits."""
        return (size.width * self._rank) ** -0.5 / 8

    def usual_shrinkage(self, size: Size, batches: Array, rate: Array | float) -> Array:
        """It grows with the features for each training sentence, as a fixed penalty would."""
        return 1 / jnp.maximum(75 * size.rows / size.width, 40)

    def forward(self, module: Any, inputs: Pack, key: Key | None = None, places: Array | None = None) -> Array:
        own = inputs.slot[None] == jnp.arange(len(inputs.lengths))[:, None]
        sums = own.astype(jnp.float32) @ self.errors(module(inputs.x), inputs)
        return (sums / jnp.maximum(inputs.lengths, 1).astype(jnp.float32))[:, None]

    def weights(self, module: Projection, data: Any, key: Key) -> Weights:
        return {"kernel": data.texts.words.unprepare(module.directions[...].T)}

    def apply(self, weights: Weights, x: Float[Array, "words width"]) -> Float[Array, "words rank"]:
        """The projections, from which `solvers/parsing.py` reads the trees."""
        return x @ weights["kernel"]

    @property
    def traits(self) -> Traits:
        return replace(super().traits, linear=False, calibrated=False, metric=self.metric)

    @property
    def _rank(self) -> int:
        return cast(int, self.rank)  # `choose_probes` has made a probe of each in a list.

    def floats(self, shape: Shape) -> int:
        examples, width, _ = shape
        rank = self._rank
        pack = max(_PACK, shape.longest)
        copies = 4 if self.whiten else 1
        return (
            (shape.block or examples) * copies * width
            + examples * (32 + rank + shape.longest // 2)
            + 9 * width * rank
            + pack * (3 * width + 8 * pack)
        )


@dataclass(frozen=True)
class Distance(StructuralProbe):
    """The squared distance |(x_i - x_j) B|^2 of two words is to be the number of edges between them.

    >>> import probing_jax
    >>> probe = probing_jax.Distance(rank=32, epochs=20)
    """

    kind = "distance"
    metric = "uuas"

    def errors(self, points: Array, pack: Pack) -> Array:
        # A squared distance is linear in the inner products, so two products give the errors of all pairs.
        norms = jnp.square(points).sum(1) - pack.paths.sum(1)
        # The loss is symmetric, so twice one factor's gradient is that of both, at the cost of one product less.
        products = (2 * points - lax.stop_gradient(points)) @ lax.stop_gradient(points).T
        gaps = norms[:, None] + norms[None] - 2 * (products - pack.paths @ pack.paths.T)
        related = (pack.slot[:, None] == pack.slot[None]) & ~jnp.eye(len(points), dtype=bool)
        lengths = jnp.maximum(pack.lengths[pack.slot], 1).astype(jnp.float32)
        return jnp.where(related, jnp.abs(gaps), 0).sum(1) / lengths


@dataclass(frozen=True)
class Depth(StructuralProbe):
    """The squared norm |x B|^2 of a word is to be the number of edges between it and the root.

    >>> import probing_jax
    >>> probe = probing_jax.Depth(rank=[8, 128])
    """

    kind = "depth"
    metric = "root_accuracy"

    def errors(self, points: Array, pack: Pack) -> Array:
        return jnp.abs(jnp.square(points).sum(1) - pack.paths.sum(1))

    def uncentred(self, scale: Scaling) -> Scaling:
        """A norm depends on the origin. So features keep their means, and are scaled by their root mean squares."""
        size = jnp.hypot(scale.mean, jnp.where(scale.inverse == 0, 0, 1 / scale.inverse))
        return Scaling(jnp.zeros_like(size), jnp.where(size == 0, 0, 1 / size))


class SentenceLayer(TokenLayer):
    """Sentences in the place of texts, and their words in that of tokens."""

    words: VectorBatches
    paths: Array

    def __new__(cls, sentences: Sentences, words: VectorBatches) -> Self:
        layer = super().__new__(cls, sentences.words, None, False)
        layer.words, layer.paths = words, sentences.paths
        return layer

    @property
    def shape(self) -> tuple[int, ...]:
        return self.words.x.shape

    def read(self, rows: RowList, room: Room) -> Pack:
        packed = self.x.packed(rows, room.tokens)
        words = packed.values[:, 0]
        paths = self.paths[words, : room.tokens].astype(jnp.float32)
        return Pack(self.words.read(words), paths, packed.slot, packed.lengths)

    def rooms(self, texts: int) -> list[Room]:
        """Sentences that are longer than the usual pack get larger ones."""
        longest = self.x.longest
        return [Room(texts, size) for size in ([_PACK, longest] if longest > 1.5 * _PACK else [max(_PACK, longest)])]
