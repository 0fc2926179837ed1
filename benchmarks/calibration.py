"""How often the calibrated comparison, and the pooled Wilcoxon test, find a difference.

    python -m benchmarks.calibration

Drawn scores have a known truth, with the fitted probes held fixed. Refitted probes are trained afresh on each trial's
folds, which adds the dependence between folds that held-out scores cannot show.
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from probing_jax import sweep
from probing_jax.scores.records import Evaluation, ProbeScores
from probing_jax.stats import paired
from probing_jax.stats.comparison import compare
from probing_jax.stats.estimates import difference

LAYERS, FOLDS = 12, 5
Scenario = Callable[[np.random.Generator], Evaluation]


def grouping(rng: np.random.Generator, groups: int, size: int) -> np.ndarray:
    """Groups of 1 to 2 * size - 1 examples."""
    return np.repeat(np.arange(groups), rng.integers(1, 2 * size, groups))


def noise(rng: np.random.Generator, group: np.ndarray, width: int) -> np.ndarray:
    """[layers, examples, width] of unit variance, half shared within a group; neighbouring layers correlate at 0.9."""
    draws = rng.normal(size=(LAYERS, len(group), width)) + rng.normal(size=(LAYERS, group.max() + 1, width))[:, group]
    for layer in range(1, LAYERS):
        draws[layer] = 0.9 * draws[layer - 1] + np.sqrt(1 - 0.9**2) * draws[layer]
    return draws / np.sqrt(2)


def labelling(rng: np.random.Generator, group: np.ndarray, labels: int, prevalence: float) -> np.ndarray:
    """Four examples in five have their group's label."""
    of_group = (rng.random((group.max() + 1, labels)) < prevalence)[group]
    return np.where(rng.random(of_group.shape) < 0.8, of_group, rng.random(of_group.shape) < prevalence).astype(float)


def evaluation(y: np.ndarray, group: np.ndarray, a: np.ndarray, b: np.ndarray) -> Evaluation:
    return Evaluation(
        task="binary" if y.shape[1] == 1 else "multilabel",
        label_names=[str(label) for label in range(y.shape[1])],
        layers=range(LAYERS),
        rows=np.arange(len(y)),
        labels=y,
        groups=group,
        folds=group % FOLDS,
        probes={"a": ProbeScores(logits=a[None], linear=False), "b": ProbeScores(logits=b[None], linear=True)},
    )


def drawn(
    rng: np.random.Generator,
    groups: int = 150,
    size: int = 4,
    labels: int = 1,
    prevalence: float = 0.5,
    gain: float = 0,
) -> Evaluation:
    """Two probes with an AUROC of 0.86 whose errors correlate at 0.8; `gain` widens the first one's class gap."""
    group = grouping(rng, groups, size)
    y = labelling(rng, group, labels, prevalence)
    common = np.sqrt(0.8) * noise(rng, group, labels)
    a, b = ((1.5 + extra) * (y - 0.5) + common + np.sqrt(0.2) * noise(rng, group, labels) for extra in (gain, 0))
    return evaluation(y, group, a, b)


def refitted(rng: np.random.Generator, signal: float, shared: bool = False) -> Evaluation:
    """Two ridge probes on 8 features each. The concept is in one feature of each, the same one if `shared`."""
    group = grouping(rng, 150, 4)
    y = labelling(rng, group, 1, 0.5)
    first, second = noise(rng, group, 8), noise(rng, group, 8)
    if shared:
        second[..., 0] = first[..., 0]
    scores = np.zeros((2, LAYERS, len(y), 1))
    for probe, x in enumerate((first, second)):
        x[..., :1] += signal * (y - 0.5)
        for fold in range(FOLDS):
            test = group % FOLDS == fold
            train = x[:, ~test] - x[:, ~test].mean(axis=1, keepdims=True)
            weights = np.linalg.solve(train.mT @ train + np.eye(8), train.mT @ y[~test])
            scores[probe][:, test] = x[:, test] @ weights
    return evaluation(y, group, *scores)


SCENARIOS: dict[str, tuple[Scenario, str]] = {
    "Null, 150 groups": (drawn, "auroc"),
    "Null, 150 groups, accuracy": (drawn, "accuracy"),
    "Null, 150 groups, average precision": (drawn, "average_precision"),
    "Null, 25 groups of about 24": (partial(drawn, groups=25, size=24), "auroc"),
    "Null, 600 single examples": (partial(drawn, groups=600, size=1), "auroc"),
    "Null, 4 labels of prevalence 0.05": (partial(drawn, labels=4, prevalence=0.05), "auroc"),
    "Null, refitted, different features": (partial(refitted, signal=1.5), "auroc"),
    "Null, refitted, no concept": (partial(refitted, signal=0), "auroc"),
    "Null, refitted, same feature": (partial(refitted, signal=1.5, shared=True), "auroc"),
    "AUROC +0.01": (partial(drawn, gain=0.064), "auroc"),
    "AUROC +0.02": (partial(drawn, gain=0.131), "auroc"),
    "AUROC +0.04": (partial(drawn, gain=0.277), "auroc"),
}


def rates(scenario: Scenario, metric: str, trials: int, seed: int = 0) -> dict[str, float]:
    """The share of trials with p < 0.05 by each test, and with the verdict "better" or "worse"."""
    rng = np.random.default_rng(seed)
    outcomes = []
    for _ in range(trials):
        e = scenario(rng)
        comparison = compare([e], "a", "b", metric)
        cells = difference(e, "a", "b", metric).value
        outcomes.append(
            {
                "overall": comparison.pvalue < 0.05,
                "any layer": comparison.by_layer["pvalue"].min() < 0.05,
                "verdict": comparison.verdict in ("better", "worse"),
                "pooled Wilcoxon": paired(cells, np.zeros(LAYERS)).pvalue < 0.05,
            }
        )
    return {name: float(np.mean([outcome[name] for outcome in outcomes])) for name in outcomes[0]}


def default_probes(trials: int, seed: int = 0) -> None:
    """The real probes, on a concept that is linear and on none: how often is the MLP called better, or failed?"""
    rng, group = np.random.default_rng(seed), np.arange(600) // 4
    for name, signal in {"a linear concept": 2.0, "no concept": 0.0}.items():
        outcomes = []
        for _ in range(trials):
            x = noise(rng, group, 32)[:2] * np.logspace(0, -1, 32)
            y = signal * x[:, :, :8].sum((0, 2)) / 4 + noise(rng, group, 1)[0, :, 0] > 0
            x = x @ np.linalg.qr(rng.normal(size=(32, 32)))[0]
            with warnings.catch_warnings(action="ignore"):
                c = sweep(x, y, folds=group % FOLDS, groups=group).compare("mlp", "logistic")
            outcomes.append([c.verdict == "better", "failed" in c.note, c.difference])
        better, failed, gap = np.mean(outcomes, axis=0)
        print(f"Default probes, {name}: MLP better in {better:.1%}, failed in {failed:.1%}, mean difference {gap:+.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--probe_trials", type=int, default=200)
    flags = parser.parse_args()
    print("| Scenario | Overall | Any layer | Better or worse | Pooled Wilcoxon |\n|---|---|---|---|---|")
    with threadpool_limits(1):
        for seed, (name, (scenario, metric)) in enumerate(SCENARIOS.items()):
            shares = rates(scenario, metric, flags.trials, seed).values()
            print(f"| {name} | " + " | ".join(f"{share:.1%}" for share in shares) + " |", flush=True)
    default_probes(flags.probe_trials)


if __name__ == "__main__":
    main()
