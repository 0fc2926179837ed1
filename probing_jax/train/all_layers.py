"""Linear probes of all layers: a stack of the layers' own probes, and a scalar mix of the layers.

Both weigh the layers by out-of-fold scores: each half of a fit's training rows is scored by a probe that was trained on
the other half. Both end as one affine map of the layers, laid side by side. One layer is read at a time.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from probing_jax.activations.layers import Activations, Place
from probing_jax.activations.slabs import Slab
from probing_jax.backend.compute import Compute
from probing_jax.data.dataset import Rows
from probing_jax.probes.base import Probe
from probing_jax.probes.members import members, merged_layers
from probing_jax.solvers.endings import SETTLED, Ending
from probing_jax.train.layer_weights import weigh_layers
from probing_jax.train.plan import Fit, Plan
from probing_jax.train.program import Outcome
from probing_jax.train.scheduler import train

_SAMPLE = 63  # Training rows that give a layer its centre and scale.
_FAR = 8.0  # Times the median distance from the centre. The second stage shrinks a row that lies further out.
MOST_ROUNDS = 5
_SETTLED = 0.03  # The share of the mix's weight that a round still moves.


class Combined(NamedTuple):
    """One fit: `(x - centre) @ kernel + bias`, with each layer's share of the weight."""

    kernels: Sequence[Float[np.ndarray, "width outputs"]]
    bias: Float[np.ndarray, " outputs"]
    shares: Float[np.ndarray, " layers"]
    ended: Int[np.ndarray, " labels"]
    steps: Int[np.ndarray, " labels"]


