"""How often a verdict is wrong: for the default probes on dirty activations, and for the tests on made-up scores.

python -m benchmarks.calibration worlds --draws 40 --only sinks xor
python -m benchmarks.calibration worlds --width 256
python -m benchmarks.calibration tests --draws 2000
"""

import argparse
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri
from threadpoolctl import threadpool_limits

from benchmarks import worlds
from benchmarks.nulls import FOLDS, drawn, evaluation, grouping, heads, labelling, noise, readings, refitted, tied
from probing_jax import Result, sweep
from probing_jax.scores.records import Evaluation, ProbeScores, Run
from probing_jax.stats import paired
from probing_jax.stats.estimates import estimate
from probing_jax.stats.places import where

Trial = Callable[[np.random.Generator], dict[str, bool]]
COLUMNS = ("Overall", "Any layer", "Better or worse", "Pooled Wilcoxon")


def result(evaluations: Evaluation | Sequence[Evaluation]) -> Result:
    return Result(Run(evaluations=[evaluations] if isinstance(evaluations, Evaluation) else evaluations))


def compared(scenario: Callable, a: object = "a", b: object = "b", **options: str) -> Trial:
    def trial(rng: np.random.Generator) -> dict[str, bool]:
        c = result(scenario(rng)).compare(a, b, **options)
        found = {"Overall": c.pvalue < 0.05, "Better or worse": c.verdict in ("better", "worse")}
        if len(cells := c.by_layer["difference"]) > 1:
            found["Any layer"] = c.by_layer["pvalue"].min() < 0.05
            if "by" not in options:
                found["Pooled Wilcoxon"] = paired(cells, 0 * cells).pvalue < 0.05
        return found

    return trial


def ranked(rng: np.random.Generator) -> dict[str, bool]:
    return {"Overall": result(readings(rng, depths=(4, 3, 2))).pairwise["pvalue"].min() < 0.05}


def sliced(rng: np.random.Generator, one_class: bool) -> dict[str, bool]:
    group = grouping(rng, 400)
    y = labelling(rng, group)
    e = evaluation(y, group, {"p": ProbeScores(logits=(2 * (y - 0.5) + noise(rng, group, 1, 1))[None], linear=True)})
    kind = group // FOLDS % 3 * 2 + (y[:, 0].astype(int) if one_class else group // 200)
    return {"Overall": result(e).slices({"kind": kind})["pvalue"].min() < 0.05}


def best_left_out(rng: np.random.Generator) -> dict[str, bool]:
    """All layers are equally good, so any one of them is a best one."""
    return {"Overall": 0 not in where(readings(rng, depths=(12,), inner=False)[0], "p").tied}


def recall_missed(rng: np.random.Generator, negatives: int) -> dict[str, bool]:
    y = (np.arange(2 * negatives * FOLDS) < negatives * FOLDS)[:, None].astype(float)
    scores = ProbeScores(logits=(2.5 * y + rng.normal(size=y.shape))[None, None], linear=True)
    low, high = estimate(evaluation(y, np.arange(len(y)), {"p": scores}), "p", "recall_at_fpr_0.01").interval()
    return {"Overall": not low[0] <= ndtr(2.5 + ndtri(0.01)) <= high[0]}


