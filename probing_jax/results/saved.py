"""Finding the probes that a run has saved."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from probing_jax.backend import devices
from probing_jax.controls.all_layers import METHODS
from probing_jax.errors import InputError
from probing_jax.models.export import SEQUENCES, Export
from probing_jax.probes.base import KINDS, Probe
from probing_jax.probes.bilinear import Bilinear
from probing_jax.probes.custom import Builder, Custom
from probing_jax.probes.fitted import FittedProbe
from probing_jax.probes.held_out import HeldOut
from probing_jax.probes.members import members
from probing_jax.probes.mlp import MLP
from probing_jax.probes.parser import Parser
from probing_jax.probes.recipes import base_name, imported_probe
from probing_jax.probes.shift import Sketch
from probing_jax.results.checkpoints import PLAN_FILE, Checkpoints, Key
from probing_jax.results.migrations import forward_in_format_1
from probing_jax.scores.records import VARIANTS
from probing_jax.support.files import StrPath

_FORWARDS = {"affine": Probe(), "mlp": MLP(), "bilinear": Bilinear()}  # These need no code of the user's.
_BY_KIND = (*SEQUENCES, "distance", "depth")  # Nor do these.
_Place = tuple[Key, int | None]


def load_probe(
    output_dir: StrPath,
    layer: int | str = "best",
    probe: str | Probe | Builder | None = None,
    *,
    model: str | None = None,
    dataset: str | None = None,
    experiment: str | None = None,
    fold: int | None = None,
    builder: Builder | Probe | None = None,
    head: int | None = None,
    site: str | None = None,
    pooling: str | int | None = None,
    revision: str | None = None,
) -> FittedProbe:
    """The probe that was refitted on all rows, if the run has one, or else the mean logit of its folds' probes.

    Args:
        output_dir: a run's folder; or a file that `probe.export` wrote, which needs no other argument.
        layer: a block number, or "best"; the result's `layer` says which that is. Or "stack" or "mix", from a run with
            `all_layers`: these take [layers, examples, width] or a dump.
        probe: its name in the results, by default "logistic" or "distance"; or the fitted spec, or "module:builder".
        model, dataset, experiment, site, pooling, revision: needed only where the run holds several.
        head: of that layer, where heads were probed. "best" chooses both.
        fold: take the probe that held out this fold.
        builder: that of a `Custom` probe, whose code is not saved. One that makes another network is refused.

    >>> import numpy as np, probing_jax
    >>> x = np.random.default_rng(0).normal(size=(100, 4))
    >>> _ = probing_jax.sweep(x, x[:, 0] > 0, ["mass_mean"], output_dir="run")
    >>> probing_jax.load_probe("run", layer="best", probe="mass_mean").predict_proba(x).shape
    (100, 2)
    """
    if isinstance(output_dir, str | os.PathLike) and _is_export(Path(output_dir).expanduser()):
        return _opened(output_dir, layer, probe, fold)
    variant = {"site": site, "pooling": None if pooling is None else str(pooling), "revision": revision}
    plans = saved_plans(output_dir, model=model, dataset=dataset, experiment=experiment, **variant)
    if len(plans) > 1:
        keywords = " and ".join(f"{name}=" for name in telling_apart(plans))
        raise InputError(f"{output_dir} holds probes for {_listed(plans)}. Pick one with {keywords}.")
    about = plans[0].read()
    if isinstance(probe, str) and ":" in probe and probe not in about["settings"]["probes"]:
        probe = imported_probe(probe)
    given = builder if isinstance(probe, str | None) else probe
    spec = given if isinstance(given, Probe | None) else Custom(given)
    _leave_the_gpu_free(spec)
    if isinstance(probe, str) or spec is None:
        usual = "distance" if about["task"] == "tree" else "logistic"
        return read_probe(plans[0], layer, probe if isinstance(probe, str) else usual, fold, spec, head)
    # A bare builder has no name, which is no loss while the run has one probe that needs it.
    own = [name for name, forward in about.get("forwards", {}).items() if forward == forward_of(spec) == "own"]
    name = own[0] if len(own) == 1 and not spec.name else base_name(spec)
    name = _among_namesakes(spec, name, about["settings"]["probes"])
    return read_probe(plans[0], layer, name, fold, spec, head)


def forward_of(probe: Probe) -> str:
    """What plan.json calls the probe's forward pass."""
    if probe.traits.tokens or probe.traits.metric:
        return probe.kind if probe.kind in _BY_KIND and type(probe) is KINDS[probe.kind] else "own"
    return next((name for name, known in _FORWARDS.items() if type(probe).apply is type(known).apply), "own")


