"""Causal intervention, after Marks and Tegmark: does the model's answer follow a shift along a probe's direction?"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from probing_jax.activations.extraction import Extraction, check_template
from probing_jax.activations.layers import Activations
from probing_jax.data.splits import balance, subsample
from probing_jax.errors import InputError
from probing_jax.experiments.trial import Trial
from probing_jax.models.bridge import run_steering
from probing_jax.models.interventions import DEFAULT_ANSWERS, DEFAULT_PAIR, Steering
from probing_jax.outputs.checkpoints import Checkpoints
from probing_jax.outputs.saved import read_probe
from probing_jax.scores.records import InterventionEffect, Run

# The five shots of the patching prompts, with the text as the last comment.
DEFAULT_TEMPLATE = DEFAULT_PAIR[0].rpartition("Comment:")[0] + "Comment: {text}\nTone:"


@dataclass(frozen=True, kw_only=True)
class Intervention:
    """Attributes:
    answers: the model's answer for class 0 and for class 1.
    layers: the blocks that are shifted together; by default the probed one nearest the middle of the model.
    last_tokens: how many of the text's last tokens are shifted; None for all.
    strengths: multiples of the distance between the class means along the direction.
    """

    template: str = DEFAULT_TEMPLATE
    answers: Sequence[str] = DEFAULT_ANSWERS
    layers: Sequence[int] = ()
    last_tokens: int | None = None
    strengths: Sequence[float] = (-2.0, -1.0, 1.0, 2.0)
    random_directions: int = 3
    examples: int = 60

    def __post_init__(self) -> None:
        check_template(self.template)
        if not self.strengths or not np.isfinite(self.strengths).all():
            raise InputError(f"--strengths must be finite numbers, not {list(self.strengths)}.")

    def blocks(self, probed: Sequence[int], depth: int) -> list[int]:
        if not self.layers:
            return [min(probed, key=lambda layer: abs(layer - (depth - 1) / 2))]
        chosen = [layer + depth if layer < 0 else layer for layer in self.layers]
        if missing := sorted(set(chosen) - set(probed)):
            raise InputError(
                f"--intervene_layers asks for {missing}, but probes are fitted at {list(probed)}. Add them to --layers."
            )
        return list(dict.fromkeys(chosen))


def intervene(
    trial: Trial, x: Activations, store: Checkpoints, model: str, depth: int, plan: Intervention, settings: Extraction
) -> Run:
    """Shifts texts that the first fold held out, along the directions of that fold's probes.

    With u a unit direction and m1, m0 the class means of the training rows, strength 1 adds ((m1 - m0) . u) u. For an
    MLP, u is its gradient at each example. Each random direction gets the same lengths.
    """
    split, y, seed = trial.splits[0], trial.train.targets.values, trial.design.seed
    rows = split.test[balance(y[split.test], "binary", seed)]
    rows = rows[subsample(y[rows], "binary", plan.examples, seed)]
    blocks = plan.blocks(x.layers, depth)
    units = _unit_shifts(trial, x, store, blocks, rows, plan.random_directions)
    conditions = [(key, strength) for key in units for strength in plan.strengths]
    shifts = [np.zeros_like(next(iter(units.values()))), *(strength * units[key] for key, strength in conditions)]
    texts = [(trial.train.texts or ())[row] for row in rows]
    steering = Steering(texts, plan.template, plan.answers, blocks, np.stack(shifts), plan.last_tokens)
    outcome = run_steering(model, steering, settings)
    natural, *steered = outcome.prob_diff.astype(np.float64)

    positive, groups = y[rows, 0] == 1, trial.train.groups[rows]
    gap = natural[positive].mean() - natural[~positive].mean()
    effects = []
    for ((probe, draw), strength), answers in zip(conditions, steered, strict=True):
        change, margin = _mean_and_margin(answers - natural, groups)
        effects.append(
            InterventionEffect(
                model=model,
                train=trial.train.name,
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
        f"Left alone, {model} does not clearly tell the classes of {trial.train.name} apart in its answers (gap "
        f"{gap:+.3f} ± {margin:.3f}), so an intervention's share of that gap is unreliable; read its change instead."
    )
    notes = [] if gap > margin else [note]
    if outcome.truncated:
        notes.append(
            f"{outcome.truncated} of the {len(rows)} texts of {trial.train.name} that were shifted in {model} were "
            "truncated to fit the question (--max_length)."
        )
    return Run(interventions=effects, notes=notes)


def _unit_shifts(
    trial: Trial, x: Activations, store: Checkpoints, blocks: list[int], rows: np.ndarray, draws: int
) -> dict[tuple[str, int | None], np.ndarray]:
    """Shifts of strength 1, [blocks, examples, width], by probe and by random draw (None for the probe's own)."""
    split, y = trial.splits[0], trial.train.targets.values[:, 0]
    shifts: dict[tuple[str, int | None], list[np.ndarray]] = {}
    for block in blocks:
        values = x.read(block)
        m0, m1 = (values[split.train[y[split.train] == label]].mean(0, dtype=np.float64) for label in (0, 1))
        random = _unit(np.random.default_rng([trial.design.seed, block]).normal(size=(draws, x.width)))
        for name in trial.probes:
            u = _unit(read_probe(store, block, name, split.fold).gradient(values[rows])[:, 0])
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
    return float(values.mean()), float(stats.t.ppf(0.975, count - 1) * error)
