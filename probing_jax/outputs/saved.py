"""Probes that a run has saved, ready to score raw activations."""

import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import expit, softmax

from probing_jax.activations.dump import Dump
from probing_jax.errors import InputError
from probing_jax.outputs.checkpoints import PLAN_FILE, Checkpoints
from probing_jax.solvers.fits import first_layer
from probing_jax.support.files import StrPath, write_atomically


@dataclass(frozen=True, eq=False, repr=False)
class FittedProbe:
    """One probe, with its scaling folded into the weights. It needs only NumPy to score."""

    name: str
    layer: int
    task: str
    label_names: tuple[str, ...]
    classes: tuple[Any, ...]
    has_probabilities: bool
    _layers: Sequence[tuple[np.ndarray, np.ndarray]]  # Kernel and bias in float64, with a ReLU between two.
    _reading: Mapping[str, Any] | None = None  # Of the dump that it was fitted on.

    def __repr__(self) -> str:
        return f"FittedProbe({self.name!r}, layer={self.layer}, task={self.task!r})"

    def decision_function(self, x: Any) -> np.ndarray:
        """Logits, or predictions for regression: [examples], or [examples, labels or classes] if there are several."""
        values = self._check(x)
        for i, (kernel, bias) in enumerate(self._layers):
            values = (np.maximum(values, 0) if i else values) @ kernel + bias
        return values[..., 0] if values.shape[-1] == 1 and self.task != "multilabel" else values

    def predict_proba(self, x: Any) -> np.ndarray:
        """As in scikit-learn: [examples, classes], so two columns for a binary task; or [examples, labels]."""
        if not self.has_probabilities:
            raise InputError(f"The scores of this {self.name} probe are not logits. Call decision_function or predict.")
        logits = self.decision_function(x)
        if self.task == "multiclass":
            return softmax(logits, axis=-1)
        return np.stack([expit(-logits), expit(logits)], axis=-1) if self.task == "binary" else expit(logits)

    def predict(self, x: Any) -> np.ndarray:
        """One of `classes`; zeros and ones for several labels (NaN for one that was not learnt); or numbers."""
        logits = self.decision_function(x)
        if self.classes:
            return np.array(self.classes)[logits.argmax(-1) if self.task == "multiclass" else (logits > 0).astype(int)]
        return logits if self.task == "regression" else np.heaviside(logits, 0)

    def gradient(self, x: Any) -> np.ndarray:
        """Of each logit with respect to the activations, [examples, outputs, width]. Constant for a linear probe."""
        values, (kernel, bias) = self._check(x), self._layers[0]
        if len(self._layers) == 1:
            return np.broadcast_to(kernel.T, (*values.shape[:-1], *kernel.T.shape))
        return ((values @ kernel + bias > 0)[..., None, :] * self._layers[1][0].T) @ kernel.T

    def export(self, path: StrPath) -> None:
        """Writes a safetensors file: the state dict of `nn.Linear`, or of `nn.Sequential(Linear, ReLU, Linear)`."""
        from safetensors.numpy import save

        prefixes, tensors = [""] if len(self._layers) == 1 else ["0.", "2."], {}
        for prefix, (kernel, bias) in zip(prefixes, self._layers, strict=True):
            tensors[f"{prefix}weight"] = np.ascontiguousarray(kernel.T, np.float32)
            tensors[f"{prefix}bias"] = bias.astype(np.float32)
        file = Path(path).expanduser()
        if file.exists():
            raise InputError(f"{file} already exists, and would be overwritten. Give a new name.")
        write_atomically(file, save(tensors, {"probe": self.name, "layer": str(self.layer), "task": self.task}))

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
        width = len(self._layers[0][0])
        if values.ndim not in (1, 2) or values.shape[-1] != width:
            raise InputError(
                f"This probe scores the activations of layer {self.layer}, [examples, {width}], but these have shape "
                f"{list(values.shape)}."
            )
        if not np.isfinite(values).all():
            raise InputError("The activations hold NaN or infinity, so they cannot be scored.")
        return values


def load_probe(
    output_dir: StrPath,
    layer: int | str = "best",
    probe: str = "logistic",
    *,
    model: str | None = None,
    dataset: str | None = None,
    experiment: str | None = None,
    fold: int | None = None,
) -> FittedProbe:
    """The probe that was refitted on all rows, if the run has one, or else the mean logit of its folds' probes.

    Args:
        layer: a block number, or "best". The result's `layer` says which that is.
        model, dataset, experiment: needed only where the run holds several.
        fold: take the probe that held out this fold.
    """
    plans = saved_plans(output_dir, model=model, dataset=dataset, experiment=experiment)
    if len(plans) > 1:
        raise InputError(
            f"{output_dir} holds probes for {_listed(plans)}. Pick one with model=, dataset= and experiment=."
        )
    return read_probe(plans[0], layer, probe, fold)


