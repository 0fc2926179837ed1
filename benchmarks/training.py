"""The trainer beside its peers: python -m benchmarks.training [--data_dir DIR | --synthetic 30,3728,576]

Ours is one call of `sweep` on every layer, from an empty cache of compiled programs. A peer tries its settings on the
middle layer, and the fastest that does the same work is timed on --peer_layers evenly spaced layers, scaled to all.
Its processes are started, and its libraries imported, before its clock runs.
"""

import argparse
import importlib.util
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from typing import Any

import jax
import numpy as np
from joblib import Parallel, delayed
from sklearn.metrics import roc_auc_score

import extract
import probing_jax
from benchmarks import peers
from benchmarks.extraction_common import MODEL, machine, timed
from benchmarks.scale import synthetic
from probing_jax.backend import compiling
from probing_jax.backend.devices import describe_backend
from probing_jax.data.splits import assign_folds

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
THREADS = sorted({1, CORES})
EACH_CORE = [{"threads": 1, "jobs": CORES}, {"threads": CORES, "jobs": 1}]  # A process a core, or a thread.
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
    torch_cores = EACH_CORE if peers.DEVICE == "cpu" else grid(threads=[1], jobs=[1])

    @cache
    def usual() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        x, y, groups = made_up(flags.synthetic, 8) if flags.synthetic else hatecheck(flags.data_dir)
        return x, y, assign_folds(y[:, :1], "binary", 5, groups=groups)

    def exact(work: str, peer: str, run: Any, settings: Any, labels: int = 1, penalties: Any = (1.0,)) -> Race:
        (x, y, folds), probes = usual(), [probing_jax.Logistic(C=c) for c in penalties]
        return Race(work, peer, x, y[:, :labels], folds, probes, "default", run, settings, 3.2 * x[0].size, penalties)

    def scikit(work: str, labels: int, penalties: list[float]) -> Race:
        solvers = grid(solver=["lbfgs", "newton-cholesky", "newton-cg"], tol=[1e-4, 3e-5, 1e-5, 1e-6])
        run = partial(peers.scikit_learn, penalties=penalties)
        return exact(work, "scikit-learn", run, [solver | EACH_CORE[0] for solver in solvers], labels, penalties)

    def search(work: str, x: np.ndarray, y: np.ndarray) -> Race:
        folds = assign_folds(y, "multiclass", 5)
        return Race(work, "scikit-learn", x, y, folds, ["logistic"], "default", peers.scikit_search, EACH_CORE[:1], 0)

    def wide(width: int) -> Race:
        return search(f"penalty search, 1,000 x {width:,}", *made_up([36, 1000, width], 1)[:2])

    def classes(searched: bool) -> Race:
        rng, y = np.random.default_rng(0), np.arange(6000) % 300
        x = rng.standard_normal((2, 6000, 64), np.float32) + 0.6 * rng.standard_normal((2, 300, 64), np.float32)[:, y]
        race = search("penalty search, 300 classes, 2 x 6,000 x 64", x, y[:, None].astype(np.float32))
        if searched:
            return race
        work, run = race.work.replace("penalty search", "converged"), partial(peers.scikit_learn, penalties=[1.0])
        settings = [each | EACH_CORE[0] for each in grid(solver=["lbfgs", "newton-cg"], tol=[1e-4, 3e-5, 1e-5, 1e-6])]
        return replace(
            race, work=work, probes=[probing_jax.Logistic(1.0)], run_peer=run, settings=settings, penalties=[1.0]
        )

    def heads(searched: bool) -> Race:
        race = scikit("converged logistic, 270 heads", 1, [1.0])
        if flags.synthetic:
            x = race.x.reshape(*race.x.shape[:2], -1, 64).swapaxes(1, 2).copy()
        else:
            x = hatecheck(flags.data_dir, "heads")[0]
        if searched:
            return replace(search("penalty search, 270 heads", x, race.y), folds=race.folds)
        return replace(race, x=x, flops_per_step=3.2 * x[0, 0].size)

    def toxicity(probe: str) -> Race:
        (x, y, folds), loop = usual(), partial(peers.toxicity_loop, probe=probe)
        flops = 3.2 * x[0].size if probe == "logistic" else 4 * 32 * x.shape[2] * 512
        work = f"toxicity recipe, {probe}"
        return Race(work, "PyTorch", x, y[:, :1], folds, [probe], "toxicity", loop, torch_cores, flops)

    yield "one_label", partial(scikit, "converged logistic, one label", 1, [1.0])
    yield "eight_labels", partial(scikit, "converged logistic, eight labels", 8, [1.0])
    yield "eight_penalties", partial(scikit, "converged logistic, eight penalties", 1, PENALTIES)
    yield "search_2560", partial(wide, 2560)
    yield "search_5120", partial(wide, 5120)
    yield "many_classes", partial(classes, False)
    yield "search_many_classes", partial(classes, True)
    yield "heads", partial(heads, False)
    yield "search_heads", partial(heads, True)
    kit = grid(solver=["newton-cholesky", "newton-cg"], tol=[1.0, 1e-1, 1e-2], max_iter=[30])
    kit, lab = ([each | torch_cores[0] for each in tries] for tries in (kit, grid(max_iter=[250, 500, 1000])))
    yield "probekit", partial(exact, "converged logistic, one label", "probekit", peers.probekit, kit)
    yield "probelab", partial(exact, "converged logistic, one label", "probelab", peers.probelab, lab)
    yield "toxicity_logistic", partial(toxicity, "logistic")
    yield "toxicity_mlp", partial(toxicity, "mlp")


