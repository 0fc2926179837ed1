"""What a run will fit, download and need, before it starts. Nothing here loads a model."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from probing_jax.activations.extraction import Extraction
from probing_jax.activations.layers import Layout
from probing_jax.activations.span_pairs import distinct_spans
from probing_jax.backend.devices import this_machine
from probing_jax.controls import registry
from probing_jax.data.dataset import Dataset
from probing_jax.models.info import ModelInfo
from probing_jax.models.towers import likely_tokens
from probing_jax.settings.study import Study
from probing_jax.studies.planning import for_pooling
from probing_jax.studies.probed_model import ProbedModel
from probing_jax.studies.sources import Planned
from probing_jax.train.plan import SAVED_ROLES, Plan
from probing_jax.train.scheduler import chunks_for

_RUNTIME = 0.8e9  # Python, JAX and the compiled programs.
_CHARACTERS = 4  # In a token of English.
_GUESSES = {
    "text": f"a token has {_CHARACTERS} characters",
    "image": "an image is read at 224 pixels a side",
    "clip": "a second has 50 frames",
}


def size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def describe_absent(planned: Planned) -> Iterator[str]:
    for name, file in planned.absent:
        how = "must be fetched by hand from" if file.by_hand else "will be downloaded from"
        large = f" ({size(file.size)})" if file.size else ""
        yield f"{name} is not here, and is left out of the figures below: {file.path}{large} {how} {file.url}"


def describe_model(
    probed: ProbedModel, planned: Planned, needs: Counter[str], study: Study, untrained: bool
) -> Iterator[str]:
    info, settings, narrow = probed.info, probed.settings, probed.settings.storage == "bfloat16"
    weights = f"{size(4 * info.size.parameters)} in float32, {size(2 * info.size.parameters)} in bfloat16"
    yield f"{probed.title}: {info.depth} layers of width {info.width:,}"
    location = probed.model.location(settings)
    download = info.size.stored_bytes if location and not location.base.weights() else 0
    yield f"  download {size(download)}; memory for the weights {weights}"
    needs[f"download {probed.title}"] = download
    tokens = {name: _tokens_kept(distinct_spans(data)[0], settings, info) for name, data in planned.datasets.items()}
    unit = next((data.unit for data in planned.datasets.values()), "text")
    for site, pooling in settings.outputs if tokens else ():
        layers, heads, width = probed.expected_shape(site)
        rows = sum(each.sum() if pooling == "none" else len(each) for each in tokens.values())
        stored = int(rows) * layers * (heads or 1) * width * (2 if narrow else 4) * (1 + untrained)
        needs["activations"] += stored
        guess = "" if pooling != "none" else f", if {_GUESSES.get(unit, _GUESSES['text'])}"
        yield f"  site {site}, pooling {pooling}: activations {size(stored)}{guess}"
        for plan in planned.plans:
            offsets = np.cumsum(np.concatenate([[0], *(tokens[data.name] for data in plan.datasets)]))
            layout = Layout(narrow, offsets if pooling == "none" else None)
            shape, part = (layers, heads, width * plan.train.vectors), for_pooling(plan, pooling)
            yield f"    {describe_plan(part, shape, layout, study, needs, untrained)}"


def describe_plan(
    plan: Plan,
    shape: tuple[int, int | None, int],
    layout: Layout,
    study: Study,
    needs: Counter[str],
    untrained: bool = False,
) -> str:
    """A line about its fits and their memory. `shape` has the layers, their heads if any, and the width."""
    layers, heads, width = shape
    controls = [control for control in registry.of_plan(plan) if untrained or control.name != "untrained"]
    parts = [plan, *filter(None, (control.plan(plan) for control in controls))]
    places = layers * (heads or 1)
    fits = places * len(plan.fits) * len(plan.probes) + sum(control.count_fits(plan, places) for control in controls)
    memory = max(
        chunks_for(part, width, places, this_machine(), study.machine.compute(study.progress), layout).bytes
        for part in parts
    )
    columns = sum(
        plan.task.outputs if p.traits.linear else getattr(p, "hidden", 0) or width for p in plan.probes.values()
    )
    needs["probes"] += 4 * places * width * columns * len(plan.with_role(*SAVED_ROLES))
    scored, of_heads = ", ".join(data.name for data in plan.datasets), f" of {heads} heads" if heads else ""
    return (
        f"{plan.experiment} on {plan.train.name}, scored on {scored}: {fits:,} fits ({layers} layers{of_heads}, "
        f"{len(plan.splits)} folds, {' and '.join(plan.probes)}); memory about {size(memory + _RUNTIME)}"
    ) + "".join(f"\n      not scored on {name}: {reason}" for name, reason in plan.unscored.items())


def describe_needs(needs: Counter[str]) -> str:
    """`needs` holds bytes of "activations" and of "probes", and of each "download NAME", over all parts of a study."""
    downloads = sum(count for name, count in needs.items() if name.startswith("download "))
    return (
        f"In all: models to download {size(downloads)}; disk for activations {size(needs['activations'])}, less what "
        f"is cached already; disk for probes {size(needs['probes'])}."
    )


def _tokens_kept(data: Dataset, settings: Extraction, info: ModelInfo) -> np.ndarray:
    """About how many each example has, for pooling "none"."""
    if data.media is not None:
        return np.array([likely_tokens(each, info.patch_size, settings.token_limit) for each in data.media])
    if data.spans is not None:
        lengths = np.diff(data.spans)[:, 0]
    else:
        turns = ([{"content": settings.template + text}] if isinstance(text, str) else text for text in data.texts)
        said = ([len(turn["content"]) for turn in each if settings.role in (None, turn.get("role"))] for each in turns)
        lengths = np.array([sum(each[-1:] if settings.last_turn else each) for each in said])
    return np.clip(-(-lengths // _CHARACTERS), 1, settings.token_limit)
