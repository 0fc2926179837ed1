"""A probe with one hidden layer."""

from dataclasses import KW_ONLY, dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float

from probing_jax.probes.base import Layers, Shape
from probing_jax.probes.gradient import GradientProbe
from probing_jax.solvers.features import Features, Scaling
from probing_jax.solvers.fits import Weights
from probing_jax.solvers.streams import bits, derive, uniform


class Network(nnx.Module):
    """Also runs on NumPy arrays, in their precision, so that a saved probe needs no device."""

    def __init__(self, hidden_kernel: Array, hidden_bias: Array, kernel: Array, bias: Array) -> None:
        self.hidden_kernel, self.hidden_bias = nnx.Param(hidden_kernel), nnx.Param(hidden_bias)
        self.kernel, self.bias = nnx.Param(kernel), nnx.Param(bias)

    @classmethod
    def drawn(cls, width: int, hidden: int, outputs: int, key: Array) -> "Network":
        """Starts as PyTorch's layers do, uniform within 1 / sqrt(inputs)."""
        sizes = enumerate([(width, hidden), (hidden, outputs)])
        parts = [(i, j, size[j:], size[0] ** -0.5) for i, size in sizes for j in (0, 1)]
        return cls(*(uniform(derive(derive(key, i), j), shape, bound) for i, j, shape, bound in parts))

    def __call__(self, x: Float[Array, "rows width"], dropout: float = 0, key: Array | None = None) -> Array:
        hidden = x @ self.hidden_kernel[...] + self.hidden_bias[...][None]
        hidden = hidden.clip(0) if isinstance(hidden, np.ndarray) else jax.nn.relu(hidden)
        if dropout and key is not None:
            hidden = jnp.where(bits(key, hidden.shape) >= jnp.uint32(dropout * 2**32), hidden / (1 - dropout), 0)
        return hidden @ self.kernel[...] + self.bias[...][None]


@dataclass(frozen=True)
class MLP(GradientProbe):
    """A ReLU layer of `hidden` units (zero: as many as the activations are wide), `dropout`, and a linear layer.

    The training settings are keywords: `scaling`, `optimizer`, `learning_rate`, `weight_decay`, `epochs`,
    `batch_size`, `patience`, `min_delta`, `keep_best`, `loss`, `class_weight` and `schedule`.

    >>> import probing_jax
    >>> probe = probing_jax.MLP(64, dropout=0.1, epochs=50)
    """

    kind = "mlp"
    linear = False

    hidden: int = 256
    _: KW_ONLY
    dropout: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_count("hidden", 0)
        self._require_between("dropout", 0, 1, or_low=True)

    def module(self, width: int, outputs: int, key: Array) -> Network:
        return Network.drawn(width, self.hidden or width, outputs, key)

    def run(self, module: Network, x: Features, scale: Scaling | None, key: Array | None) -> Array:
        return module(x.take() if scale is None else scale(x.take()), self.dropout, key).T

    def weights(self, module: Network, scale: Scaling | None) -> Weights:
        weights = nnx.to_pure_dict(nnx.state(module))
        if scale is not None:
            weights["hidden_kernel"] *= scale.inverse[:, None]
        return weights

    def apply(self, weights: Weights, x: Array) -> Array:
        return Network(**weights)(x)

    def as_layers(self, weights: Weights) -> Layers | None:
        layers = [(weights["hidden_kernel"], weights["hidden_bias"]), (weights["kernel"], weights["bias"])]
        return layers if type(self).apply is MLP.apply else None

    def floats(self, shape: Shape) -> tuple[int, int]:
        examples, width, outputs = shape
        hidden = self.hidden or width
        activations = examples * (2 * width + hidden * (1 if self.batch_size else 4) + 6 * outputs)
        return 0, activations + 8 * hidden * (width + outputs)
