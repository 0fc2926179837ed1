"""Fitted probes of every kind with random weights, which need no training."""

import numpy as np

from probing_jax import FittedProbe
from probing_jax.probes.base import KINDS, Probe
from probing_jax.probes.members import Member
from tests.tiny_models import WIDTH


class Squashed(Probe):
    """As a network of the user's."""

    def apply(self, weights, x):
        return np.tanh(super().apply(weights, x) / 10)


def made_up(kind="linear", outputs=1, layers=(1,), reading=None, width=WIDTH, **fields):
    """The mean of two fits."""
    width *= len(layers)
    normal = np.random.default_rng(0).normal
    is_sequence = kind in ("attention", "multimax", "rolling")

    def member():
        shapes = {"kernel": (width, outputs), "bias": outputs}
        if kind == "mlp":
            shapes |= {"hidden_kernel": (width, 5), "hidden_bias": 5, "kernel": (5, outputs)}
        if is_sequence:
            shapes |= {"kernel": (width, 5), "hidden_bias": 5, "queries": (5, 2), "values": (5, 2, outputs)}
        weights = {name: normal(size=shape) / 2 for name, shape in shapes.items()}
        if is_sequence:
            weights = {"network": weights, "mean": normal(size=width), "inverse": np.exp(normal(size=width))}
        return Member(weights, normal(size=width), np.exp(normal(size=outputs)), normal(size=outputs))

    probe = {"linear": Probe, "own": Squashed, **KINDS}[kind]()
    fields["_several"] = layers if layers[1:] else ()
    task, names = "binary" if outputs == 1 else "multilabel", tuple("abc"[:outputs])
    layer, classes = "mix" if layers[1:] else layers[0], ("no", "yes") if outputs == 1 else ()
    return FittedProbe(kind, layer, task, names, classes, True, probe, [member(), member()], reading, **fields)