class Layer:
    """A layer or head, less the centre of one fit's training rows. `scale` is a typical cell's distance from that."""

    def __init__(self, slab: Slab, train: Rows) -> None:
        self.slab = slab
        sample = slab.read(train[:: 1 + len(train) // _SAMPLE], less_origin=True)
        self.centre = np.median(sample, axis=0)
        self.scale = _median_of_positive(np.abs(sample - self.centre))
        self._far = _FAR * _median_of_positive(np.linalg.norm((sample - self.centre) / self.scale, axis=1))

    def scores(self, kernel: np.ndarray, rows: Rows | None = None, shrunk: bool = False) -> np.ndarray:
        """`(x - centre) @ kernel`, [rows, outputs]."""
        parts = []
        for block in self.slab.blocks(rows, less_origin=True):
            block -= self.centre
            parts.append(block @ kernel.astype(np.float32))
            if shrunk:
                block /= self.scale
                parts[-1] /= np.maximum(np.sqrt(np.einsum("rw,rw->r", block, block)) / self._far, 1)[:, None]
        return np.concatenate(parts)


def sides(plan: Plan, seed: int) -> Bool[np.ndarray, " examples"]:
    """Which half each example of the training set is in: stratified, and in whole groups.

    Each fold is halved by its own labels alone. So no fit depends on a label that it holds out, and yet all fits share
    the two halves, of which each costs half a sweep.
    """
    data = plan.train
    parts = np.full(len(data), -1)
    for number, fit in enumerate(fit for fit in plan.fits if fit.seed == seed):
        parts[fit.test[fit.test < len(data)]] = number
    side = np.zeros(len(data), bool)
    for number in np.unique(parts):
        rows = np.flatnonzero(parts == number)
        if len(np.unique(data.together[rows])) > 1:
            side[data.hold_out(rows, 0.5, True, seed, number + 1, 4)] = True
        side[rows] ^= bool(number % 2)  # So that folds of one group take turns.
    return side


def half_of(plan: Plan, fit: Fit, side: Bool[np.ndarray, " examples"]) -> Fit:
    return plan.new_fit("real", fit.fold, fit.train[side[fit.train]], fit.test[:0], fit.seed)


def affine(probe: Probe, outcome: Outcome) -> tuple[Float[np.ndarray, "fits width outputs"], np.ndarray]:
    """The kernels and biases of a linear probe's saved fits, on raw activations. A fit that failed has zeros."""
    fits, outputs = outcome["offset"].shape
    kernels, biases = np.zeros((fits, outcome["centre"].shape[1], outputs), np.float32), np.zeros((fits, outputs))
    for i in range(fits):
        if (fitted := members(outcome, [i])) and (layers := merged_layers(probe, fitted)):
            kernels[i], biases[i] = layers[0]
    return kernels, np.nan_to_num(biases)


def stack(plan: Plan, fit: Fit, side: np.ndarray, layers: Sequence[Layer], kernels: Sequence[Any]) -> Combined:
    """Weighs the layers' own probes, for each label by itself.

    Every probe's scores are standardised on the rows that it was trained on. So the weights that the halves' probes
    earn also suit the probe of all rows, whatever penalty each has chosen.

    Args:
        plan, fit: the labels and the training rows.
        side: which half each example is in.
        layers: each layer or head.
        kernels: for each of those [3, width, outputs]: the probes of `side`, of the other half, and of all rows.
    """
    task, first = plan.task, side[fit.train]
    crossed = np.empty((len(layers), len(fit.train), task.outputs), np.float32)
    means, units = np.empty((2, len(layers), task.outputs))
    for i, (layer, three) in enumerate(zip(layers, kernels, strict=True)):
        *halves, whole = np.split(layer.scores(np.hstack(three), fit.train, shrunk=True), 3, axis=1)
        for scores, trained in zip(halves, (first, ~first), strict=True):
            mean, unit = _standardising(plan, scores[trained])
            crossed[i, ~trained] = (scores[~trained] - mean) * unit
        means[i], units[i] = _standardising(plan, whole)

    y, offset, spread = _targets(plan, fit)
    by_label = zip(np.split(crossed, task.labels, axis=2), y.T, strict=True)
    found = [weigh_layers(task.kind, np.ascontiguousarray(scores), label[:, None]) for scores, label in by_label]
    weights, bias, ended, steps = (np.array(each) for each in zip(*found, strict=True))
    factors = np.repeat(weights.T, task.classes, axis=1) * units * spread
    return Combined(
        [three[2] * factor for three, factor in zip(kernels, factors, strict=True)],
        bias.ravel() * spread + offset - (factors * means).sum(0),
        (weights / weights.sum(1, keepdims=True)).mean(0),
        ended,
        steps,
    )


def mix(plan: Plan, fit: Fit, side: np.ndarray, layers: Sequence[Layer], compute: Compute) -> Combined:
    """Learns `h = sum_l s_l (x_l - centre_l) / scale_l` and a probe of `h` in turn, from equal shares `s`.

    Given the shares, the probe is an ordinary fit on one layer. Given the probe, its score is linear in the shares,
    which `weigh_layers` then solves for. Positive weights are the softmax and the gain of Tenney et al. in one.

    Args:
        plan: with one probe.
        fit, side, layers: as in `stack`.
        compute: how the machine may be used.
    """
    [(name, probe)] = plan.probes.items()
    first = side[fit.train]
    three = [half_of(plan, fit, side), half_of(plan, fit, ~side), replace(fit, role="real", test=fit.test[:0])]
    rounds, y = replace(plan, fits=three), _targets(plan, fit)[0]
    shares = np.full(len(layers), 1 / len(layers))
    for remaining in reversed(range(MOST_ROUNDS)):
        [(_, fitted)] = train(_mixed(layers, shares), rounds, [Place(0)], replace(compute, progress=False))
        outcome = fitted[name]
        kernels, biases = affine(probe, outcome)
        if not remaining:
            break
        both = np.hstack([kernels[0], kernels[1]])
        halves = np.split(np.stack([each.scores(both / each.scale, fit.train, shrunk=True) for each in layers]), 2, 2)
        crossed = np.empty_like(halves[0])
        for scores, trained in zip(halves, (first, ~first), strict=True):
            _, unit = _standardising(plan, np.tensordot(shares, scores[:, trained], 1))
            crossed[:, ~trained] = (scores[:, ~trained] - scores[:, trained].mean(1, keepdims=True)) * unit
        weights = weigh_layers(plan.task.kind, crossed, y).weights
        if np.abs(weights / weights.sum() - shares).sum() / 2 < _SETTLED:
            break
        shares = weights / weights.sum()
    each_layer = [kernels[2] * (share / layer.scale) for share, layer in zip(shares, layers, strict=True)]
    return Combined(each_layer, biases[2], shares, outcome["ended"][2], outcome["steps"][2])


def outcome_of(plan: Plan, probe: Probe, combine: Callable[[int, list[Layer]], Combined], x: Activations) -> Outcome:
    """What the trainer would give for a layer, and the "shares". `combine` takes a fit's index and its layers."""
    slabs = [x.slab(*place, probe.pooling) for place in x.places]
    logits = np.zeros((len(plan.fits), max(len(fit.test) for fit in plan.fits), plan.task.outputs))
    found, centres = [], []
    for i, fit in enumerate(plan.fits):
        layers = [Layer(slab, fit.train) for slab in slabs]
        found.append(one := combine(i, layers))
        centres.append(np.concatenate([layer.centre + layer.slab.origin for layer in layers]))
        if len(fit.test):
            logits[i, : len(fit.test)] = _held_out(probe, layers, one, fit.test)

    kernels, bias, shares, ended, steps = zip(*found, strict=True)
    ended = np.where(plan.learnable, ended, Ending.ONE_CLASS)
    sound = np.repeat(~np.isin(ended, (Ending.ONE_CLASS, Ending.DIVERGED)), plan.task.classes, axis=1)
    return {
        "logits": np.where(sound[:, None], logits, np.nan).astype(plan.targets.dtype),
        "converged": np.isin(ended, SETTLED),
        "ended": ended.astype(np.int8),
        "steps": np.array(steps),
        "inner_loss": np.full(ended.shape, np.nan),
        "penalty": np.full(ended.shape, np.nan),
        "weights": {"kernel": np.array([np.vstack(each) for each in kernels], np.float32), "bias": np.array(bias)},
        "centre": np.array(centres),
        "offset": np.where(sound, 0, np.nan),
        "spread": np.ones(sound.shape),
        "shares": np.array(shares),
    }


def _held_out(probe: Probe, layers: Sequence[Layer], one: Combined, rows: Rows) -> Float[np.ndarray, "rows outputs"]:
    def scores(rows: Rows | None) -> Any:
        return sum(layer.scores(kernel, rows).astype(float) for layer, kernel in zip(layers, one.kernels, strict=True))

    if probe.centring != "dataset":
        return scores(rows) + one.bias
    parts = np.split(scores(None), layers[0].slab.bounds[1:-1])  # Each dataset is scored about its own mean.
    return np.concatenate([part - part.mean(0) + parts[0].mean(0) for part in parts])[rows] + one.bias


def _mixed(layers: Sequence[Layer], shares: np.ndarray) -> Activations:
    slab = layers[0].slab
    total = np.zeros((len(slab), slab.width), np.float32)
    for layer, share in zip(layers, shares, strict=True):
        start = 0
        for block in layer.slab.blocks(less_origin=True):
            total[start : start + len(block)] += (block - layer.centre) * np.float32(share / layer.scale)
            start += len(block)
    return Activations(*np.split(total, slab.bounds[1:-1]))


def _standardising(plan: Plan, scores: Float[np.ndarray, "rows outputs"]) -> tuple[np.ndarray, np.ndarray]:
    """Each output's mean, and the inverse of its standard deviation, which the classes of a label share."""
    variance = scores.var(0, dtype=float).reshape(plan.task.labels, -1).mean(1).repeat(plan.task.classes)
    return scores.mean(0, dtype=float), np.where(variance > 0, variance, np.inf) ** -0.5


def _targets(plan: Plan, fit: Fit) -> tuple[Float[np.ndarray, "rows labels"], np.ndarray | float, np.ndarray | float]:
    """Those of the training rows, with the offset and spread that standardise a regression's."""
    y = plan.targets[fit.target, fit.train]
    if plan.task.kind != "regression":
        return y, 0.0, 1.0
    known = np.ma.masked_invalid(y)
    offset, spread = known.mean(0).filled(0), known.std(0).filled(0)
    return (y - offset) / np.where(spread > 0, spread, 1), offset, spread


def _median_of_positive(values: np.ndarray) -> float:
    """Most cells of a sparse layer, and most rows of a first layer, may lie at the centre."""
    return float(np.median(values[values > 0])) if values.any() else 1.0
