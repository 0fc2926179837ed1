"""The trainer beside its peers: python -m benchmarks.training [--data_dir DIR | --synthetic 30,3728,576]

Ours is one call of `sweep` on every layer, compilation included. A peer tries its settings on the middle layer, and the
fastest that does the same work is timed: scikit-learn on every layer, and the slower peers on evenly spaced ones,
scaled to all. --peer_layers=0 times those on every layer too.
"""

import argparse
import importlib.util
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import jax
import numpy as np
from sklearn.metrics import roc_auc_score

import probing_jax
from benchmarks import peers
from benchmarks.extraction_common import MODEL, timed
from benchmarks.scale import synthetic
from probing_jax.activations.extraction import Extraction
from probing_jax.data.splits import assign_folds
from probing_jax.models.bridge import get_dumps
from probing_jax.train.devices import describe_backend

CORES = os.cpu_count() or 1
THREADS = sorted({1, CORES})
PENALTIES = [float(f"{c:.2g}") for c in np.logspace(-3, 1, 8)]
CONVERGED = 0.01  # A peer counts as converged with its held-out logits within 1% (RMS) of the optimum's.


@dataclass
class Race:
    work: str
    peer: str
    x: np.ndarray
    y: np.ndarray
    folds: np.ndarray
    probes: list[Any]
    recipe: str
    run_peer: Callable[..., np.ndarray]
    settings: list[dict[str, Any]]
    flops_per_step: float
    penalties: list[float] | None = None  # Set where both sides must reach the optimum.


def grid(**options: Any) -> list[dict[str, Any]]:
    return [dict(zip(options, values, strict=True)) for values in product(*options.values())]


def races(flags: argparse.Namespace) -> Iterator[tuple[str, Callable[[], Race]]]:
    x, y, groups = made_up(flags.synthetic) if flags.synthetic else hatecheck(flags.data_dir)
    folds, width = assign_folds(y[:, :1], "binary", 5, groups=groups), x.shape[2]
    full_batch = 4 * 0.8 * x.shape[1] * width

    def exact(work: str, peer: str, run: Any, settings: Any, labels: int = 1, penalties: Any = (1.0,)) -> Race:
        probes = [probing_jax.Logistic(C=c) for c in penalties]
        return Race(work, peer, x, y[:, :labels], folds, probes, "default", run, settings, full_batch, penalties)

    def scikit(work: str, labels: int, penalties: list[float]) -> Race:
        solvers = grid(solver=["lbfgs", "newton-cholesky", "newton-cg"], tol=[1e-4, 1e-5, 1e-6])
        cores = [{"threads": 1, "jobs": CORES}, *grid(threads=THREADS, jobs=[1])]
        settings = [solver | each for each in cores for solver in solvers]
        return exact(
            work, "scikit-learn", partial(peers.scikit_learn, penalties=penalties), settings, labels, penalties
        )

    def toxicity(probe: str, flops: float) -> Race:
        loop, settings = partial(peers.toxicity_loop, probe=probe), grid(threads=THREADS)
        return Race(
            f"toxicity recipe, {probe}", "PyTorch", x, y[:, :1], folds, [probe], "toxicity", loop, settings, flops
        )

    yield "one_label", partial(scikit, "converged logistic, one label", 1, [1.0])
    yield "eight_labels", partial(scikit, "converged logistic, eight labels", 8, [1.0])
    yield "eight_penalties", partial(scikit, "converged logistic, eight penalties", 1, PENALTIES)
    kit = grid(threads=THREADS, solver=["newton-cholesky", "newton-cg"], tol=[1.0, 1e-1, 1e-2], max_iter=[30])
    yield "probekit", partial(exact, "converged logistic, one label", "probekit", peers.probekit, kit)
    lab = grid(threads=THREADS, max_iter=[250, 500, 1000])
    yield "probelab", partial(exact, "converged logistic, one label", "probelab", peers.probelab, lab)
    yield "toxicity_logistic", partial(toxicity, "logistic", full_batch)
    yield "toxicity_mlp", partial(toxicity, "mlp", 4 * 32 * width * 512)