def saved_plans(output_dir: StrPath, **wanted: str | None) -> list[Checkpoints]:
    if not isinstance(output_dir, str | os.PathLike):
        raise InputError("Probes are loaded from a folder. Give sweep an output_dir, and pass that.")
    stores = [Checkpoints(file.parent) for file in sorted(Path(output_dir).expanduser().glob(f"probes/*/{PLAN_FILE}"))]
    if not stores:
        raise InputError(f"{output_dir} holds no saved probes. Give the output folder of a sweep or a transfer.")
    wanted = {name: value for name, value in wanted.items() if value is not None}
    if matching := [store for store in stores if wanted.items() <= store.read().items()]:
        return matching
    raise InputError(f"{output_dir} holds no probes for {wanted}. It has {_listed(stores)}.")


def read_probe(store: Checkpoints, layer: int | str, name: str, fold: int | None = None) -> FittedProbe:
    about = store.read()
    names, layers = about["settings"]["probes"], about["settings"]["layers"]
    if name not in names:
        raise InputError(f"There is no probe {name!r} in {store.folder}. It has {', '.join(names)}.")
    number: Any = about.get("best_layers", {}).get(name) if layer == "best" else layer
    if isinstance(number, int | np.integer) and number < 0:
        number += about["depth"]
    if number is not None and number not in layers:
        raise InputError(f'There is no layer {layer!r} in {store.folder}. Choose "best" or one of {layers}.')
    if number is None or not store.has(number):
        raise InputError(f"The run that wrote {store.folder} has not finished. Repeat its command to resume it.")
    fits = about["fits"]
    if fold is None:
        chosen = [i for i, fit in enumerate(fits) if fit["role"] == "refit"] or list(range(len(fits)))
    elif not (chosen := [i for i, fit in enumerate(fits) if (fit["role"], fit["fold"]) == ("real", fold)][:1]):
        folds = sorted({fit["fold"] for fit in fits if fit["role"] == "real"})
        raise InputError(f"There is no fold {fold!r} in {store.folder}. It has {folds}.")
    merged = merge_fits(store.load(number, names)[name], chosen)
    if np.isnan(merged[-1][1]).all():
        raise InputError(f"The {name} probe of layer {number} diverged, or had one class to learn from. Take another.")
    task, label_names, classes = about["task"], tuple(about["label_names"]), _as_values(about["classes"])
    logits = task != "regression" and name not in about["uncalibrated"]
    return FittedProbe(name, int(number), task, label_names, classes, logits, merged, about.get("reading"))


def _as_values(classes: Sequence[str]) -> tuple[Any, ...]:
    """Classes are stored as text. Truth values and numbers become so again, and compare equal to the labels."""
    if {name.lower() for name in classes} == {"false", "true"}:
        return tuple(name.lower() == "true" for name in classes)
    for kind in (int, float):
        with suppress(ValueError):
            if [str(kind(name)) for name in classes] == list(classes):
                return tuple(map(kind, classes))
    return tuple(classes)


def merge_fits(outcome: Mapping[str, np.ndarray], chosen: list[int]) -> list[tuple[np.ndarray, np.ndarray]]:
    """One network on raw activations whose logits are the mean of those of the chosen fits that succeeded."""
    parts = ("kernel", "bias", "centre")
    weights: Any = {name: value[chosen].astype(np.float64) for name, value in outcome.items() if name.endswith(parts)}
    first_kernel, first_bias = first_layer(weights)
    weights[first_bias] -= np.einsum("fw,fwo->fo", weights["centre"], weights[first_kernel])
    sound = np.isfinite(weights["bias"])
    share = sound / np.maximum(sound.sum(0), 1)
    kernel, bias = np.nan_to_num(weights["kernel"]) * share[:, None], (np.nan_to_num(weights["bias"]) * share).sum(0)
    bias[~sound.any(0)] = np.nan
    layers = [(kernel.sum(0), bias)]
    if "hidden_kernel" in weights:  # Side by side, the hidden layers make one wider layer.
        useful = sound.any(1) | ~sound.any()
        hidden = np.concatenate(weights["hidden_kernel"][useful], axis=1), weights["hidden_bias"][useful].ravel()
        layers = [hidden, (np.concatenate(kernel[useful]), bias)]
    return layers


def _listed(stores: Sequence[Checkpoints]) -> str:
    return "; ".join("{model}, {dataset} ({experiment})".format(**store.read()) for store in stores)
