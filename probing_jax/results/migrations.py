"""What earlier releases stored, brought to today's form as it is read. No file is rewritten.

Scores and dumps need nothing here, since a field that a file lacks takes its default.
"""

import json
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from probing_jax.probes.base import Probe
from probing_jax.probes.mlp import MLP
from probing_jax.solvers.endings import Ending
from probing_jax.solvers.fits import Weights
from probing_jax.train.program import Outcome

_CHANGED_IN_FOLDER_FORMAT_3 = ("controls", "splits", "probe ", "examples of ")


def comparable_with_older_folder(identity: Mapping[str, object]) -> dict[str, object]:
    """The settings or fingerprints that meant the same in an output folder of format 1 or 2."""
    return {name: value for name, value in identity.items() if not name.startswith(_CHANGED_IN_FOLDER_FORMAT_3)}


def migrated_plan(plan: dict[str, Any]) -> dict[str, Any]:
    """Format 2 writes a probe's pooling after its forward pass, as in "affine@last"."""
    if "poolings" in plan or "forwards" not in plan:
        return plan
    parts = {name: forward.partition("@") for name, forward in plan["forwards"].items()}
    forwards = {name: forward for name, (forward, _, _) in parts.items()}
    return plan | {"forwards": forwards, "poolings": {name: part[2] or "mean" for name, part in parts.items()}}


def read_orbax_checkpoint(path: Path) -> dict[str, Any]:
    """A layer of format 1 or 2, as NumPy arrays. Orbax's own reader starts JAX, on a GPU that a model may need."""
    import tensorstore

    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": {"driver": "file", "path": f"{path}/"}}).result()
    tree: dict[str, Any] = {}
    for leaf in json.loads((path / "_METADATA").read_text())["tree_metadata"].values():
        keys = [each["key"] for each in leaf["key_metadata"]]
        parent = reduce(lambda branch, key: branch.setdefault(key, {}), keys[:-1], tree)
        if leaf["value_metadata"]["skip_deserialize"]:  # An empty dict.
            parent[keys[-1]] = {}
            continue
        array = tensorstore.open({"driver": "zarr3"}, kvstore=store / f"{'.'.join(keys)}/", read=True).result()
        parent[keys[-1]] = array.read().result()
    return tree


def migrated_outcome(outcome: Outcome) -> Outcome:
    """Format 1 has the weights among the other arrays, in the targets' units, and a NaN bias for a failed output."""
    if "ended" in outcome:
        return outcome
    kept = {name: outcome.pop(name) for name in ("logits", "converged", "steps", "inner_loss", "penalty")}
    kept["ended"] = np.full(kept["steps"].shape, Ending.UNRECORDED, np.int8)
    if not outcome:
        return kept
    centre = outcome.pop("centre")
    offset = 0.0 * (forward_in_format_1(outcome).as_layers(outcome) or [])[-1][1]
    return kept | {"weights": outcome, "centre": centre, "offset": offset, "spread": np.ones_like(offset)}


def forward_in_format_1(weights: Weights) -> Probe:
    """Every probe was an affine map of two arrays, or a ReLU network of four."""
    return Probe() if len(weights) == 2 else MLP()
