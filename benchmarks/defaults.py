"""The default probes beside plainer ones, on real activations: python -m benchmarks.defaults [--data_dir DIR]

The MLP is compared with a plain one that stops early, and the search for C with one inner split and with the best fixed
C, which is picked in hindsight. Scores are means over five grouped folds and two layers, at a half and five sixths of
the depth.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import extract
import probing_jax
from benchmarks.extraction_common import MODEL
from probing_jax import MLP, Logistic
from probing_jax.data.splits import subsample

GPT2, MINILM = "distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"
DISTILBERT = "distilbert/distilbert-base-uncased"
# Model, dataset, examples and pooling. The defaults were chosen on the first list, and only checked on the second.
PAIRS = {
    "tuned": [
        (MODEL, "hatecheck", None, "last"),
        (MODEL, "cities", None, "last"),
        (MODEL, "code", 1000, "last"),
        (GPT2, "code", 1200, "mean"),
        (GPT2, "places", 3000, "last"),
        (DISTILBERT, "crows_pairs", None, "mean"),
        (MINILM, "gitter", None, "mean"),
        (MINILM, "functionality", None, "mean"),
    ],
    "checked": [
        (GPT2, "hatecheck", None, "last"),
        (GPT2, "stereoset_subset", 1500, "mean"),
        (DISTILBERT, "hatecheck", 2000, "mean"),
        ("FacebookAI/roberta-base", "gitter", 800, "first"),
        ("google-bert/bert-base-uncased", "places", 2000, "mean"),
        ("EleutherAI/pythia-410m", "sp_en_trans", None, "last"),
    ],
}
PLAIN = MLP(
    name="plain",
    whiten=False,
    linear_skip=False,
    init="pytorch",
    head_rate=1.0,
    betas=(0.9, 0.999),
    schedule="constant",
    learning_rate=3e-3,
    weight_decay=5.0,
    epochs=1000,
    patience=20,
)
FIXED = [Logistic(float(c), name=f"C={c:.1g}") for c in np.logspace(-3, 0, 7)]


def dataset(name: str, examples: int | None, data_dir: str) -> probing_jax.Dataset:
    """`places` is Gurnee and Tegmark's table of US places, and `functionality` the 29 kinds of HateCheck's cases."""
    if name == "places":
        table = pd.read_csv(Path(data_dir, "places/us_place.csv")).sample(examples, random_state=0)
        return probing_jax.load_dataset(table, text_column="name", label_columns=["latitude", "longitude"])
    if name == "functionality":
        columns = {"text_column": "test_case", "label_columns": name, "group_column": "templ_id"}
        return probing_jax.load_dataset(Path(data_dir, "hatecheck/test_suite_cases.csv"), trim=True, **columns)
    data = probing_jax.load_dataset(name, data_dir=data_dir)
    return data.take(subsample(data.targets.values, data.task, examples or len(data)))


def scores(model: str, data: probing_jax.Dataset, pooling: str) -> dict[str, float]:
    x = extract.activations(model, data.texts, pooling=pooling, max_length=512 if model == MODEL else 128)
    regression = data.task == "regression"
    linear = ["ridge"] if regression else ["logistic", Logistic(search="split", name="split"), *FIXED]
    probes = [*linear, "mlp", PLAIN]
    table = probing_jax.sweep(x, data, probes, layers=[len(x) // 2, len(x) * 5 // 6]).table
    means = table.groupby("probe", sort=False)["r2" if regression else "auroc"].mean()
    fixed = means.index.str.startswith("C=")
    return {**means[~fixed].rename({"ridge": "logistic"}), "best fixed": means[fixed].max()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", required=True)
    parser.add_argument("--parts", nargs="+", choices=PAIRS, default=PAIRS)
    flags = parser.parse_args()
    warnings.simplefilter("ignore", probing_jax.ProbingWarning)  # On truncation and duplicates, alike for every probe.
    for part in flags.parts:
        for model, name, examples, pooling in PAIRS[part]:
            found = scores(model, dataset(name, examples, flags.data_dir), pooling)
            print(part, Path(model).name, name, *(f"{probe} {score:.4f}" for probe, score in found.items()), flush=True)


if __name__ == "__main__":
    main()
