"""From a mean of fits to an export's tensors, and back; and running the model for an export's self-test."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from probing_jax.activations.extraction import Extraction
from probing_jax.errors import InputError
from probing_jax.models.export import SEQUENCES, Export
from probing_jax.models.sources import ModelSource, TokenizerSource
from probing_jax.probes.base import KINDS, Layers, Probe
from probing_jax.probes.ensemble import Ensemble
from probing_jax.probes.members import Member
from probing_jax.probes.mlp import MLP
from probing_jax.probes.shift import Sketch
from probing_jax.solvers.fits import Weights
from probing_jax.solvers.pooling import WINDOW
from probing_jax.solvers.token_scale import FAR
from probing_jax.support.progress import warn

_PROMPTING = ("template", "chat", "chat_options", "skip_first", "skip_special", "role", "last_turn", "skip_thinking")


def as_tensors(probe: Probe, fits: Sequence[Member], dense: Layers | None) -> tuple[str, dict[str, np.ndarray]]:
    """The kind of network and its tensors; none for a user's own. `dense` is the whole as one stack, if it is one."""
    tensors: dict[str, Any] = {}
    if dense:
        network = "mlp" if dense[1:] else "linear"
        for prefix, (kernel, bias) in zip(["0.", "2."] if dense[1:] else [""], dense, strict=True):
            tensors |= {f"{prefix}weight": kernel.T, f"{prefix}bias": bias}
    elif type(probe) in (KINDS[kind] for kind in SEQUENCES):
        network = probe.kind
        tensors = jax.tree.map(lambda *each: np.stack(each), *map(_folded, fits)) | {"far": FAR, "window": WINDOW}
    else:
        network = "own"
    return network, {name: np.ascontiguousarray(array, np.float32) for name, array in tensors.items()}


def as_fits(export: Export) -> tuple[Probe, list[Member]]:
    """The inverse."""
    tensors = {name: array.astype(float) for name, array in export.tensors.items() if name not in ("far", "window")}
    each: list[Weights]
    if export.network == "linear":
        probe, each = Probe(pooling=export.pooling), [{"kernel": tensors["weight"].T, "bias": tensors["bias"]}]
    elif export.network == "mlp":
        hidden = {"hidden_kernel": tensors["0.weight"].T, "hidden_bias": tensors["0.bias"]}
        probe, each = (
            MLP(pooling=export.pooling),
            [{**hidden, "kernel": tensors["2.weight"].T, "bias": tensors["2.bias"]}],
        )
    else:
        probe = KINDS[export.network]()
        networks = [{name: array[i] for name, array in tensors.items()} for i in range(len(tensors["bias"]))]
        each = [{"mean": own.pop("mean"), "inverse": own.pop("inverse"), "network": own} for own in networks]
    centre, ones = np.zeros(len(export.layers) * export.width), np.ones(len(export.outputs))
    return probe, [Member(weights, centre, ones, 0 * ones) for weights in each]


def written_sketch(sketch: Sketch) -> dict[str, Any]:
    """As JSON, with no more digits than its arrays hold."""
    narrow = sketch._replace(scale=sketch.scale.astype(np.float32))._asdict()
    return {name: array.astype(str).astype(float).tolist() for name, array in narrow.items()}


def self_test(
    export: Export,
    ensemble: Ensemble,
    has_axis: bool,
    model: "ModelSource | None",
    tokenizer: TokenizerSource,
    options: Mapping[str, Any],
) -> dict[str, Any]:
    """The export's fields that need the model. It gives the vectors, and the scores are those of offline scoring."""
    sample = _read_sample(export, model, tokenizer, options)
    if export.reading.get("weights") not in (sample["weights"], None):
        warn("The self-test is recorded on a model whose weights are not those that the probe was fitted on.")
    rows = np.concatenate(sample["vectors"], axis=1)
    whole = ensemble.score(rows, np.array([0, len(rows)]))[0]
    alone = ensemble.score(rows, np.arange(len(rows) + 1) if ensemble.probe.traits.tokens else None)
    outputs: Any = slice(None) if has_axis else 0
    return {
        "self_test": sample["test"] | {"score": whole[outputs].tolist(), "token_scores": alone[:, outputs].tolist()},
        "module": sample["module"],
        "module_tensor": sample["module_tensor"],
        "revision": sample["commit"],
    }


def _read_sample(
    export: Export, model: "ModelSource | None", tokenizer: TokenizerSource, options: Mapping[str, Any]
) -> dict[str, Any]:
    """What `extract.self_test.read_sample` gives. Without a `model`, the probe's own runs in a child process."""
    from probing_jax.models.locate import find_here
    from probing_jax.models.model import open_model

    reading = export.reading
    settings = {name: reading[name] for name in _PROMPTING if reading.get(name)}
    if is_named := model is None:
        settings |= {name: reading[name] for name in ("quantize", "untrained") if name in reading}
        model = reading["model"]
        if not (location := find_here(model, commit_of(reading))):
            raise InputError(f"{model} is not on this machine.")
        settings["revision"] = location.commit
    if unknown := options.keys() - vars(Extraction()).keys():
        raise InputError(
            f"export has no option {min(unknown)!r}. Its further options are those of extract.activations."
        )
    extraction = Extraction(**{**settings, "sites": [export.site], **options})
    place = {"layers": list(export.layers), "head": export.head, "width": export.width}
    opened = open_model(model, tokenizer)
    sample = opened._run("self_test", extraction, **place)
    if is_named and reading.get("weights") not in (sample["weights"], None):
        raise InputError(f"The files of {model} hold other weights than the probe was fitted on.")
    # A loaded model does not know its commit, which is certain only if this machine has no other.
    found = find_here(opened.name)
    only = found.commit if found and found.commit and len(list(found.folder.parent.iterdir())) == 1 else None
    return sample | {"commit": extraction.revision or commit_of(reading) or only}


def commit_of(reading: Mapping[str, Any]) -> str | None:
    """A hub model's. A folder's revision is a longer hash."""
    return reading["revision"] if re.fullmatch("[0-9a-f]{40}", reading.get("revision", "")) else None


def _folded(fit: Member) -> Weights:
    """A sequence probe's weights, with the fit's centre, share and offset taken into them."""
    network = fit.weights["network"]
    last = {"values": network["values"] * fit.share, "bias": network["bias"] * fit.share + fit.offset}
    return network | last | {"mean": fit.centre + fit.weights["mean"], "inverse": fit.weights["inverse"]}