def hatecheck(data_dir: str | None, site: str = "residual") -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """SmolLM2's last-token activations. The eight labels are hatefulness and the seven targets."""
    data, targets = (probing_jax.load_dataset(name, data_dir=data_dir) for name in ("hatecheck", "hatecheck:groups"))
    x = extract.activations(MODEL, data.texts, site=site)
    return np.asarray(x), np.c_[data.labels, targets.labels].astype(np.float32), data.groups


def made_up(shape: list[int], labels: int) -> tuple[np.ndarray, np.ndarray, None]:
    x = np.empty(shape, np.float32)
    return x, synthetic(x, labels), None


def peak_flops() -> float:
    """The better of NumPy's and JAX's rates on a large float32 product."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    a = np.ones((size, size), np.float32)
    b = jax.device_put(a)
    products = [lambda: jax.numpy.dot(b, b, precision="highest").block_until_ready(), lambda: a @ a]
    return 2 * size**3 / min(timed(work)[0] for work in products for _ in range(6))


def distance(logits: np.ndarray, optimum: np.ndarray) -> float:
    return float((np.linalg.norm(logits - optimum, axis=-2) / np.linalg.norm(optimum, axis=-2)).max())


def run_peer(race: Race, layers: Sequence[int], y: np.ndarray, jobs: int, **setting: Any) -> tuple[float, np.ndarray]:
    """Seconds for a layer, while every core is busy; and the logits of these layers."""
    tasks = [delayed(race.run_peer)(race.x[layer], y, race.folds, **setting) for layer in layers]
    Parallel(jobs)(delayed(peers.warm_up)() for _ in range(4 * jobs))
    seconds, logits = timed(lambda: Parallel(jobs, batch_size=1)(tasks))
    return seconds / len(layers), np.stack(logits)


def best_setting(race: Race, layer: int) -> tuple[dict[str, Any], np.ndarray | None]:
    """Tried on one layer, and on at most two of its labels. The optimum is scikit-learn's, in float64."""
    y, optimum = race.y[:, :2], None
    if len(race.settings) == 1:
        return race.settings[0], None
    if race.penalties:
        exact = {"threads": CORES, "solver": "newton-cg" if y.max() > 1 else "newton-cholesky", "tol": 1e-10}
        optimum = peers.scikit_learn(race.x[layer].astype(np.float64), y, race.folds, race.penalties, **exact)
    trials, settled = [], set()
    for setting in race.settings:
        if (method := (setting.get("solver"), setting["jobs"])) in settled:  # A tighter tolerance is only slower.
            continue
        seconds, logits = run_peer(race, [layer] * setting["jobs"], y, **setting)
        error = 0.0 if optimum is None else distance(logits[0], optimum)
        trials.append((max(error, CONVERGED), seconds, setting))
        settled |= {method} if error <= CONVERGED else set()
        print(f"  tried {setting}: {seconds:.2f} s, {error:.2%} from the optimum", flush=True)
    return min(trials, key=lambda trial: trial[:2])[2], optimum


