"""Moving every token along a probe's direction, as a model computes it."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from extract.probe_hooks import ProbeSite, TorchProbe
from probing_jax.errors import InputError


def shifted(site: ProbeSite, contrast: Float[np.ndarray, " outputs"], rise: float) -> AbstractContextManager[Any]:
    """Adds the shortest vector that raises the score by `rise`, going by its gradient at each token."""
    probe = site.probe
    if probe.pooling:
        raise InputError(f"The {probe.pooling} probe scores whole texts, and has no direction. Steer with another.")
    if probe.own:
        raise InputError(
            "A network of your own has no PyTorch form to take a gradient of. Steer with a built-in probe."
        )
    if probe.site == "router":
        raise InputError("A router has chosen its experts before its logits can be shifted. Steer at another site.")
    *hidden, (kernel, bias) = probe.layers
    network = TorchProbe(replace(probe, layers=[*hidden, (kernel @ contrast[:, None], bias[..., :1])]))

    def shift(x: Tensor) -> Tensor:
        layers = network.on(x.device).layers
        slope = layers[-1][0][0].T
        with torch.autocast(x.device.type, enabled=False):
            if hidden:
                is_on = (x.detach()[..., site.columns] - network.centre[0]) @ layers[0][0][0] + layers[0][1][0] > 0
                slope = (is_on * slope) @ layers[0][0][0].T
        moved = x.clone()
        moved[..., site.columns] += rise * slope / slope.square().sum(-1, keepdim=True).clamp(min=1e-30)
        return moved

    return site.hooked(shift, first=True)  # so that a monitor of the same site sees it