def saved_plans(output_dir: StrPath, **wanted: str | None) -> list[Checkpoints]:
    if isinstance(output_dir, Checkpoints):  # From `Result.probe`.
        return [output_dir]
    if not isinstance(output_dir, str | os.PathLike):
        raise InputError("Probes are loaded from a folder. Give sweep an output_dir, and pass that.")
    stores = [Checkpoints(file.parent) for file in sorted(Path(output_dir).expanduser().glob(f"probes/*/{PLAN_FILE}"))]
    if not stores:
        raise InputError(f"{output_dir} holds no saved probes. Give the output folder of a sweep or a transfer.")
    wanted = {name: value for name, value in wanted.items() if value is not None}
    if matching := [store for store in stores if wanted.items() <= described(store).items()]:
        return matching
    raise InputError(f"{output_dir} holds no probes for {wanted}. It has {_listed(stores)}.")


def described(store: Checkpoints) -> dict[str, str]:
    """What a plan was fitted on. An older one has its site and pooling only in its reading."""
    about = store.read()
    known = {**(about.get("reading") or {}), "revision": "", **about}
    return {name: known.get(name, "") for name in ("model", "dataset", "experiment", *VARIANTS)}


def telling_apart(stores: Sequence[Checkpoints]) -> list[str]:
    """The keys in which plans are `described` differently."""
    each = list(map(described, stores))
    return [name for name in each[0] if len({about[name] for about in each}) > 1]


def read_probe(
    store: Checkpoints,
    layer: int | str,
    name: str,
    fold: int | None = None,
    probe: Probe | None = None,
    head: int | None = None,
) -> FittedProbe:
    """`probe` is the spec that was fitted, which only one with a forward pass of its own needs."""
    _leave_the_gpu_free(probe)
    about = store.read()
    names, layers = about["settings"]["probes"], about["settings"]["layers"]
    if name not in names:
        raise InputError(f"There is no probe {name!r} in {store.folder}. It has {', '.join(names)}.")
    number, head = _place(store, about, layer, name, head)
    of_all, fits = isinstance(number, str), about["fits"]
    if fold is None:
        chosen = [i for i, fit in enumerate(fits) if fit["role"] == "refit"] or list(range(len(fits)))
    elif not (chosen := [i for i, fit in enumerate(fits) if (fit["role"], fit["fold"]) == ("real", fold)][:1]):
        folds = sorted({fit["fold"] for fit in fits if fit["role"] == "real"})
        raise InputError(f"There is no fold {fold!r} in {store.folder}. It has {folds}.")
    outcome = store.load(number, about["all_layers"][number] if of_all else names, head)[name]
    if not (fitted := members(outcome, chosen)):
        raise InputError(f"The {name} probe of layer {number} diverged, or had one class to learn from. Take another.")
    weights, forward = fitted[0].weights, about.get("forwards", {}).get(name)
    pooling = about.get("poolings", {}).get(name)
    if of_all:
        probe = _FORWARDS["affine"]
    elif not forward:
        probe = forward_in_format_1(weights)
    elif forward != "own":
        probe = KINDS[forward]() if forward in _BY_KIND else _FORWARDS[forward]
    elif probe is None or forward_of(probe) != "own":
        raise InputError(
            f"The {name} probe is a network of your own, whose code is not saved. Give it again: as "
            f"load_probe(..., probe={name!r}, builder=...), or as --probes=MODULE:BUILDER."
        )
    elif isinstance(probe, Custom):
        replace(probe, name=name).check_fitted(weights, len(fitted[0].centre))
    task, label_names, classes = about["task"], tuple(about["label_names"]), _as_values(about["classes"])
    logits = task != "regression" and (name not in about["uncalibrated"] or number == "stack")
    sketch = Sketch(**outcome["sketch"]) if "sketch" in outcome else None
    if of_all and not about["heads"]:
        sketch = Sketch.joined([Sketch(**store.load(each, names)[name]["sketch"]) for each in layers])
    return (Parser if task == "tree" else FittedProbe)(
        *(name, number, task, label_names, classes, logits),
        _probe=replace(probe, pooling=pooling) if pooling else probe,
        _fits=fitted,
        _held_out=partial(_held_out, store, name, (number, head), fold, probe),
        _sketch=sketch,
        _several=tuple(layers) if of_all else (),
        _reading=about.get("reading"),
        _depth=about["depth"],
        _is_refit=fits[chosen[0]]["role"] == "refit",
        head=head,
    )


