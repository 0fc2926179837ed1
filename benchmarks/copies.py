"""The leak guard's time as the rows grow, and how many planted copies it finds. A fifth of the rows are near-copies.

python -m benchmarks.copies --rows 40000 400000
"""

import argparse
import time

import numpy as np

from probing_jax.activations.aligned import Aligned
from probing_jax.copies.guard import LeakGuard
from probing_jax.studies.from_arrays import dataset_for

WIDTH, WORDS, VOCABULARY = 256, 20, 50_000


def sources(rows: int) -> np.ndarray:
    """For each row, the original that it copies, or itself."""
    originals = rows * 4 // 5
    return np.r_[np.arange(originals), np.arange(rows - originals)]


def vectors(source: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    x = rng.standard_normal((source.max() + 1, WIDTH), np.float32)[source]
    x += 0.2 * rng.standard_normal(x.shape, np.float32)
    return x


def texts(source: np.ndarray, rng: np.random.Generator) -> list[str]:
    """Words by Zipf's law, of which each text has one changed."""
    weights = 1 / np.arange(1, VOCABULARY + 1)
    words = rng.choice(VOCABULARY, (source.max() + 1, WORDS), p=weights / weights.sum())[source]
    words[np.arange(len(words)), rng.integers(WORDS, size=len(words))] = rng.integers(VOCABULARY, size=len(words))
    return [" ".join(f"w{word}" for word in row) for row in words]


def measure(rows: int, with_texts: bool) -> str:
    rng, source = np.random.default_rng(0), sources(rows)
    x = vectors(source, rng)
    examples = dataset_for(x, source % 2, texts=texts(source, rng) if with_texts else None)
    start = time.perf_counter()
    guard = LeakGuard(examples, largest=0.2, trust_vectors=True)
    guard.observe(Aligned.of(x))
    groups = guard.guarded(near=True).groups
    seconds = time.perf_counter() - start
    copies = np.flatnonzero(source != np.arange(rows))
    found = (groups[copies] == groups[source[copies]]).mean()
    wrongly = len(set(zip(groups, source, strict=True))) - len(set(groups))
    return f"| {'Texts' if with_texts else 'Activations'} | {rows:,} | {seconds:.1f} s | {found:.1%} | {wrongly} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[40_000, 400_000])
    sizes = parser.parse_args().rows
    measure(1000, True)  # Imports.
    print("| Judged by | Rows | Time | Copies found | Wrongly joined |\n|---|--:|--:|--:|--:|")
    for with_texts in (False, True):
        for rows in sizes:
            print(measure(rows, with_texts), flush=True)