def hatecheck(data_dir: str | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """SmolLM2's last-token activations. The eight labels are hatefulness and the seven targets."""
    data, targets = (probing_jax.load_dataset(name, data_dir=data_dir) for name in ("hatecheck", "hatecheck:groups"))
    x = get_dumps(MODEL, {"hatecheck": data.texts}, Extraction())["hatecheck"]["residual", "last"]
    return np.asarray(x), np.c_[data.labels, targets.labels].astype(np.float32), data.groups


def made_up(shape: list[int]) -> tuple[np.ndarray, np.ndarray, None]:
    x = np.empty(shape, np.float32)
    return x, synthetic(x, 8), None


def peak_flops() -> float:
    """The better of NumPy's and JAX's rates on a large float32 product."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    a = np.ones((size, size), np.float32)
    b = jax.device_put(a)
    products = [lambda: jax.numpy.dot(b, b, precision="highest").block_until_ready(), lambda: a @ a]
    return 2 * size**3 / min(timed(work)[0] for work in products for _ in range(6))


def distance(logits: np.ndarray, optimum: np.ndarray) -> float:
    return float((np.linalg.norm(logits - optimum, axis=-2) / np.linalg.norm(optimum, axis=-2)).max())


def best_setting(race: Race, layer: int) -> tuple[dict[str, Any], np.ndarray | None]:
    """Tried on one layer, and on at most two of its labels. The optimum is scikit-learn's, in float64."""
    x, y, optimum = race.x[layer], race.y[:, :2], None
    if race.penalties:
        exact = {"threads": 1, "jobs": CORES, "solver": "newton-cholesky", "tol": 1e-10}
        optimum = peers.scikit_learn(x.astype(np.float64), y, race.folds, race.penalties, **exact)
    trials, settled, hopeless = [], set(), set()
    for setting in race.settings:
        method = tuple(setting.get(name) for name in ("solver", "threads", "jobs"))
        accuracy = tuple(setting.get(name) for name in ("solver", "tol", "max_iter"))
        if method in settled or accuracy in hopeless:  # A tighter tolerance is slower, and more cores no more exact.
            continue
        seconds, logits = timed(partial(race.run_peer, x, y, race.folds, **setting))
        error = 0.0 if optimum is None else distance(logits, optimum)
        trials.append((max(error, CONVERGED), seconds, setting))
        (settled if error <= CONVERGED else hopeless).add(method if error <= CONVERGED else accuracy)
        print(f"  tried {setting}: {seconds:.2f} s, {error:.2%} from the optimum", flush=True)
    return min(trials, key=lambda trial: trial[:2])[2], optimum


def run_race(race: Race, peer_layers: int, peak: float) -> str:
    jax.clear_caches()
    work = partial(probing_jax.sweep, race.x, race.y, race.probes, race.recipe, race.folds, progress=False)
    ours, result = timed(work)
    table, depth = result.table, len(race.x)
    logits = np.stack([result.scores(probe).reshape(depth, *race.y.shape) for probe in table.probe.unique()], axis=1)
    setting, optimum = best_setting(race, depth // 2)
    count = min(peer_layers if peer_layers and race.peer != "scikit-learn" else depth, depth)
    layers = ((np.arange(count) + 0.5) * depth / count).astype(int)
    seconds, theirs = timed(lambda: np.stack([race.run_peer(race.x[i], race.y, race.folds, **setting) for i in layers]))
    theirs_seconds = seconds * depth / count

    def auroc(scores: np.ndarray) -> np.ndarray:
        return np.array([roc_auc_score(race.y[:, 0], layer[-1, :, 0]) for layer in scores])

    agreement = f"AUROC within {np.abs(auroc(logits[layers]) - auroc(theirs)).max():.4f}"
    if optimum is not None:
        error = distance(logits[depth // 2, :, :, :2], optimum)
        agreement += f"; ours {error:.3%} from the optimum, {table.converged.mean():.0%} converged"
    share = table.steps.sum() * race.flops_per_step / ours / peak
    chosen = ", ".join(f"{name}={value}" for name, value in setting.items())
    cells = [race.work, f"{race.peer} ({chosen})", f"{ours:.1f}", f"{theirs_seconds:.1f}"]
    return "| " + " | ".join([*cells, f"{theirs_seconds / ours:.1f}x", f"{share:.0%}", agreement]) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir")
    parser.add_argument("--synthetic", type=lambda text: [int(n) for n in text.split(",")], metavar="LAYERS,N,WIDTH")
    parser.add_argument("--peer_layers", type=int, default=3)
    parser.add_argument("--only", type=lambda text: text.split(","), help="names of races, such as toxicity_mlp")
    flags = parser.parse_args()
    peak, rows = peak_flops(), []
    print(f"{describe_backend()[0]}; matrix product peak {peak / 1e9:.0f} GFLOP/s")
    for name, race in races(flags):
        if flags.only and name not in flags.only:
            continue
        if name.startswith("probe") and not importlib.util.find_spec(name):
            print(f"Skipping {name}: pip install --no-deps probekit==0.4.0 probelab==0.1.0")
            continue
        print(name, flush=True)
        rows.append(run_race(race(), flags.peer_layers, peak))
        print(rows[-1], flush=True)
    print(
        "\n| Work | Peer | Ours, s | Peer, s | Ratio | Share of peak | Agreement |\n" + "|---" * 7 + "|",
        *rows,
        sep="\n",
    )


if __name__ == "__main__":
    main()
