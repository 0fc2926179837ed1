"""Probes that read every token, from Kramár et al., "Building Production-Ready Probes For Gemini"."""

import itertools
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jaxtyping import Float, Int
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import softmax

from probing_jax.probes.base import Shape, Traits
from probing_jax.probes.batches import Size, TokenBatches
from probing_jax.probes.networks import TokenNetwork, linear
from probing_jax.probes.trainer import GradientProbe
from probing_jax.solvers import pooling
from probing_jax.solvers.fits import Weights
from probing_jax.solvers.ragged import Packed
from probing_jax.solvers.streams import Key, derive, uniform
from probing_jax.solvers.token_scale import FAR


@dataclass(frozen=True)
class SequenceProbe(GradientProbe):
    """A ReLU layer of `hidden` units maps each token to y. Each head has a query q and a value v, and heads add up.

    It takes the settings of `Trainable`. By default it anneals for five epochs, or 300 steps if that is more.
    """

    hidden: int = 64
    heads: int = 10
    _: KW_ONLY
    schedule: str = "cosine"
    epochs: int | None = None
    batch_size: int = 16
    patience: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_count("hidden", 0)
        self._require_count("heads", 1)
        self._require_choice("scaling", "robust", "standardise")

    def pool(self, network: TokenNetwork, texts: Packed) -> Array:
        """What each head gives, [slots, heads, outputs]."""
        raise NotImplementedError

    def pool_text(self, queries: np.ndarray, values: np.ndarray) -> np.ndarray:
        """`pool` for one text, in NumPy: from [tokens, heads, 1] and [tokens, heads, outputs] to [heads, outputs]."""
        raise NotImplementedError

    @property
    def traits(self) -> Traits:
        return replace(super().traits, tokens=True, linear=False)

    def module(self, width: int, outputs: int, key: Key) -> TokenNetwork:
        hidden = self.hidden or width
        return _network(
            kernel=uniform(derive(key, 0), (width, hidden), 0.3 * width**-0.5),
            hidden_bias=jnp.zeros(hidden, jnp.float32),
            queries=uniform(derive(key, 1), (hidden, self.heads), hidden**-0.5),
            values=uniform(derive(key, 2), (hidden, self.heads, outputs), (hidden * self.heads) ** -0.5),
            bias=jnp.zeros(outputs, jnp.float32),
        )

    def forward(self, module: Any, inputs: Packed, key: Key | None = None, places: Array | None = None) -> Array:
        return self.pool(module, inputs).sum(1) + module.bias[...][None]

    def weights(self, module: Any, data: TokenBatches, key: Key) -> Weights:
        network = {
            "kernel": module.hidden.kernel[...],
            "hidden_bias": module.hidden.bias[...],
            "queries": module.queries.kernel[...],
            "values": module.values.kernel[...].reshape(-1, self.heads, data.task.outputs),
            "bias": module.bias[...],
        }
        return {"network": network} | data.texts.scale_weights

    def restored(self, weights: Weights, width: int) -> tuple[TokenNetwork, int]:
        return _network(**weights["network"]), len(weights["network"]["bias"])

    def text_scores(
        self, offsets: Int[np.ndarray, " texts+1"], weights: Weights, x: Float[np.ndarray, "tokens width"]
    ) -> Float[np.ndarray, "texts outputs"]:
        """`score` in NumPy, so that a saved probe starts no device."""
        texts = (self.pool_text(*_tokens(weights, x[start:end])) for start, end in itertools.pairwise(offsets))
        return np.array([heads.sum(0) for heads in texts]) + weights["network"]["bias"]

    def prefix_scores(
        self, weights: Weights, x: Float[np.ndarray, "tokens width"]
    ) -> Float[np.ndarray, "tokens outputs"]:
        """The score of one text up to each token."""
        queries, values = _tokens(weights, x)
        heads = [self.pool_text(queries[:end], values[:end]) for end in range(1, len(x) + 1)]
        return np.sum(heads, axis=1) + weights["network"]["bias"]

    def token_scores(self, weights: Weights, x: Any) -> Any:
        """Each token's logit as a text of its own."""
        return _tokens(weights, x)[1].sum(1) + weights["network"]["bias"]

    def as_layers(self, weights: Weights) -> None:
        return None

    def floats(self, shape: Shape) -> int:
        _, width, outputs = shape
        hidden, values = self.hidden or width, self.heads * (1 + outputs)
        return self._tokens_held(shape) * (2 * width + 3 * hidden + 8 * values) + 8 * hidden * (width + values)

    def usual_shrinkage(self, size: Size, batches: Array, rate: Array | float) -> Array | float:
        # The weights must remember for a hundred steps, or they decay before a rare token has drawn any attention.
        return super().usual_shrinkage(size, jnp.maximum(batches, 50), rate)


