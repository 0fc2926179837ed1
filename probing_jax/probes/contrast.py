"""Probes that find their direction from contrast pairs, and take only its sign from the labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from probing_jax.probes.base import Cost, Probe, Shape, Traits
from probing_jax.solvers.endings import Ending
from probing_jax.solvers.features import Features
from probing_jax.solvers.fits import Fits, Fitted
from probing_jax.solvers.losses import known
from probing_jax.solvers.ops import batched
from probing_jax.solvers.pairs import LANCZOS_STEPS, TrainingPairs
from probing_jax.solvers.streams import Key, derive, uniform


@dataclass(frozen=True, kw_only=True)
class ContrastProbe(Probe):
    """A subclass gives `find`. A held-out row is scored by itself, without its partner or its place in the pair.

    Attributes:
        sides: whether the earlier and the later members of the pairs are two templates, such as a statement and its
            negation. Each side is then centred on its own mean. None goes by the dataset, if that knows. Otherwise the
            sides are centred if the differences then fall into two clusters. The labels have no say in it.
    """

    traits = Traits(pairs=True, optimal=False)
    tasks = ("binary",)

    sides: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_choice("sides", True, False)

    def find(self, pairs: TrainingPairs, key: Key) -> tuple[Array, Array, Array, int]:
        """From the pairs and a key for its start: a direction [width], the mean row's logit, its `Ending` and steps."""
        raise NotImplementedError

    def cost(self, shape: Shape) -> Cost:
        return Cost(0, (3 * LANCZOS_STEPS + shape.outputs) * shape.width + 64 * shape.examples)

    @classmethod
    def fit_layer(cls, probes: Sequence[Self], x: Features, fits: Fits) -> list[Fitted]:
        return [batched(lambda fit: probes[0]._fit_one(x, fit), fits)] * len(probes)

    def _fit_one(self, x: Features, fit: Fits) -> Fitted:
        pairs = TrainingPairs.of(x, fit, self.scaling)
        centred = _has_sides(pairs, fit.key) if self.sides is None else self.sides
        w, middle, ended, steps = self.find(pairs._replace(centred=jnp.float32(centred)), derive(fit.key, 0))
        scores = x.project(w[None])[0]
        members = jnp.abs(pairs.side)
        mean = scores @ members / members.sum()
        y = jnp.nan_to_num(fit.y)
        counted = known(fit.y) * members[None]
        y -= (y * counted).sum(1, keepdims=True) / counted.sum(1, keepdims=True)
        sign = jnp.where((y * counted) @ (scores - mean) < 0, -1, 1).astype(jnp.float32)
        weights = {"kernel": w[:, None] * sign[None], "bias": (middle - mean) * sign}
        endings, counts = (jnp.full(len(y), value, jnp.int32) for value in (ended, steps))
        return Fitted(weights, endings, counts, sign * jnp.nan, sign * jnp.nan)


def _has_sides(pairs: TrainingPairs, key: Key) -> Array:
    """Whether the differences still show a concept once their mean is removed: a direction with two clusters."""
    leading = pairs.leading(derive(key, 0))
    # The largest variance that noise alone would show, by Marchenko and Pastur.
    noise = pairs.spread(derive(key, 1)) * jnp.square(1 + jnp.sqrt(pairs.x.shape[1] / pairs.number))
    along = pairs.differences(leading.direction[None])[0] * (pairs.side > 0)
    along *= lax.rsqrt(jnp.square(along).sum() / pairs.number)
    # Kurtosis less squared skewness is 1 for two points and 3 for a normal distribution, give or take this error.
    flatness = (along**4).sum() / pairs.number - jnp.square((along**3).sum() / pairs.number)
    return (leading.variance > 1.25 * noise) & (flatness < 3 - 2 * jnp.sqrt(24 / (pairs.number + 50)))


@dataclass(frozen=True, kw_only=True)
class PairPCA(ContrastProbe):
    """The leading direction of the differences within pairs. Scores are in standard deviations, and not logits.

    It reads the features in their own units under any `scaling`, of which "robust" leaves out pairs with an outlier.

    >>> import probing_jax
    >>> probe = probing_jax.PairPCA(sides=False)
    """

    kind = "pca"
    traits = Traits(pairs=True, optimal=False, calibrated=False)

    def find(self, pairs: TrainingPairs, key: Key) -> tuple[Array, Array, Array, int]:
        w, variance, converged = pairs.leading(key)
        w = pairs.without_sides(w, jnp.ones_like(w)) * jnp.where(variance > 0, lax.rsqrt(variance), 0)
        ended = jnp.where(converged | (variance == 0), Ending.CONVERGED, Ending.OUT_OF_STEPS)
        return w, jnp.float32(0), ended, min(len(w), LANCZOS_STEPS)


@dataclass(frozen=True, kw_only=True)
class CCS(ContrastProbe):
    """Contrast-consistent search, from Burns et al., "Discovering Latent Knowledge in Language Models".

    On normalised features, it minimises (p + q - 1)^2 + min(p, q)^2, where p and q are the probabilities of the two
    members.

    Attributes:
        restarts: random starts, which train together. The one with the lowest loss is kept.
        epochs: steps of AdamW, each on all pairs.
        learning_rate, weight_decay: AdamW's. The decay is strong, since a wide layer can be consistent about noise.

    >>> import probing_jax
    >>> probe = probing_jax.CCS(restarts=20, epochs=1000, sides=True)
    """

    kind = "ccs"

    restarts: int = 10
    epochs: int = 300
    learning_rate: float = 0.01
    weight_decay: float = 3.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_count("restarts", 1)
        self._require_count("epochs", 1)
        self._require_between("learning_rate", 0)
        self._require_between("weight_decay", 0, or_low=True)

    def cost(self, shape: Shape) -> Cost:
        return Cost(0, super().cost(shape).each + 8 * self.restarts * (shape.examples + shape.width))

    def find(self, pairs: TrainingPairs, key: Key) -> tuple[Array, Array, Array, int]:
        members = jnp.abs(pairs.side)
        width = pairs.x.shape[1]
        inverse = pairs.inverse_spread()

        def losses(scores: Array, b: Array) -> Array:
            p = jax.nn.sigmoid(pairs.normalised(scores) + b[:, None])
            q = lax.stop_gradient(p[:, pairs.partner])  # Each pair comes twice, and so gives each member its gradient.
            return (jnp.square(p + q - 1) + jnp.square(jnp.minimum(p, q))) @ members / pairs.number

        def step(_: Array, state: tuple) -> tuple:
            params, moments = state
            scores = pairs.x.project(params[0] * inverse[None])
            by_score, by_bias = jax.grad(lambda at: losses(*at).sum())((scores, params[1]))
            updates, moments = optimizer.update(
                (pairs.x.accumulate(by_score) * inverse[None], by_bias), moments, params
            )
            return optax.apply_updates(params, updates), moments

        optimizer = optax.adamw(self.learning_rate, weight_decay=self.weight_decay)
        shapes = (self.restarts, width), (self.restarts,)
        start = tuple(uniform(derive(key, 1 + i), shape, width**-0.5) for i, shape in enumerate(shapes))
        w, b = lax.fori_loop(0, self.epochs, step, (start, optimizer.init(start)))[0]
        best = losses(pairs.x.project(w * inverse[None]), b).argmin()
        ended = jnp.int32(Ending.SCHEDULE_DONE)
        return pairs.without_sides(w[best] * inverse, jnp.square(inverse)), b[best], ended, self.epochs
