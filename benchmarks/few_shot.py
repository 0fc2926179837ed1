"""Few-shot curves beside a scikit-learn loop: python -m benchmarks.few_shot [--activations X.npy --labels Y.npy]

The work is 5 sizes x 10 draws at each of 6 layers: standardise, fit with C = 1, and measure on all held-out rows. Ours
is the few-shot part of one `sweep`, from an empty cache of compiled programs. For each size, scikit-learn takes the
quickest of its settings that comes within 1% of the optimum, and our metrics, which are quicker than its own. It is
timed on a few draws for each core, and scaled to all.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
from joblib import Parallel, delayed
from sklearn import config_context
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

import probing_jax
from benchmarks.cold import CORES, cold_sweep
from benchmarks.extraction_common import machine, timed
from probing_jax.controls.few_shot import FewShot
from probing_jax.data.dataset import make_dataset
from probing_jax.scores import metrics
from probing_jax.train.plan import Fit

SHOTS = [1, 2, 4, 8, 16]
SETTINGS = [
    {"solver": solver, "tol": 10.0**-power} for solver in ("lbfgs", "newton-cg") for power in (4, 4.5, 5, 5.5, 6)
]


def made_up() -> tuple[np.ndarray, np.ndarray]:
    """The size of all-MiniLM-L6-v2 on Banking77, with a falling spectrum and classes that overlap."""
    rng = np.random.default_rng(0)
    y = rng.integers(77, size=13083)
    factors = 0.7 * rng.standard_normal((77, 384), np.float32)[y] * (np.arange(384) < 64)
    mixings = rng.standard_normal((6, 384, 384), np.float32) / np.arange(4, 388, dtype=np.float32)[:, None] ** 0.5
    return np.stack([(factors + rng.standard_normal(factors.shape, np.float32)) @ each for each in mixings]), y


def logits_of(x: np.ndarray, y: np.ndarray, fit: Fit, **setting: Any) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"), config_context(assume_finite=True, skip_parameter_validation=True):
        scaler = StandardScaler().fit(x[fit.train])
        model = LogisticRegression(max_iter=5000, **setting).fit(scaler.transform(x[fit.train]), y[fit.train])
    kernel = (model.coef_ / scaler.scale_).T.astype(x.dtype)
    return x[fit.test] @ kernel + (model.intercept_ - scaler.mean_ @ kernel).astype(x.dtype)


def one_draw(
    x: np.ndarray, y: np.ndarray, fits: list[Fit], settings: list[dict[str, Any]]
) -> tuple[float, list[float]]:
    """Its CPU seconds and its accuracy at each size."""
    start, accuracies = time.process_time(), []
    with threadpool_limits(1):
        for fit, setting in zip(fits, settings, strict=True):
            logits = logits_of(x, y, fit, **setting)
            measured = metrics.measure("multiclass", y[fit.test], logits, metrics.metrics_of("multiclass"))
            accuracies.append(float(measured["accuracy"]))
    return time.process_time() - start, accuracies


def best_setting(x: np.ndarray, y: np.ndarray, fit: Fit) -> dict[str, Any]:
    optimum, trials = logits_of(x.astype(float), y, fit, solver="newton-cg", tol=1e-7), {}
    for setting in SETTINGS:
        if setting["solver"] not in trials:  # A tighter tolerance is only slower.
            seconds, logits = in_cpu_seconds(partial(logits_of, x, y, fit, **setting))
            if np.linalg.norm(logits - optimum) < 0.01 * np.linalg.norm(optimum):
                trials[setting["solver"]] = seconds, setting
    return min(trials.values(), key=lambda trial: trial[0], default=(0, SETTINGS[-1]))[1]


def in_cpu_seconds(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.process_time()
    found = work()
    return time.process_time() - start, found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--activations", help="[layers, examples, width]; by default 6 x 13,083 x 384 are made up")
    parser.add_argument("--labels", help="more than two classes, as numbers from 0")
    parser.add_argument("--held_out", type=int, default=3080, help="how many of the last examples are scored")
    parser.add_argument("--draws", type=int, default=10)
    flags = parser.parse_args()
    x, y = (np.load(flags.activations), np.load(flags.labels)) if flags.activations else made_up()
    split = np.where(np.arange(len(y)) < len(y) - flags.held_out, "train", "test")
    ours: dict[str, Any] = {}

    def few_shot_part(control: FewShot, job: Any, run: Any = FewShot.run) -> Any:
        ours["fits"] = control.plan(job.plan).fits  # type: ignore[union-attr]
        ours["wall"], (ours["cpu"], found) = timed(partial(in_cpu_seconds, partial(run, control, job)))
        return found

    data, probe = make_dataset("data", [], y, split=split), probing_jax.Logistic(1.0, scaling="standardise")
    options = {"folds": "official", "controls": "none", "group_copies": "none", "shots": SHOTS, "draws": flags.draws}
    with mock.patch.object(FewShot, "run", few_shot_part):
        whole, result = cold_sweep(x, data, probe, **options)

    draws = [ours["fits"][at : at + len(SHOTS)] for at in range(0, len(ours["fits"]), len(SHOTS))]
    with threadpool_limits(1):
        tuned = [best_setting(x[len(x) // 2], y, fit) for fit in draws[0]]
    sample = [(i % len(x), i % flags.draws) for i in range(CORES * -(-len(x) // CORES))]
    table, scale = result.few_shot.set_index(["layer", "draw"]).sort_index(), len(x) * flags.draws / len(sample)
    print(f"{machine()}; {list(x.shape)}, {y.max() + 1} classes, {len(table)} fits")
    print(f"Ours {ours['wall']:.1f} s ({ours['cpu']:.1f} CPU s), of {whole:.1f} s with the fits on all rows")
    Parallel(CORES)(delayed(one_draw)(x[0], y, draws[0][:1], [{}]) for _ in range(2 * CORES))  # Their imports.
    for name, settings in (("within 1% of the optimum", tuned), ("at its default tolerance", [{}] * len(SHOTS))):
        tasks = [delayed(one_draw)(x[layer], y, draws[draw], settings) for layer, draw in sample]
        wall, found = timed(partial(Parallel(CORES), tasks))
        seconds, accuracies = zip(*found, strict=True)
        gap = np.abs(np.array(accuracies) - [table.loc[each, "accuracy"] for each in sample]).max()
        wall, cpu = scale * wall, scale * sum(seconds)
        print(f"scikit-learn {name}: {wall:.1f} s ({cpu:.1f} CPU s), with {settings}")
        print(f"  {wall / ours['wall']:.1f}x ({cpu / ours['cpu']:.1f}x). Accuracies differ by up to {gap:.4f}.")


if __name__ == "__main__":
    main()
