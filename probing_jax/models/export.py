"""A fitted probe as named arrays and a description. It crosses to PyTorch in this form, in memory or as a file.

The file is safetensors. Only the network's weights are tensors, so that PyTorch can load them as a state dict. The rest
is metadata: strings as they are, and other values as JSON. Version 1 has only `probe`, `layer` and `task`.
"""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
from jaxtyping import Float

from probing_jax.activations.extraction import BLOCK_SITES, END_SITES, MODULE_SITE
from probing_jax.errors import InputError
from probing_jax.support.files import StrPath, write_atomically
from probing_jax.support.manifests import refuse_newer

FORMAT_VERSION = 2
SEQUENCES = ("attention", "multimax", "rolling")
_TENSORS = {
    "linear": {"weight", "bias"},
    "mlp": {"0.weight", "0.bias", "2.weight", "2.bias"},
    **dict.fromkeys(
        SEQUENCES, frozenset({"mean", "inverse", "far", "kernel", "hidden_bias", "queries", "values", "bias", "window"})
    ),
}
_STRINGS = ("probe", "layer", "task", "network", "pooling", "revision", "module", "module_tensor")
_OF_READING = ("model", "site", "template", "role")  # repeated at the top, for those who read the file by hand


@dataclass(frozen=True, eq=False, kw_only=True)
class Export:
    """docs/monitor.md describes each field and tensor.

    Attributes:
        network: "linear" or "mlp"; or one of `SEQUENCES`, whose tensors have a first axis of networks that add up.
        layer, layers: the probe's name for what it reads, such as "4" or "stack"; and those blocks. Their vectors, each
            of `width`, stand side by side in the network's input.
        reading: that of the dump that it was fitted on; empty for arrays, whose `depth` is their number of layers.
        spreads: the standard deviation of each output's held-out scores.
        own: in place of `tensors`, a user's network from vectors [tokens, width] to [tokens, outputs]. No file has one.
    """

    tensors: Mapping[str, np.ndarray]
    probe: str
    task: str
    network: str
    layer: str
    layers: Sequence[int]
    width: int
    label_names: Sequence[str]
    classes: Sequence[Any] = ()
    has_probabilities: bool = False
    head: int | None = None
    depth: int | None = None
    pooling: str = "mean"
    reading: Mapping[str, Any] = field(default_factory=dict)
    revision: str | None = None
    module: str | None = None
    module_tensor: str | None = None
    threshold: float | Sequence[float] | None = None
    running_threshold: float | Sequence[float] | None = None
    spreads: Sequence[float] | None = None
    self_test: Mapping[str, Any] | None = None
    sketch: Mapping[str, Any] | None = None
    own: Callable[[np.ndarray], np.ndarray] | None = None

    @property
    def site(self) -> str:
        return self.reading.get("site", "residual" if self.head is None else "heads")

    @property
    def can_be_hooked(self) -> bool:
        """Whether it reads a tensor of a running model, and not an API's embedding or what is derived from one."""
        if self.reading.get("spans") == 2:  # Its vectors join two places in a text.
            return False
        return self.pooling != "api" and (self.site in (*BLOCK_SITES, *END_SITES) or self.site.startswith(MODULE_SITE))

    @property
    def outputs(self) -> Sequence[Any]:
        """The label or class of each score."""
        return self.classes if self.task == "multiclass" else self.label_names

    @property
    def has_axis(self) -> bool:
        """Whether its scores have an axis of outputs."""
        return len(self.outputs) > 1 or self.task == "multilabel"

    def checked_threshold(self, threshold: Any) -> Any:
        """As plain numbers: None, one, or one for each output."""
        if threshold is None:
            return None
        try:
            values = np.asarray(threshold, float)
        except (TypeError, ValueError):
            values = np.array(np.nan)
        if values.shape not in ((), (len(self.outputs),)) or not np.isfinite(values).all():
            raise InputError(
                f"A threshold is a finite number, or one for each label, as probe.threshold gives; not {threshold!r}."
            )
        return values.tolist() if self.has_axis else values.item()

    def write(self, file: Path) -> None:
        from safetensors.numpy import save

        fields = {name: value for name, value in vars(self).items() if name != "tensors" and value is not None}
        metadata = {name: value if name in _STRINGS else json.dumps(value) for name, value in fields.items()}
        metadata |= {name: self.reading[name] for name in _OF_READING if self.reading.get(name)}
        write_atomically(file, save(dict(self.tensors), {"format_version": str(FORMAT_VERSION), **metadata}), "path")

    @classmethod
    def read(cls, path: StrPath) -> Self:
        from safetensors import SafetensorError, safe_open

        if not isinstance(path, str | os.PathLike) or not (file := Path(path).expanduser()).is_file():
            raise InputError(f"There is no file {path!r:.200}. Give the path of one that probe.export wrote.")
        try:
            with safe_open(file, "numpy") as stream:
                metadata = stream.metadata() or {}
                refuse_newer(file, int(metadata.get("format_version", 1)), FORMAT_VERSION)
                fields: dict[str, Any] = {
                    name: value if name in _STRINGS else json.loads(value)
                    for name, value in metadata.items()
                    if name in cls.__dataclass_fields__ and name != "own"
                }
                if "probe" not in fields:
                    raise InputError(f"{file} is a safetensors file, but no probe. Give one that probe.export wrote.")
                tensors = {name: stream.get_tensor(name) for name in stream.offset_keys()}
            export = cls(tensors=tensors, **(fields if "format_version" in metadata else _migrated(fields, tensors)))
            if missing := _TENSORS[export.network] - tensors.keys():
                raise KeyError(*sorted(missing))
        except InputError:
            raise
        except (SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{file} is truncated, damaged or no export ({error!r:.120}). Copy it again, or export the probe again."
            ) from None
        return export


class Exportable(Protocol):
    """What `probing_jax.load_probe` and `extract.load_monitor` return."""

    @property
    def _export(self) -> Export: ...

    @property
    def _spreads(self) -> Sequence[float] | None: ...


def contrasts(task: str, outputs: int) -> Float[np.ndarray, "outputs outputs"]:
    """The weights of the outputs that make each one's score. That of a class is measured from the mean of all."""
    return np.eye(outputs) - (task == "multiclass") / outputs


def _migrated(fields: Mapping[str, str], tensors: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Version 1 has no names, so labels and classes are numbered."""
    is_linear, task = "weight" in tensors, fields["task"]
    outputs = len(tensors["bias" if is_linear else "2.bias"])
    labels = 1 if task == "multiclass" else outputs
    return {
        **fields,
        "network": "linear" if is_linear else "mlp",
        "layers": [int(fields["layer"])],
        "width": tensors["weight" if is_linear else "0.weight"].shape[1],
        "label_names": [f"label_{i}" for i in range(labels)] if labels > 1 else ["label"],
        "classes": list(range({"binary": 2, "multiclass": outputs}.get(task, 0))),
        "has_probabilities": task != "regression" and fields["probe"] in ("logistic", "mlp"),
    }
