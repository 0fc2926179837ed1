"""The distance probe beside PyTorch loops that take the same steps: python -m benchmarks.trees [--layers 12]

Trees are planted in 1,500 training and 400 test sentences, with about the English Web Treebank's lengths and BERT's
width. Ours is one call of `sweep` from an empty cache of compiled programs, with its scoring. Each loop gets a process
for each core and fused AdamW, is timed on one layer for each core without its scoring, and is scaled to all layers.

- The plain loop follows Hewitt and Manning: random padded batches, and the differences of all pairs. It is timed on
  one epoch.
- The tuned loop has batches of like lengths, padded ahead of time, and gets the distances from inner products.
"""

import argparse
import time
from typing import Any

import numpy as np
import torch
from joblib import Parallel, delayed
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial.distance import pdist, squareform
from torch.nn.utils.rnn import pad_sequence

import probing_jax
from benchmarks import peers
from benchmarks.cold import CORES, cold_sweep
from benchmarks.extraction_common import machine

WIDTH, RANK, BATCH, RATE = 768, 128, 20, 4e-4


def planted(sentences: int, layers: int) -> tuple[np.ndarray, list[np.ndarray], list[np.ndarray]]:
    """Activations, and each sentence's heads and distances. A word is its head plus a random step, in noise."""
    rng = np.random.default_rng(0)
    heads, distances, points = [], [], []
    for length in np.clip(rng.gamma(2.5, 8.4, sentences).astype(int), 1, 128):
        order, own, paths = rng.permutation(length), np.zeros(length, int), np.zeros((length, length))
        for i, word in enumerate(order[1:], 1):
            own[word] = order[rng.integers(i)] + 1
            paths[word] = paths[own[word] - 1] + (np.arange(length) == word)
        heads.append(own)
        distances.append(squareform(pdist(paths, "sqeuclidean")).astype(np.float32))
        points.append(paths @ rng.normal(size=(length, 32)))
    tree = (np.concatenate(points) @ rng.normal(size=(32, WIDTH)) / 32).astype(np.float32)
    x = rng.standard_normal((layers, *tree.shape), np.float32)
    x += tree
    return x, heads, distances


def loop(x: np.ndarray, distances: list[np.ndarray], epochs: int, tuned: bool) -> tuple[float, np.ndarray]:
    """The seconds that the training takes, and the projection."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    start = time.perf_counter()
    lengths = [len(each) for each in distances]
    words = torch.tensor(x[: sum(lengths)], device=peers.DEVICE).split(lengths)

    def padded(chosen: Any) -> tuple[torch.Tensor, ...]:
        longest = max(lengths[i] for i in chosen)
        targets, weights = torch.zeros(2, len(chosen), longest, longest)
        for row, i in enumerate(chosen):
            targets[row, : lengths[i], : lengths[i]] = torch.tensor(distances[i])
            weights[row, : lengths[i], : lengths[i]] = 1 / lengths[i] ** 2 / len(chosen)
        return pad_sequence([words[i] for i in chosen], True), targets.to(peers.DEVICE), weights.to(peers.DEVICE)

    kernel = ((2 * torch.rand(WIDTH, RANK, device=peers.DEVICE) - 1) * (WIDTH * RANK) ** -0.5).requires_grad_()
    steps = -(-len(lengths) // BATCH)
    optimizer = torch.optim.AdamW([kernel], RATE, weight_decay=1 / (2 * steps * RATE), fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * steps)
    ready = list(map(padded, torch.tensor(lengths).argsort().split(BATCH))) if tuned else []
    for _ in range(epochs):
        for each in torch.randperm(steps) if tuned else torch.randperm(len(lengths)).split(BATCH):
            batch, targets, weights = ready[each] if tuned else padded(each)
            points = batch @ kernel
            if tuned:
                norms = points.square().sum(2)
                predicted = torch.baddbmm(norms[:, :, None] + norms[:, None], points, points.mT, alpha=-2)
            else:
                predicted = (points[:, :, None] - points[:, None]).square().sum(3)
            optimizer.zero_grad()
            (weights * (predicted - targets).abs()).sum().backward()
            optimizer.step()
            schedule.step()
    fitted = kernel.detach().cpu().numpy()
    return time.perf_counter() - start, fitted


def uuas(points: np.ndarray, distances: list[np.ndarray]) -> float:
    sentences = np.split(points, np.cumsum([len(each) for each in distances])[:-1])
    edges = [minimum_spanning_tree(squareform(pdist(each, "sqeuclidean"))).nonzero() for each in sentences]
    return float(np.mean(np.concatenate([true[own] == 1 for true, own in zip(distances, edges, strict=True)])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--sentences", type=int, default=1500)
    parser.add_argument("--epochs", type=int, default=15)
    flags = parser.parse_args()
    count = flags.sentences
    x, heads, distances = planted(count + count * 4 // 15, flags.layers)
    records = [
        {
            "tokens": [f"s{i}w{j}" for j in range(len(own))],
            "head": own.tolist(),
            "split": "train" if i < count else "test",
        }
        for i, own in enumerate(heads)
    ]
    trees = probing_jax.load_dataset(records, label_columns="head", task="tree")
    probe = probing_jax.Distance(RANK, epochs=flags.epochs, batch_size=BATCH, learning_rate=RATE, whiten=False)
    ours, result = cold_sweep(x, trees, [probe], folds="official", controls="none")

    jobs = min(CORES if peers.DEVICE == "cpu" else 1, flags.layers)
    print(f"{machine()}; {list(x.shape)}, {result.table['steps'].max():,} steps for each layer")
    print("| Side | Seconds | Ratio | UUAS |\n|---|--:|--:|--:|")
    print(f"| Ours | {ours:.1f} | | {result.table['uuas'][:jobs].mean():.3f} |", flush=True)
    Parallel(jobs)(delayed(loop)(x[0, :3000], distances[:BATCH], 1, True) for _ in range(2 * jobs))  # Imports.
    for name, epochs, tuned in (("Plain loop", 1, False), ("Tuned loop", flags.epochs, True)):
        fits = Parallel(jobs)(delayed(loop)(layer, distances[:count], epochs, tuned) for layer in x[:jobs])
        seconds = np.mean([each for each, _ in fits]) * flags.epochs / epochs * flags.layers / jobs
        held = x[:jobs, trees.split == "test"]
        score = np.mean(
            [uuas(layer @ kernel, distances[count:]) for layer, (_, kernel) in zip(held, fits, strict=True)]
        )
        print(f"| {name} | {seconds:.1f} | {seconds / ours:.1f}x | {f'{score:.3f}' if tuned else ''} |", flush=True)


if __name__ == "__main__":
    main()
