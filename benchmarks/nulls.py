"""Made-up evaluations with a known truth, for the calibration benchmark.

Drawn scores hold the fitted probes fixed. Refitted probes are trained afresh on each trial's folds, which adds the
dependence between folds that held-out scores cannot show.
"""

from dataclasses import replace

import numpy as np

from probing_jax.scores.records import Evaluation, ProbeScores

LAYERS, FOLDS = 12, 5


def grouping(rng: np.random.Generator, groups: int = 150, size: int = 4) -> np.ndarray:
    """Groups of 1 to 2 * size - 1 examples."""
    return np.repeat(np.arange(groups), rng.integers(1, 2 * size, groups))


def noise(
    rng: np.random.Generator, group: np.ndarray, width: int, layers: int = LAYERS, neighbours: float = 0.9
) -> np.ndarray:
    """[layers, examples, width] of unit variance, half shared within a group. `neighbours` correlates the layers."""
    draws = rng.normal(size=(layers, len(group), width)) + rng.normal(size=(layers, group.max() + 1, width))[:, group]
    for layer in range(1, layers):
        draws[layer] = neighbours * draws[layer - 1] + np.sqrt(1 - neighbours**2) * draws[layer]
    return draws / np.sqrt(2)


def labelling(rng: np.random.Generator, group: np.ndarray, labels: int = 1, prevalence: float = 0.5) -> np.ndarray:
    """Four examples in five have their group's label."""
    of_group = (rng.random((group.max() + 1, labels)) < prevalence)[group]
    return np.where(rng.random(of_group.shape) < 0.8, of_group, rng.random(of_group.shape) < prevalence).astype(float)


def evaluation(y: np.ndarray, group: np.ndarray, probes: dict[str, ProbeScores], **fields: object) -> Evaluation:
    seeds, layers = next(iter(probes.values())).logits.shape[:2]
    defaults = {
        "task": "binary" if y.shape[1] == 1 else "multilabel",
        "label_names": [str(label) for label in range(y.shape[1])],
        "layers": range(layers),
        "seeds": range(seeds),
        "folds": group % FOLDS,
    }
    return Evaluation(rows=np.arange(len(y)), labels=y, groups=group, probes=probes, **defaults | fields)


def drawn(
    rng: np.random.Generator,
    groups: int = 150,
    size: int = 4,
    labels: int = 1,
    prevalence: float = 0.5,
    gain: float = 0,
    layers: int = LAYERS,
    seeds: int = 1,
) -> Evaluation:
    """Two probes with an AUROC of 0.86 whose errors correlate at 0.8; `gain` widens the first one's class gap.

    Several `seeds` each move that gap by chance, and its AUROC by about 0.02.
    """
    group = grouping(rng, groups, size)
    y = labelling(rng, group, labels, prevalence)
    common = np.sqrt(0.8) * noise(rng, group, labels, layers)
    luck = rng.normal(0, 0.13, (seeds, 1, 1, 1)) if seeds > 1 else np.zeros((1, 1, 1, 1))
    logits = {
        name: (1.5 + extra) * (y - 0.5) + common + np.sqrt(0.2) * noise(rng, group, labels, layers)
        for name, extra in {"a": gain + luck, "b": 0 * luck}.items()
    }
    return evaluation(y, group, {name: ProbeScores(logits=x, linear=name == "b") for name, x in logits.items()})


def ridge(x: np.ndarray, y: np.ndarray, splits: np.ndarray, inner: bool = False) -> ProbeScores:
    """Cross-validated on each of `splits` [seeds, examples]. The `inner` split is the next fold."""

    def fitted(train: np.ndarray, test: np.ndarray) -> np.ndarray:
        rows = x.compress(train, axis=1)
        mean = np.full((1, train.sum()), 1 / train.sum()) @ rows
        rows -= mean
        weights = np.linalg.solve(rows.mT @ rows + np.eye(x.shape[2]), rows.mT @ y[train])
        return (x.compress(test, axis=1) - mean) @ weights

    logits = np.zeros((len(splits), *x.shape[:2], 1))
    loss = np.full((len(splits), len(x), FOLDS, 1), np.nan)
    for seed, fold in np.ndindex(len(splits), FOLDS):
        test, held = splits[seed] == fold, splits[seed] == (fold + 1) % FOLDS
        logits[seed][:, test] = fitted(~test, test)
        if inner:
            loss[seed, :, fold] = ((fitted(~test & ~held, held) + 0.5 - y[held]) ** 2).mean(axis=1)
    return ProbeScores(logits=logits, linear=True, inner_loss=loss)


