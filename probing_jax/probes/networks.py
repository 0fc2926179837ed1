"""The Flax modules of the built-in probes. Each describes one probe; the trainer adds the axes of layers and folds."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float, Int

from probing_jax.backend.devices import platform
from probing_jax.solvers.streams import Key, derive, row_bits, uniform


class TwoLayerNetwork(nnx.Module):
    """A ReLU layer, dropout, and a linear head."""

    def __init__(self, hidden: nnx.Linear, head: nnx.Linear, dropout: float = 0.0) -> None:
        self.hidden = hidden
        self.head = head
        self.dropout = dropout

    def __call__(
        self, x: Float[Array, "rows width"], key: Key | None = None, places: Int[Array, " rows"] | None = None
    ) -> Float[Array, "rows outputs"]:
        """Dropout needs a `key`. Where `x` is part of a batch, its `places` in that give it the batch's dropout."""
        units = nnx.relu(self.hidden(x))
        if self.dropout and key is not None:
            draws = row_bits(key, jnp.arange(len(x)) if places is None else places, units.shape[1])
            units = jnp.where(draws >= jnp.uint32(self.dropout * 2**32), units / (1 - self.dropout), 0)
        return self.head(units)


class TokenNetwork(nnx.Module):
    """A ReLU layer on each token, from which each head takes a query, and a value for each output."""

    def __init__(self, hidden: nnx.Linear, queries: nnx.Linear, values: nnx.Linear, bias: Array) -> None:
        self.hidden = hidden
        self.queries = queries
        self.values = values
        self.bias = nnx.Param(bias)

    def __call__(
        self, x: Float[Array, "tokens width"]
    ) -> tuple[Float[Array, "tokens heads"], Float[Array, "tokens heads outputs"]]:
        units = nnx.relu(self.hidden(x))
        return self.queries(units), self.values(units).reshape(len(x), self.queries.out_features, -1)


def linear(kernel: Float[Any, "inputs outputs"], bias: Float[Any, " outputs"] | None, **options: Any) -> nnx.Linear:
    """An `nnx.Linear` with these weights, in float32."""
    return nnx.Linear(
        *kernel.shape,
        use_bias=bias is not None,
        kernel_init=lambda *_: jnp.asarray(kernel, jnp.float32),
        bias_init=lambda *_: jnp.asarray(bias, jnp.float32),
        rngs=nnx.Rngs(0),
        **options,
    )


def pytorch_init(inputs: int, outputs: int, key: Key) -> tuple[Array, Array]:
    """A kernel and a bias as PyTorch starts them: uniform within 1 / sqrt(inputs)."""
    bound = inputs**-0.5
    return uniform(derive(key, 0), (inputs, outputs), bound), uniform(derive(key, 1), (outputs,), bound)


def first_layer_product(x: Array, kernel: Array, *_: Any, **__: Any) -> Array:
    """A `dot_general` for training. XLA uses a processor's bfloat16 instructions only on arrays of that type."""
    narrow = jax.config.values["jax_default_matmul_precision"] == "bfloat16"
    return _bfloat16_product(x, kernel) if narrow else x @ kernel


@jax.custom_vjp
def _bfloat16_product(x: Array, kernel: Array) -> Array:
    """For a constant `x`."""
    return jnp.dot(x.astype(jnp.bfloat16), kernel.astype(jnp.bfloat16), preferred_element_type=jnp.float32)


def _kernel_gradient(x: Array, cotangent: Array) -> tuple[None, Array]:
    narrow = x.astype(jnp.bfloat16)
    transposed = _transposed_in_strips(narrow) if platform() == "cpu" else narrow.T
    return None, _bfloat16_product(transposed, cotangent)


def _transposed_in_strips(x: Array) -> Array:
    """XLA would fold a plain `x.T` into the product, which a CPU then takes in float32, at a third of the speed."""
    rows, width = x.shape
    return x.reshape(rows, -1, math.gcd(width, 32)).transpose(1, 2, 0).reshape(width, rows)


_bfloat16_product.defvjp(lambda x, kernel: (_bfloat16_product(x, kernel), x), _kernel_gradient)