def _leave_the_gpu_free(probe: Probe | None) -> None:
    """Only a user's network needs JAX, which would otherwise start by reserving most of the GPU's memory."""
    if isinstance(probe, Custom):
        devices.platform()


def _among_namesakes(spec: Probe, name: str, names: Sequence[str]) -> str:
    """A run with several probes of a kind names them by what differs, as in "sparse(k=4)"."""
    own = {f"{setting}={value}" for setting, value in vars(spec).items()}
    namesakes = (each for each in names if each.startswith(f"{name}("))
    return next((each for each in namesakes if own.issuperset(each[len(name) + 1 : -1].split(", "))), name)


def _place(store: Checkpoints, about: Mapping[str, Any], layer: Key, name: str, head: int | None) -> _Place:
    layers = about["settings"]["layers"]
    if layer in METHODS:
        if name not in about.get("all_layers", {}).get(layer, ()) or not store.has(layer):
            raise InputError(
                f"There is no {layer} of the {name} probe in {store.folder}. A run that is given all_layers "
                f"(--all_layers={layer}) has one for each linear probe, once it has finished."
            )
        if head is not None:
            raise InputError(f"A {layer} reads every head that was probed. Leave out head.")
        return layer, None
    number: Any = about.get("best_layers", {}).get(name) if layer == "best" else layer
    if isinstance(number, int | np.integer) and number < 0:
        number += about["depth"]
    if number is not None and number not in layers:
        raise InputError(f'There is no layer {layer!r} in {store.folder}. Choose "best" or one of {layers}.')
    if number is None or not store.has(number := int(number)):
        raise InputError(f"The run that wrote {store.folder} has not finished. Repeat its command to resume it.")
    return number, _head(about, layer, name, head)


def _head(about: Mapping[str, Any], layer: int | str, name: str, head: int | None) -> int | None:
    if not (heads := about.get("heads")):
        if head is not None:
            raise InputError("These probes read whole layers, so there is no head to choose. Probe site heads first.")
        return None
    if layer == "best" and head is None:
        return about["best_heads"][name]
    if layer == "best" or head not in range(heads):
        raise InputError(f'These probes read heads. Give a layer and a head from 0 to {heads - 1}, or "best" alone.')
    return int(head)  # type: ignore[arg-type]


def _held_out(store: Checkpoints, name: str, place: _Place, fold: int | None, probe: Probe) -> HeldOut:
    """The first seed's scores of the training set, each from the fit that held it out."""
    about, role = described(store), place[0] if place[0] in METHODS else ""
    for e in store.scores().evaluations:
        names = {"model": e.model, "dataset": e.train, "experiment": e.experiment, **e.variant}
        if e.control == role and e.eval == e.train and names.items() <= about.items():
            own = slice(None) if fold is None else e.folds == fold
            return HeldOut(
                scores=e.probes[name].logits[0, 0 if role else e.places.index(cast(Any, place))][own],
                labels=e.labels[own],
                groups=e.groups[own],
                folds=e.folds[own],
                positions=(e.rows if e.positions is None else e.positions)[own],
                rows=e.rows[own],
                ensemble_of=lambda fold: read_probe(store, place[0], name, fold, probe, place[1])._ensemble,
            )
    raise InputError(f"There are no held-out scores of {_listed([store])}. Repeat the run's command to finish it.")


def _is_export(path: Path) -> bool:
    return path.is_file() or (path.suffix == ".safetensors" and not path.exists())


def _opened(path: StrPath, layer: int | str, probe: object, fold: int | None) -> FittedProbe:
    found = FittedProbe._from_export(Export.read(path))
    if layer not in ("best", found.layer) or probe not in (None, found.name) or fold is not None:
        raise InputError(f"{path} holds one probe, {found!r}. For another, give the run's folder.")
    return found


def _as_values(classes: Sequence[str]) -> tuple[Any, ...]:
    """Classes are stored as text. Truth values and numbers become so again, and compare equal to the labels."""
    if {name.lower() for name in classes} == {"false", "true"}:
        return tuple(name.lower() == "true" for name in classes)
    for kind in (int, float):
        with suppress(ValueError):
            if [str(kind(name)) for name in classes] == list(classes):
                return tuple(map(kind, classes))
    return tuple(classes)


def _listed(stores: Sequence[Checkpoints]) -> str:
    variants = [name for name in telling_apart(stores) if name in VARIANTS]
    form = ", ".join(["{model}, {dataset} ({experiment}", *(f"{name} {{{name}}}" for name in variants)]) + ")"
    return "; ".join(form.format(**described(store)) for store in stores)