def refitted(
    rng: np.random.Generator,
    signal: float = 1.5,
    shared: bool = False,
    width: int = 8,
    layers: int = LAYERS,
    splits: int = 1,
) -> Evaluation:
    """Two ridge probes on features of their own. The concept is in one feature of each, the same one if `shared`."""
    group = grouping(rng)
    y, (first, second) = labelling(rng, group), (noise(rng, group, width, layers) for _ in range(2))
    if shared:
        second[..., 0] = first[..., 0]
    folds, concept = _splits(rng, group, splits), np.eye(width)[0] * signal * (y - 0.5)
    probes = {"a": ridge(first + concept, y, folds), "b": ridge(second + concept, y, folds)}
    return evaluation(y, group, probes, width=width, folds=folds[0], split_folds=folds if splits > 1 else None)


def readings(
    rng: np.random.Generator,
    by: str = "model",
    depths: tuple[int, ...] = (12, 4),
    inner: bool = True,
    likeness: float = 0,
    own_folds: bool = False,
    signal: float = 1.5,
) -> list[Evaluation]:
    """One for each depth, named "a", "b" and so on, and equally good at every layer. `likeness` correlates them."""
    group = grouping(rng)
    y, folds, found = labelling(rng, group), _splits(rng, group, len(depths)), []
    common = np.sqrt(likeness) * noise(rng, group, 8, max(depths)) if likeness else np.zeros((max(depths), 1, 1))
    for i, depth in enumerate(depths):
        x = common[:depth] + np.sqrt(1 - likeness) * noise(rng, group, 8, depth) + np.eye(8)[0] * signal * (y - 0.5)
        own = folds[[i * own_folds]]
        found.append(evaluation(y, group, {"p": ridge(x, y, own, inner)}, width=8, folds=own[0], **{by: "abcd"[i]}))
    return found


def tied(
    rng: np.random.Generator,
    depths: tuple[int, ...] = (2, 2),
    inner: bool = True,
    signal: float = 1.0,
    fall: float = 0,
    held_out: bool = False,
    examples: int = 600,
) -> list[Evaluation]:
    """Models "a" and "b", whose layers are independent. The `signal` is the same in all, or has a `fall` along depth.

    With `held_out` only one fold is scored. The others only train.
    """
    group = np.arange(examples)
    y, folds, found = labelling(rng, group), _splits(rng, group, 1), []
    for name, depth in zip("ab", depths, strict=True):
        strength = signal * np.linspace(1, 1 - fall, depth)[:, None, None]
        x = noise(rng, group, 12, depth, neighbours=0) + np.eye(12)[0] * strength * (y - 0.5)
        scores, rows = ridge(x, y, folds, inner), slice(None)
        if held_out:
            rows = folds[0] == 0
            scores = replace(scores, logits=scores.logits[:, :, rows], inner_loss=scores.inner_loss[:, :, :1])
        found.append(evaluation(y[rows], group[rows], {"p": scores}, width=12, folds=folds[0, rows], model=name))
    return found


def heads(rng: np.random.Generator, layers: int, each: int) -> Evaluation:
    """Drawn scores for every head, independent of the others'."""
    group = grouping(rng)
    y = labelling(rng, group)
    logits = [1.5 * (y - 0.5) + noise(rng, group, layers * each, 1).T[None] for _ in range(2)]
    e = evaluation(y, group, {name: ProbeScores(logits=x, linear=True) for name, x in zip("ab", logits, strict=True)})
    return replace(e, layers=np.repeat(range(layers), each), heads=np.tile(range(each), layers))


def _splits(rng: np.random.Generator, group: np.ndarray, count: int) -> np.ndarray:
    return np.stack([rng.permutation(group.max() + 1)[group] % FOLDS for _ in range(count)])
