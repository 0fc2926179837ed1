"""The concepts recipe beside a PyTorch loop of it: python -m benchmarks.concepts LABELS.csv

LABELS.csv holds the CrowS-Pairs sentences with the columns `pair`, `text` and one for each group. For each model, this
prints the mean PR-AUC of the recipe, of the loop, and of the recipe with one quirk undone at a time. The timed work is
both probes on four folds; ours includes compilation, for the first model, and reuses it for others of the same width.
"""

import argparse
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.metrics import auc, precision_recall_curve

import probing_jax
from benchmarks import peers
from benchmarks.extraction_common import timed
from benchmarks.training import THREADS
from probing_jax.activations.extraction import Extraction
from probing_jax.models.model import open_model
from probing_jax.probes.recipes import RECIPES

MODELS = ["distilbert/distilbert-base-uncased", "FacebookAI/roberta-base", "google-bert/bert-base-uncased"]
PROBES = ("logistic", "mlp")


def mean_area(result: Any) -> str:
    means = result.table.groupby(["probe", "label"]).pr_auc.mean().groupby("probe").mean()
    return " / ".join(f"{means[probe]:.3f}" for probe in PROBES if probe in means)


def loop_area(y: np.ndarray, logits: np.ndarray, folds: np.ndarray) -> float:
    def area(labels: np.ndarray, scores: np.ndarray) -> float:
        return auc(*precision_recall_curve(labels, scores)[1::-1]) if labels.any() else np.nan

    areas = [[area(y[folds == f, i], logits[folds == f, i]) for f in np.unique(folds)] for i in range(y.shape[1])]
    return float(np.nanmean(np.nanmean(areas, axis=1)))


def race(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, list[float]]:
    ours, result = timed(partial(probing_jax.sweep, x, y, recipe="concepts"))
    folds, theirs, areas = result.examples.fold.to_numpy(), 0.0, []
    for probe in PROBES:
        steps = result.table[result.table.probe == probe].groupby("fold").steps.first()
        runs = [timed(partial(peers.concepts_loop, x, y, folds, probe, threads, steps)) for threads in THREADS]
        seconds, logits = min(runs, key=lambda run: run[0])
        theirs += seconds
        areas.append(f"{loop_area(y, logits[0], folds):.3f}")
    print(f"  concepts recipe: {mean_area(result)} in {ours:.1f} s")
    print(f"  PyTorch loop: {' / '.join(areas)} in {theirs:.1f} s; ratio {theirs / ours:.1f}x", flush=True)
    return folds, [ours, theirs]


def variations(x: np.ndarray, y: np.ndarray, folds: np.ndarray, pairs: np.ndarray) -> None:
    plain = [replace(getattr(RECIPES["concepts"], name), name=name, loss="standard") for name in PROBES]
    cases: dict[str, dict[str, Any]] = {
        "ordinary cross-entropy": {"probes": plain, "recipe": "concepts", "folds": folds},
        "default recipe, same folds": {"folds": folds},
        "default recipe, pairs together": {"folds": 4, "groups": pairs},
    }
    for name, arguments in cases.items():
        print(f"  {name}: {mean_area(probing_jax.sweep(x, y, **arguments))}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels")
    parser.add_argument("--race_only", action="store_true")
    flags = parser.parse_args()
    data, times = probing_jax.load_dataset(flags.labels, group_column="pair"), []
    for model in MODELS:
        dumps = open_model(model).dumps({data.name: data.texts}, Extraction(sites=["final"], poolings=["mean"]), None)
        x = dumps[data.name]["final", "mean"][0]
        print(f"{model}: mean PR-AUC, linear / MLP")
        folds, seconds = race(x, data.labels)
        times.append(seconds)
        if not flags.race_only:
            variations(x, data.labels, folds, data.groups)
    ours, theirs = np.sum(times, axis=0)
    print(f"All models: {ours:.1f} s against {theirs:.1f} s, {theirs / ours:.1f}x")


if __name__ == "__main__":
    main()
