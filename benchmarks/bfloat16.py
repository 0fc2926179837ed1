"""What bfloat16 products do to activations and to scores: python -m benchmarks.bfloat16 [--dataset NAME]

Each model is read with dtype float32 and mixed, and the default logistic probe is fitted at every layer on the same
folds. The error is a last token's distance from its float32 vector, over the mean distance of those from their mean.
The exit status is 1 if a layer's AUROC moves by more than 0.002.
"""

import argparse
import sys

import numpy as np

import extract
import probing_jax
from benchmarks.extraction_common import MODEL, machine

MODELS = (MODEL, "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M-Instruct")
MOST = 0.002


def compare(model: str, data: probing_jax.Dataset, depth: int | None) -> float:
    """Prints a row of the table, and returns the largest change of a layer's AUROC."""
    layers = range(depth) if depth else "all"
    exact, mixed = (extract.activations(model, data, layers=layers, dtype=dtype)[:] for dtype in ("float32", "mixed"))
    spread = np.linalg.norm(exact - exact.mean(1, keepdims=True), axis=-1).mean(1)
    error = np.linalg.norm(mixed - exact, axis=-1).mean(1) / spread
    # Near-copies that are found in the activations could give the two sides different folds.
    options = {"controls": [], "group_copies": "identical", "progress": False}
    tables = [probing_jax.sweep(x, data, ["logistic"], **options).table for x in (exact, mixed)]
    before, after = (table.groupby("layer").auroc.mean() for table in tables)
    change = (after - before).abs()
    print(
        f"| {model} | {len(change)} | {error.min():.1%} to {error.max():.1%} | {change.mean():.4f} | "
        f"{change.max():.4f} at layer {change.idxmax()} |",
        flush=True,
    )
    return change.max()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--dataset", default="hatecheck")
    parser.add_argument("--data_dir")
    parser.add_argument("--layers", type=int, help="only the first so many")
    flags = parser.parse_args()
    data = probing_jax.load_dataset(flags.dataset, data_dir=flags.data_dir)
    print(f"{flags.dataset}, {len(data):,} texts, on {machine('cpu')}")
    print("| Model | Layers | Error | Mean change of AUROC | Largest |\n|---|--:|---|--:|---|")
    changes = [compare(model, data, flags.layers) for model in flags.models]
    sys.exit(int(max(changes) > MOST))


if __name__ == "__main__":
    main()
