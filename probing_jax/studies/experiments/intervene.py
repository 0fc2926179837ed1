"""Causal intervention, after Marks and Tegmark: does the model's answer follow a shift along a probe's direction?"""

from collections.abc import Sequence

import numpy as np
import scipy
from jaxtyping import Float

from probing_jax.activations.extraction import Extraction, check_template
from probing_jax.activations.layers import Activations, Place
from probing_jax.data.dataset import Rows
from probing_jax.data.splits import balance, subsample
from probing_jax.errors import InputError
from probing_jax.models.interventions import DEFAULT_PAIR, Steering
from probing_jax.models.model import Model
from probing_jax.results.checkpoints import Checkpoints
from probing_jax.results.saved import read_probe
from probing_jax.scores.records import InterventionEffect, Run
from probing_jax.settings.kinds import layer_numbers, numbers
from probing_jax.settings.stages import InterventionSettings
from probing_jax.studies.experiments.head_choice import best_heads
from probing_jax.train.plan import Plan

# The five shots of the patching prompts, with the text as the last comment.
DEFAULT_TEMPLATE = DEFAULT_PAIR[0].rpartition("Comment:")[0] + "Comment: {text}\nTone:"


def check_intervention(settings: InterventionSettings, extraction: Extraction, plans: Sequence[Plan]) -> None:
    check_template(settings.intervene_template or DEFAULT_TEMPLATE)
    layer_numbers("intervene_layers", settings.intervene_layers)
    if not (strengths := numbers("strengths", settings.strengths)) or not np.isfinite(strengths).all():
        raise InputError(f"--strengths must be finite numbers, not {strengths}.")
    site, heads = extraction.sites[0], settings.intervene_heads
    if heads is not None and (site != "heads" or heads < 1):
        raise InputError("--intervene_heads is a number of heads from 1 up, and needs probes of them: --site=heads.")
    if heads is None and site != "residual":
        raise InputError(
            "An intervention shifts the residual stream, so its probes need --site=residual; or else the best heads, "
            "with --site=heads and their number, such as --intervene_heads=16."
        )
    for plan in plans:
        if whole := [name for name, probe in plan.probes.items() if probe.traits.tokens]:
            raise InputError(f"An intervention needs a direction, which {whole[0]} has not. Change --probes.")
        if (data := plan.train).spans is not None:
            raise InputError(f"An intervention asks about whole texts, but the examples of {data.name} are spans.")
        if data.task != "binary":
            raise InputError(f"An intervention needs one yes/no label, but {data.name} is {data.task}.")


def shifted_blocks(settings: InterventionSettings, probed: Sequence[int], depth: int) -> list[int]:
    """Those asked for. Otherwise the probed one nearest the middle of the model; or all, for heads to come from."""
    chosen = [
        layer + depth if layer < 0 else layer for layer in layer_numbers("intervene_layers", settings.intervene_layers)
    ]
    if missing := sorted(set(chosen) - set(probed)):
        raise InputError(
            f"--intervene_layers asks for {missing}, but probes are fitted at {list(probed)}. Add them to --layers."
        )
    middle = min(probed, key=lambda layer: abs(layer - (depth - 1) / 2))
    return list(dict.fromkeys(chosen)) or (list(probed) if settings.intervene_heads else [middle])


