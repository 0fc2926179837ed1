"""A fitted probe as a Flax module on raw activations, with its preprocessing and the mean over its folds inside."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Bool, Float

from probing_jax.probes.base import Probe
from probing_jax.probes.members import Member, merged_layers
from probing_jax.probes.networks import linear
from probing_jax.probes.trainable import Trainable
from probing_jax.solvers.fits import Weights
from probing_jax.solvers.ops import in_float32
from probing_jax.solvers.ragged import SHORTEST, Packed
from probing_jax.solvers.token_scale import TokenScale


class Constant(nnx.Variable):
    """An array of the preprocessing. It is no `nnx.Param`, so further training leaves it alone."""


def as_module(probe: Probe, fits: Sequence[Member], has_axis: bool) -> nnx.Module:
    """`has_axis` says whether the logits keep their last axis, that of the outputs."""
    layers = merged_layers(probe, fits)
    if layers is None:
        return MeanOfFolds([FoldModule(probe, fit) for fit in fits], has_axis)
    centre = fits[0].centre.astype(np.float32)
    layers[0] = layers[0][0], layers[0][1] + centre @ layers[0][0]
    return LayerStack(centre, [linear(*layer) for layer in layers], has_axis)


class LayerStack(nnx.Module):
    """A linear probe or an MLP: `layers`, with a ReLU between two. The folds' hidden units stand side by side.

    `centre` is subtracted first and not folded into the bias, since float32 has no digits to spare for offsets.
    """

    def __init__(self, centre: np.ndarray, layers: Sequence[nnx.Linear], has_axis: bool) -> None:
        self.centre = Constant(jnp.asarray(centre))
        self.layers = nnx.List(layers)
        self.has_axis = has_axis

    @in_float32
    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch outputs"]:
        x = jnp.asarray(x, jnp.float32)
        x -= jnp.broadcast_to(self.centre[...], x.shape)
        for i, layer in enumerate(self.layers):
            x = layer(nnx.relu(x) if i else x)
        return x if self.has_axis else x[..., 0]


class MeanOfFolds(nnx.Module):
    """Any other probe. One that reads tokens also takes [batch, tokens, width], and a mask of the real ones."""

    def __init__(self, folds: Sequence["FoldModule"], has_axis: bool) -> None:
        self.folds = nnx.List(folds)
        self.has_axis = has_axis

    @in_float32
    def __call__(
        self, x: Float[Array, "batch *tokens width"], mask: Bool[Array, "batch tokens"] | None = None
    ) -> Float[Array, "batch outputs"]:
        logits: Any = sum(fold(jnp.asarray(x, jnp.float32), mask) for fold in self.folds)
        return logits if self.has_axis else logits[..., 0]


class OnSeveralLayers(nnx.Module):
    """Sets the layers along its input's first axis side by side."""

    def __init__(self, probe: Any) -> None:
        self.probe = probe

    def __call__(self, x: Float[Array, "layers batch *tokens width"], *mask: Array) -> Float[Array, "batch outputs"]:
        return self.probe(jnp.concatenate(list(x), axis=-1), *mask)


class FoldModule(nnx.Module):
    """One fit's part in the mean. `network` is the module that was trained, or the weights where there is none."""

    def __init__(self, probe: Probe, fit: Member) -> None:
        self.probe = probe
        self.centre = _constant(fit.centre)
        self.mean = _constant(fit.weights.get("mean", 0 * fit.centre))
        self.inverse = _constant(fit.weights["inverse"]) if "inverse" in fit.weights else None
        self.share = _constant(fit.share)
        self.offset = _constant(fit.offset)
        self.network = _network(probe, fit.weights, len(fit.centre))

    def __call__(self, x: Array, mask: Array | None) -> Float[Array, "batch outputs"]:
        x -= jnp.broadcast_to(self.centre[...], x.shape)
        if self.probe.traits.tokens:
            logits = self._texts(x if x.ndim == 3 else x[:, None], mask)
        elif isinstance(self.network, nnx.Module):
            logits = self._forward(x if self.inverse is None else x * self.inverse[...][None])
        else:
            weights = jax.tree.map(lambda a: a[...], self.network, is_leaf=lambda a: isinstance(a, nnx.Variable))
            logits = self.probe.apply(weights, x)
        return self.share[...][None] * logits + self.offset[...][None]

    def _texts(self, x: Float[Array, "batch tokens width"], mask: Array | None) -> Array:
        mask = jnp.ones(x.shape[:2], bool) if mask is None else jnp.asarray(mask, bool)
        x = jnp.where(mask[..., None], x, 1)  # Padding may hold anything.
        if self.inverse is not None:
            x = jax.vmap(TokenScale(self.mean[...], self.inverse[...]).__call__)(x)
        if self.probe.mixes_rows:  # type: ignore[attr-defined]
            more = (0, 0), (0, max(SHORTEST - x.shape[1], 0))
            return self._forward((jnp.pad(x * mask[..., None], (*more, (0, 0))), jnp.pad(mask, more)))

        def one(values: Array, real: Array) -> Array:
            position = jnp.where(real, jnp.cumsum(real, dtype=jnp.int32) - 1, 0)
            return self._forward(Packed(values, (~real).astype(jnp.int32), position, real.sum(keepdims=True)))[0]

        return jax.vmap(one)(x, mask)

    def _forward(self, inputs: Any) -> Array:
        # On a copy, since a user's module may record things as it runs, which a transformation forbids.
        return self.probe.forward(nnx.clone(self.network), inputs)  # type: ignore[attr-defined]


def _network(probe: Probe, weights: Weights, width: int) -> Any:
    if isinstance(probe, Trainable) and type(probe).restored is not Trainable.restored:
        return probe.restored(weights, width)[0]
    return nnx.data(jax.tree.map(lambda a: nnx.Param(jnp.asarray(a)), weights))


def _constant(values: np.ndarray) -> Constant:
    return Constant(jnp.asarray(values, jnp.float32))
