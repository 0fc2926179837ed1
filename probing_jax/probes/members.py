"""A saved probe is a mean of fits. These are its parts, and the forms that they take together."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from probing_jax.probes.base import Layers, Probe
from probing_jax.solvers.fits import Weights


class Member(NamedTuple):
    """One fit's part in a mean of fits: `share * apply(weights, x - centre) + offset`."""

    weights: Weights
    centre: Float[np.ndarray, " width"]
    share: Float[np.ndarray, " outputs"]  # Zero for an output that it did not learn.
    offset: Float[np.ndarray, " outputs"]  # NaN for one that no fit learnt.


def members(outcome: Mapping[str, Any], chosen: Sequence[int]) -> list[Member]:
    """The chosen fits of one of the trainer's outcomes, in float64, without those that failed."""
    offset, spread = outcome["offset"][chosen], outcome["spread"][chosen]
    sound = np.isfinite(offset)
    share = sound / np.maximum(sound.sum(0), 1)
    offset = np.where(sound.any(0), share * np.nan_to_num(offset), np.nan)

    def weights(fit: int) -> Weights:
        return jax.tree.map(lambda a: np.nan_to_num(a[fit]).astype(float) if a.dtype.kind == "f" else a[fit], stored)

    stored = outcome["weights"]
    return [
        Member(weights(fit), outcome["centre"][fit].astype(float), share[i] * spread[i], offset[i])
        for i, fit in enumerate(chosen)
        if sound[i].any()
    ]


def merged_layers(probe: Probe, fits: Sequence[Member]) -> Layers | None:
    """The fits as one stack on raw activations. Side by side, their hidden layers make one wider layer."""
    stacks = []
    for fit in fits:
        if (layers := probe.as_layers(fit.weights)) is None:
            return None
        layers[0] = layers[0][0], layers[0][1] - fit.centre @ layers[0][0]
        layers[-1] = layers[-1][0] * fit.share, layers[-1][1] * fit.share + fit.offset
        stacks.append(layers)
    *hidden, (kernels, biases) = (zip(*layer, strict=True) for layer in zip(*stacks, strict=True))
    kernel = np.concatenate(kernels) if hidden else np.sum(kernels, axis=0)
    return [*((np.concatenate(k, axis=1), np.concatenate(b)) for k, b in hidden), (kernel, np.sum(biases, axis=0))]


def run_layers(layers: Layers, x: Float[np.ndarray, "rows width"]) -> Float[np.ndarray, "rows outputs"]:
    """In NumPy, so that a saved probe starts no device."""
    for i, (kernel, bias) in enumerate(layers):
        x = (x.clip(0) if i else x) @ kernel + bias
    return x