def run_race(race: Race, peer_layers: int, peak: float) -> str:
    work = partial(probing_jax.sweep, race.x, race.y, race.probes, race.recipe, race.folds, controls=(), progress=False)
    jax.clear_caches()
    compiling.forget()
    with tempfile.TemporaryDirectory() as empty, warnings.catch_warnings(action="ignore"):
        usual, os.environ["PROBING_JAX_CACHE"] = os.environ.get("PROBING_JAX_CACHE", ""), empty
        ours, result = timed(work)
        again = f"{timed(work)[0]:.1f}" if ours < 30 else ""  # With the program compiled, where that tells.
        os.environ["PROBING_JAX_CACHE"] = usual
    peer_layers *= race.x.shape[1] if race.x.ndim == 4 else 1
    race = replace(race, x=race.x.reshape(-1, *race.x.shape[-2:]))  # To a peer, a head is a layer.
    table, (depth, examples, _) = result.table, race.x.shape
    logits = np.stack([result.scores(probe).reshape(depth, examples, -1) for probe in table.probe.unique()], axis=1)
    setting, optimum = best_setting(race, depth // 2)
    # A whole number of rounds, so that no core idles.
    count = -(-min(peer_layers or depth, depth) // setting["jobs"]) * setting["jobs"]
    layers = ((np.arange(count) + 0.5) * depth / count).astype(int)
    seconds, theirs = run_peer(race, layers, race.y, **setting)

    def score(scores: np.ndarray) -> float:
        if race.y.max() > 1:
            return float((scores[:, -1].argmax(-1) == race.y[:, 0]).mean())
        return float(np.mean([roc_auc_score(race.y[:, 0], layer[-1, :, 0]) for layer in scores]))

    agreement = f"{'accuracy' if race.y.max() > 1 else 'AUROC'} {score(logits[layers]):.4f} and {score(theirs):.4f}"
    if optimum is not None:
        error = distance(logits[depth // 2, :, :, : optimum.shape[-1]], optimum)
        agreement += f"; ours {error:.3%} from the optimum, {table.converged.mean():.0%} converged"
    share = f"{table.steps.sum() * race.flops_per_step / ours / peak:.0%}" if race.flops_per_step else ""
    chosen = ", ".join(f"{name}={value}" for name, value in setting.items())
    times = [f"{ours:.1f}", again, f"{seconds * depth:.1f}", f"{seconds * depth / ours:.1f}x"]
    return "| " + " | ".join([race.work, f"{race.peer} ({chosen})", *times, share, agreement]) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir")
    parser.add_argument("--synthetic", type=lambda text: [int(n) for n in text.split(",")], metavar="LAYERS,N,WIDTH")
    parser.add_argument("--peer_layers", type=int, default=6, help="0 for all")
    parser.add_argument("--only", type=lambda text: text.split(","), help="names of races, such as toxicity_mlp")
    flags = parser.parse_args()
    peak, rows = peak_flops(), []
    print(f"{machine()}; {describe_backend()[0]}; matrix product peak {peak / 1e9:.0f} GFLOP/s")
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
        "\n| Work | Peer | Ours, s | Again, s | Peer, s | Ratio | Share of peak | Agreement |\n" + "|---" * 8 + "|",
        *rows,
        sep="\n",
    )


if __name__ == "__main__":
    main()
