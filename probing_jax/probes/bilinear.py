"""A probe of two spans that can see whether they match, which no linear probe can."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float

from probing_jax.errors import InputError
from probing_jax.probes.base import Shape, Traits
from probing_jax.probes.batches import Batches, Size, VectorBatches
from probing_jax.probes.networks import linear
from probing_jax.probes.trainer import GradientProbe
from probing_jax.solvers.fits import Weights
from probing_jax.solvers.streams import Key, derive, uniform


class BilinearNetwork(nnx.Module):
    """`first` reads the start of a row and `second` its end. `head` weighs their products, beside a linear `skip`."""

    def __init__(self, first: nnx.Linear, second: nnx.Linear, head: nnx.Linear, skip: nnx.Linear) -> None:
        self.first = first
        self.second = second
        self.head = head
        self.skip = skip

    def __call__(self, x: Float[Array, "rows width"]) -> Float[Array, "rows outputs"]:
        span = self.first.in_features
        return self.head(self.first(x[:, :span]) * self.second(x[:, -span:])) + self.skip(x)


@dataclass(frozen=True)
class Bilinear(GradientProbe):
    """`((a U) * (b V)) H + x W + c`, where a row x is the first span's vector a and then the second's, b.

    U and V are [width / 2, rank], so each output is a bilinear form of that rank plus a linear probe. It takes the
    settings of `Trainable`. A list for `rank` makes a probe of each.

    >>> import probing_jax
    >>> probe = probing_jax.Bilinear(rank=16, epochs=20)
    """

    kind = "bilinear"

    rank: int | Sequence[int] = 64
    _: KW_ONLY
    schedule: str = "cosine"
    epochs: int | None = None
    patience: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_counts("rank", 1)

    def span_width(self, width: int) -> int:
        if width % 2:
            raise InputError(
                f"The bilinear probe reads two spans' vectors side by side, but these have the odd width {width}. Give "
                "second_span_column (--second_span_column), or choose another probe."
            )
        return width // 2

    def module(self, width: int, outputs: int, key: Key) -> BilinearNetwork:
        """U and V start alike, so that each product begins as a measure of how well the spans match."""
        rank: Any = self.rank
        span = self.span_width(width)
        factor = uniform(derive(key, 0), (span, rank), span**-0.5)
        head = uniform(derive(key, 1), (rank, outputs), rank**-0.5)
        skip = linear(jnp.zeros((width, outputs), jnp.float32), jnp.zeros(outputs, jnp.float32))
        return BilinearNetwork(linear(factor, None), linear(factor, None), linear(head, None), skip)

    def usual_learning_rate(self, size: Size) -> float:
        """Its logits are a product of three weights, which a lower rate would leave too small against their decay."""
        return 0.15 * size.width**-0.5

    def logit_offset(self, data: Batches) -> Array:
        return data.prior_logits()

    def weights(self, module: BilinearNetwork, data: VectorBatches, key: Key) -> Weights:
        inverse = data.unprepare(jnp.ones((data.size.width, 1), jnp.float32))
        span = module.first.in_features
        skip: Any = module.skip
        return {
            "first": inverse[:span] * module.first.kernel[...],
            "second": inverse[-span:] * module.second.kernel[...],
            "head": module.head.kernel[...],
            "kernel": inverse * skip.kernel[...],
            "bias": skip.bias[...] + self.logit_offset(data),
        }

    def apply(self, weights: Weights, x: Array) -> Array:
        """`BilinearNetwork` on plain arrays, so that a saved probe runs in NumPy."""
        span = len(weights["first"])
        products = (x[:, :span] @ weights["first"]) * (x[:, -span:] @ weights["second"])
        return products @ weights["head"] + super().apply(weights, x)

    @property
    def traits(self) -> Traits:
        return replace(super().traits, linear=False)

    def floats(self, shape: Shape) -> int:
        examples, width, outputs = shape
        rank: Any = self.rank
        rows = (shape.block or examples) * (width + 4 * rank)
        return rows + examples * (16 + 8 * outputs) + 9 * (width + rank) * (rank + outputs)


@dataclass(frozen=True)
class Quadratic(Bilinear):
    """The same on one span alone, which both factors read."""

    def span_width(self, width: int) -> int:
        return width