SCENARIOS: dict[str, Trial] = {
    "Null, 150 groups": compared(drawn),
    "Null, 150 groups, accuracy": compared(drawn, metric="accuracy"),
    "Null, 150 groups, average precision": compared(drawn, metric="average_precision"),
    "Null, 25 groups of about 24": compared(partial(drawn, groups=25, size=24)),
    "Null, 600 single examples": compared(partial(drawn, groups=600, size=1)),
    "Null, 4 labels of prevalence 0.05": compared(partial(drawn, labels=4, prevalence=0.05)),
    "Null, refitted, different features": compared(refitted),
    "Null, refitted, no concept": compared(partial(refitted, signal=0)),
    "Null, refitted, same feature": compared(partial(refitted, shared=True)),
    "AUROC +0.01": compared(partial(drawn, gain=0.064)),
    "AUROC +0.02": compared(partial(drawn, gain=0.131)),
    "AUROC +0.04": compared(partial(drawn, gain=0.277)),
    "Null, 2,400 single examples, recall at 1%, 1 layer": compared(
        partial(drawn, groups=2400, size=1, layers=1), metric="recall_at_fpr_0.01"
    ),
    "Null, 5 seeds that move AUROC by 0.02, 1 layer": compared(partial(drawn, seeds=5, layers=1)),
    "Null, 270 heads": compared(partial(heads, layers=30, each=9)),
    "Null, refitted, 64 features, 1 layer": compared(partial(refitted, width=64, layers=1)),
    "Null, refitted, 3 splits, 1 layer": compared(partial(refitted, splits=3, layers=1)),
    "Null, models of 12 and 4 layers": compared(readings, by="model"),
    "Null, those models without inner splits": compared(partial(readings, inner=False), by="model"),
    "Null, sites of 2 layers": compared(partial(readings, by="site", depths=(2, 2), likeness=0.3), by="site"),
    "Null, poolings of 2 layers": compared(partial(readings, by="pooling", depths=(2, 2), likeness=0.8), by="pooling"),
    "Null, revisions of 2 layers, split differently": compared(
        partial(readings, by="revision", depths=(2, 2), likeness=0.8, own_folds=True), by="revision"
    ),
    "Null, two layers": compared(partial(readings, depths=(4,), inner=False), 0, 3, by="layer"),
    "Null, two heads": compared(partial(heads, layers=2, each=2), (0, 1), (1, 0), by="head"),
    "Null, any pair in a ranking of 3 models": ranked,
    "Null, any of 6 slices": partial(sliced, one_class=False),
    "Null, any of 6 slices of one class": partial(sliced, one_class=True),
    "A best layer is not among the tied": best_left_out,
    "Recall at 1% misses the truth, 100 negatives a fold": partial(recall_missed, negatives=100),
    "Recall at 1% misses the truth, 500 negatives a fold": partial(recall_missed, negatives=500),
    "Null, those models without inner splits or a concept": compared(
        partial(readings, inner=False, signal=0), by="model"
    ),
    "Null, 2 independent layers that tie": compared(partial(tied, examples=1500), by="model"),
    "Null, 4 that nearly tie": compared(partial(tied, depths=(4, 4), fall=0.4), by="model"),
    "Null, those 4 without inner splits": compared(partial(tied, depths=(4, 4), fall=0.4, inner=False), by="model"),
    "Null, those 4 without inner splits, on a hold-out": compared(
        partial(tied, depths=(4, 4), fall=0.4, inner=False, held_out=True), by="model"
    ),
    "Null, 30 layers of noise against 1, without inner splits": compared(
        partial(tied, depths=(30, 1), signal=0, inner=False, examples=200), by="model"
    ),
}


def rates(trial: Trial, trials: int, seed: int = 0) -> dict[str, float]:
    """The share of trials with p < 0.05 by each test, and with the verdict "better" or "worse"."""
    rng = np.random.default_rng(seed)
    outcomes = [trial(rng) for _ in range(trials)]
    return {name: float(np.mean([outcome[name] for outcome in outcomes])) for name in outcomes[0]}


def verdict_on(world: worlds.World, seed: int) -> dict[str, float]:
    """What `sweep` says of the MLP, with every default."""
    with warnings.catch_warnings(action="ignore"):
        c = sweep(world.x, world.y, groups=world.groups, seed=seed, progress=False).compare("mlp", "logistic")
    worse = c.verdict == "worse" or c.failed_to_fit
    return {"better": c.verdict == "better", "worse": worse, "mlp": c.scores[0], "logistic": c.scores[1]}


def print_worlds(only: Sequence[str], draws: int) -> None:
    print("| World | Concept | Better | Worse or failed | Logistic | MLP |\n|---|---|--:|--:|--:|--:|")
    for concept, kinds in {"linear": worlds.LINEAR, "curved": worlds.CURVED}.items():
        for name, draw in kinds.items():
            if any(text in name for text in only):
                found = pd.DataFrame([verdict_on(draw(seed), seed) for seed in range(draws)])
                counts = f"{found['better'].sum()} | {found['worse'].sum()}"
                scores = f"{found['logistic'].mean():.3f} | {found['mlp'].mean():.3f}"
                print(f"| {name} | {concept} | {counts} | {scores} |", flush=True)
    print(f"Counts are of {draws} draws. CPU time: {time.process_time():.0f} s.")


def print_tests(only: Sequence[str], draws: int) -> None:
    print(f"| Scenario | {' | '.join(COLUMNS)} |\n|---|---|---|---|---|")
    for seed, (name, trial) in enumerate(SCENARIOS.items()):
        if any(text in name for text in only):
            shares = rates(trial, draws, seed)
            cells = [f"{shares[column]:.1%}" if column in shares else "" for column in COLUMNS]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["worlds", "tests"])
    parser.add_argument("--draws", type=int, help="For each row: by default 20 worlds, or 1,000 tests.")
    parser.add_argument("--only", nargs="+", default=[""], help="Run the rows whose names hold one of these.")
    parser.add_argument("--width", type=int, default=worlds.WIDTH, help="Of the worlds, except for the sparse one.")
    flags = parser.parse_args()
    worlds.WIDTH = flags.width
    with threadpool_limits(1):
        if flags.part == "worlds":
            print_worlds(flags.only, flags.draws or 20)
        else:
            print_tests(flags.only, flags.draws or 1000)


if __name__ == "__main__":
    main()
