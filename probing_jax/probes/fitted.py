"""A probe that has been fitted, ready to score raw activations."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy.special import expit, softmax

from probing_jax.activations.dump import Dump
from probing_jax.errors import InputError
from probing_jax.probes.base import Layers, Probe
from probing_jax.solvers.fits import Weights
from probing_jax.support.files import StrPath, write_atomically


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


@dataclass(frozen=True, eq=False, repr=False)
class FittedProbe:
    """What `load_probe` returns. It takes raw activations; the built-in kinds score them with NumPy, in float64.

    >>> import numpy as np, probing_jax
    >>> x = np.random.default_rng(0).normal(size=(100, 4))
    >>> _ = probing_jax.sweep(x, x[:, 0] > 0, ["mass_mean"], output_dir="fitted")
    >>> probe: probing_jax.FittedProbe = probing_jax.load_probe("fitted", probe="mass_mean")
    >>> probe.predict([[3, 0, 0, 0], [-3, 0, 0, 0]]).tolist()
    [True, False]
    """

    name: str
    layer: int
    task: str
    label_names: tuple[str, ...]
    classes: tuple[Any, ...]
    has_probabilities: bool
    _probe: Probe
    _fits: Sequence[Member]
    _reading: Mapping[str, Any] | None = None  # Of the dump that it was fitted on.

    def __repr__(self) -> str:
        return f"FittedProbe({self.name!r}, layer={self.layer}, task={self.task!r})"

    def decision_function(self, x: ArrayLike | Dump) -> Float[np.ndarray, "examples ..."]:
        """Logits, or predictions for regression. There is an axis of labels or classes only if there are several."""
        values = self._check(x)
        rows = np.atleast_2d(values)
        if self._layers and len(self._layers) == 1:
            logits = rows @ self._layers[0][0] + self._layers[0][1]
        else:
            logits = sum(f.share * np.asarray(self._apply(f.weights, rows - f.centre)) + f.offset for f in self._fits)
        logits = logits.reshape(*values.shape[:-1], logits.shape[-1])
        return logits[..., 0] if logits.shape[-1] == 1 and self.task != "multilabel" else logits

    def predict_proba(self, x: ArrayLike | Dump) -> Float[np.ndarray, "examples outputs"]:
        """As in scikit-learn: a column for each class, so two for a binary task; or one for each label."""
        if not self.has_probabilities:
            raise InputError(f"The scores of this {self.name} probe are not logits. Call decision_function or predict.")
        logits = self.decision_function(x)
        if self.task == "multiclass":
            return softmax(logits, axis=-1)
        return np.stack([expit(-logits), expit(logits)], axis=-1) if self.task == "binary" else expit(logits)

    def predict(self, x: ArrayLike | Dump) -> np.ndarray:
        """One of `classes`; zeros and ones for several labels (NaN for one that was not learnt); or numbers."""
        logits = self.decision_function(x)
        if self.classes:
            return np.array(self.classes)[logits.argmax(-1) if self.task == "multiclass" else (logits > 0).astype(int)]
        return logits if self.task == "regression" else np.heaviside(logits, 0)

    def gradient(self, x: ArrayLike | Dump) -> Float[np.ndarray, "examples outputs width"]:
        """Of each logit with respect to the activations. It is the same at every example for a linear probe."""
        values = self._check(x)
        if self._layers:
            (kernel, bias), *rest = self._layers
            if not rest:
                return np.broadcast_to(kernel.T, (*values.shape[:-1], *kernel.T.shape))
            return ((values @ kernel + bias > 0)[..., None, :] * rest[0][0].T) @ kernel.T
        jacobian = jax.vmap(jax.jacrev(lambda row, weights: self._apply(weights, row[None])[0]), (0, None))
        rows = np.atleast_2d(values)
        total = sum(f.share[:, None] * np.asarray(jacobian(rows - f.centre, f.weights)) for f in self._fits)
        return np.reshape(total, (*values.shape[:-1], -1, values.shape[-1]))

    def export(self, path: StrPath) -> None:
        """Writes a safetensors file: the state dict of `nn.Linear`, or of `nn.Sequential(Linear, ReLU, Linear)`."""
        from safetensors.numpy import save

        if not self._layers:
            raise InputError(
                f"The {self.name} probe is a network of your own, which has no PyTorch form. Keep the run's folder, "
                "and give load_probe its builder."
            )
        prefixes, tensors = [""] if len(self._layers) == 1 else ["0.", "2."], {}
        for prefix, (kernel, bias) in zip(prefixes, self._layers, strict=True):
            tensors[f"{prefix}weight"] = np.ascontiguousarray(kernel.T, np.float32)
            tensors[f"{prefix}bias"] = bias.astype(np.float32)
        file = Path(path).expanduser()
        if file.exists():
            raise InputError(f"{file} already exists, and would be overwritten. Give a new name.")
        write_atomically(file, save(tensors, {"probe": self.name, "layer": str(self.layer), "task": self.task}), "path")

    @cached_property
    def _layers(self) -> Layers | None:
        return merged_layers(self._probe, self._fits)

    def _apply(self, weights: Weights, rows: Any) -> Any:
        with jax.default_matmul_precision("float32"), jax.enable_x64(False):
            return self._probe.apply(weights, rows)

    def _check(self, x: Any) -> np.ndarray:
        if isinstance(x, Dump):  # Its first axis counts the layers that it holds, which need not be all.
            if self._reading and (found := x.metadata.differences_from(self._reading)):
                message = f"These activations were not read as those that the probe was fitted on: {'; '.join(found)}."
                warnings.warn(message, stacklevel=3)
            x = x.select([self.layer])[0]
        try:
            values = np.asarray(x.detach().cpu().double() if hasattr(x, "detach") else x, np.float64)
        except (ValueError, TypeError):
            raise InputError("A probe scores arrays of activations. Read texts with extract.activations.") from None
        width = len(self._fits[0].centre)
        if values.ndim not in (1, 2) or values.shape[-1] != width:
            raise InputError(
                f"This probe scores the activations of layer {self.layer}, [examples, {width}], but these have shape "
                f"{list(values.shape)}."
            )
        if not np.isfinite(values).all():
            raise InputError("The activations hold NaN or infinity, so they cannot be scored.")
        return values