def _tokens(weights: Weights, x: Float[np.ndarray, "tokens width"]) -> tuple[np.ndarray, np.ndarray]:
    """`TokenScale` and `TokenNetwork` in NumPy: queries [tokens, heads, 1] and values [tokens, heads, outputs]."""
    network = weights["network"]
    x = (x - weights["mean"]) * weights["inverse"]
    x *= FAR / np.maximum(FAR, np.sqrt(np.square(x).mean(1, keepdims=True)))
    units = (x @ network["kernel"] + network["hidden_bias"]).clip(0)
    return (units @ network["queries"])[..., None], np.tensordot(units, network["values"], 1)


def _network(kernel: Any, hidden_bias: Any, queries: Any, values: Any, bias: Any) -> TokenNetwork:
    """From the stored arrays, whose `values` are [hidden, heads, outputs]."""
    flat = values.reshape(len(values), -1)
    bias = jnp.asarray(bias, jnp.float32)
    return TokenNetwork(linear(kernel, hidden_bias), linear(queries, None), linear(flat, None), bias)


@dataclass(frozen=True)
class Attention(SequenceProbe):
    """A head gives the mean of v . y under softmax(q . y), over all tokens of a text.

    >>> import probing_jax
    >>> probe = probing_jax.Attention(hidden=128, heads=4, epochs=10)
    """

    kind = "attention"

    def pool(self, network: TokenNetwork, texts: Packed) -> Array:
        return pooling.attention_means(*network(texts.values), texts)

    def pool_text(self, queries: np.ndarray, values: np.ndarray) -> np.ndarray:
        return (softmax(queries, axis=0) * values).sum(0)

    def token_scores(self, weights: Weights, x: Any) -> Any:
        """Each token's part in the logit, which is their mean."""
        queries, values = _tokens(weights, x)
        return len(x) * (softmax(queries, axis=0) * values).sum(1) + weights["network"]["bias"]


@dataclass(frozen=True)
class MultiMax(SequenceProbe):
    """A head gives the largest v . y of a text, which a long context cannot dilute.

    >>> import probing_jax
    >>> probe = probing_jax.MultiMax(hidden=128, heads=4, epochs=10)
    """

    kind = "multimax"

    def pool(self, network: TokenNetwork, texts: Packed) -> Array:
        values = network(texts.values)[1]
        best = pooling.best_tokens(lax.stop_gradient(values), texts)
        if 2 * best.size > len(values):
            return jnp.take_along_axis(values, best, axis=0)
        # Only these tokens have a gradient, so running them again spares a backward pass over all.
        units = nnx.relu(network.hidden(texts.values[best.ravel()])).reshape(*best.shape, -1)
        return (units * network.values.kernel[...].T.reshape(1, *best.shape[1:], -1)).sum(-1)

    def pool_text(self, queries: np.ndarray, values: np.ndarray) -> np.ndarray:
        return values.max(0)


@dataclass(frozen=True)
class Rolling(SequenceProbe):
    """A head gives the largest attention mean over the windows of ten tokens.

    >>> import probing_jax
    >>> probe = probing_jax.Rolling(hidden=128, heads=4, epochs=10)
    """

    kind = "rolling"

    def pool(self, network: TokenNetwork, texts: Packed) -> Array:
        return pooling.best_window_means(*network(texts.values), texts)

    def pool_text(self, queries: np.ndarray, values: np.ndarray) -> np.ndarray:
        return _window_means(queries, values)[min(pooling.WINDOW, len(values)) - 1 :].max(0)

    def token_scores(self, weights: Weights, x: Any) -> Any:
        """The logit of the window that ends at each token."""
        return _window_means(*_tokens(weights, x)).sum(1) + weights["network"]["bias"]


def _window_means(queries: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`pooling.window_means` for one text, in NumPy."""

    def windows(a: np.ndarray, filler: float) -> np.ndarray:
        padded = np.pad(a, ((pooling.WINDOW - 1, 0), (0, 0), (0, 0)), constant_values=filler)
        return sliding_window_view(padded, pooling.WINDOW, axis=0)

    return np.einsum("thw,thow->tho", softmax(windows(queries, -np.inf), axis=-1)[:, :, 0], windows(values, 0))