def intervene(
    plan: Plan,
    x: Activations,
    store: Checkpoints,
    name: str,
    model: Model,
    settings: InterventionSettings,
    extraction: Extraction,
) -> Run:
    """Shifts texts that the first fold held out, along the directions of that fold's probes.

    With u a unit direction and m1, m0 the class means of the training rows, strength 1 adds ((m1 - m0) . u) u. For an
    MLP, u is its gradient at each example. Each random direction gets the same lengths. Heads are chosen on that fold's
    training rows, and each is shifted along its own probe.
    """
    test, y = plan.splits[0].test, plan.train.targets.values
    rows = test[balance(y[test], "binary", plan.seeds[0])]
    rows = rows[subsample(y[rows], "binary", settings.intervene_examples, plan.seeds[0])]
    blocks = shifted_blocks(settings, x.layers, x.depth)
    places = [place for block in blocks for place in x.places if place.layer == block]
    if settings.intervene_heads:
        places = best_heads(plan, x, places, settings.intervene_heads)
    units = _unit_shifts(plan, x, store, places, rows, settings.random_directions)
    conditions = [(key, strength) for key in units for strength in numbers("strengths", settings.strengths)]
    shifts = [np.zeros_like(next(iter(units.values()))), *(strength * units[key] for key, strength in conditions)]
    texts, template = plan.train.take(rows).shown, settings.intervene_template or DEFAULT_TEMPLATE
    layers, heads = zip(*places, strict=True)
    where = settings.intervene_tokens or None, heads if settings.intervene_heads else None
    steering = Steering(texts, template, settings.answer_texts, layers, np.stack(shifts), *where)
    outcome = model.steer(steering, extraction)
    natural, *steered = outcome.prob_diff.astype(np.float64)

    positive, groups = y[rows, 0] == 1, plan.train.groups[rows]
    gap = natural[positive].mean() - natural[~positive].mean()
    effects = []
    for ((probe, draw), strength), answers in zip(conditions, steered, strict=True):
        change, margin = _mean_and_margin(answers - natural, groups)
        effects.append(
            InterventionEffect(
                model=name,
                train=plan.train.name,
                probe=probe,
                direction="probe" if draw is None else "random",
                draw=draw or 0,
                strength=strength,
                change=change,
                share=change / gap if gap > 0 else np.nan,
                low=change - margin,
                high=change + margin,
            )
        )
    contrast = np.where(positive, natural - natural[positive].mean(), natural[~positive].mean() - natural)
    margin = _mean_and_margin(contrast / np.where(positive, positive.mean(), 1 - positive.mean()), groups)[1]
    note = (
        f"Left alone, {name} does not clearly tell the classes of {plan.train.name} apart in its answers (gap "
        f"{gap:+.3f} ± {margin:.3f}), so an intervention's share of that gap is unreliable; read its change instead."
    )
    notes = [] if gap > margin else [note]
    if outcome.truncated:
        notes.append(
            f"{outcome.truncated} of the {len(rows)} texts of {plan.train.name} that were shifted in {name} were "
            "truncated to fit the question (--max_length)."
        )
    chosen = {f"heads shifted in {name} on {plan.train.name}": ", ".join(f"{a}.{b}" for a, b in places)}
    return Run(interventions=effects, notes=notes, settings=chosen if settings.intervene_heads else {})


def _unit_shifts(
    plan: Plan, x: Activations, store: Checkpoints, places: list[Place], rows: Rows, draws: int
) -> dict[tuple[str, int | None], Float[np.ndarray, "places examples width"]]:
    """Shifts of strength 1, by probe and by random draw (None for the probe's own)."""
    split, y = plan.splits[0], plan.train.targets.values[:, 0]
    shifts: dict[tuple[str, int | None], list[np.ndarray]] = {}
    for block, head in places:
        seed = [split.seed, block] if head is None else [split.seed, block, head + 1]
        random = _unit(np.random.default_rng(seed).normal(size=(draws, x.width)))
        for name, probe in plan.probes.items():
            slab = x.slab(block, head, probe.pooling)
            m0, m1 = (
                sum(part.sum(0, dtype=np.float64) for part in slab.blocks(own)) / len(own)
                for own in (split.train[y[split.train] == label] for label in (0, 1))
            )
            u = _unit(read_probe(store, block, name, split.fold, probe, head).gradient(slab.read(rows))[:, 0])
            length = (u @ (m1 - m0))[:, None]
            for draw, direction in [(None, u), *enumerate(random)]:
                shifts.setdefault((name, draw), []).append((length * direction).astype(np.float32))
    return {key: np.stack(each) for key, each in shifts.items()}


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-300)


def _mean_and_margin(values: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    """The mean, and half the width of its 95% interval with whole groups as the independent units."""
    sums = np.bincount(np.unique(groups, return_inverse=True)[1], values - values.mean())
    count = len(sums)
    if count < 2:
        return float(values.mean()), np.nan
    error = np.sqrt(np.square(sums).sum() * count / (count - 1)) / len(values)
    return float(values.mean()), float(scipy.special.stdtrit(count - 1, 0.975) * error)
