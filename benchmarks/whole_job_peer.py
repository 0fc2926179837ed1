"""What a careful user writes in place of probing_jax. `benchmarks.whole_job` runs it, and it imports nothing of ours.

Texts go through the base model in length-sorted batches. Then one process a core fits, for each layer and fold,
scikit-learn's logistic regression along a warm-started penalty path, and an MLP in PyTorch with fused AdamW.
"""

import argparse
import csv
import json
import math
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import sklearn
import torch
import torch._dynamo  # an optimiser imports it on first use, which each worker would pay for
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupShuffleSplit
from threadpoolctl import threadpool_limits
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from transformers import AutoModel, AutoTokenizer

MAX_LENGTH, BATCH_TOKENS = 512, {"cpu": 1024, "cuda": 16384}
INNER_SHARE = 0.15
PENALTIES, PAST_THE_BEST = np.logspace(-4, 3, 15), 1.02
HIDDEN, BATCH = 256, 128
MOST_EPOCHS, PATIENCE, MIN_DELTA = 1000, 20, 1e-4
ANNEALED_STEPS, ANNEALED_RATE, ANNEALED_DECAY = 140, 4e-3, 4.0


def sorted_batches(lengths: np.ndarray, tokens: int) -> list[np.ndarray]:
    """Texts of like length, with at most this many tokens in a padded batch, and at most a tenth of a text padding."""
    order, batches = np.argsort(-lengths, kind="stable"), []
    while len(order):
        longest = lengths[order[0]]
        batch = order[: max(1, tokens // longest)]
        batches.append(batch[lengths[batch] >= 0.9 * longest])
        order = order[len(batches[-1]) :]
    return batches


@torch.inference_mode()
def last_tokens(model: Any, batch: Sequence[list[int]]) -> np.ndarray:
    """[layers, texts, width]. A causal model needs no mask for padding on the right, and is faster with none."""
    longest = max(map(len, batch))
    ids = torch.tensor([row + [0] * (longest - len(row)) for row in batch], device=model.device)
    states = model(ids, output_hidden_states=True, use_cache=False).hidden_states[1:]
    ends = torch.tensor([i * longest + len(row) - 1 for i, row in enumerate(batch)], device=model.device)
    return torch.stack([state.flatten(0, 1)[ends] for state in states]).float().cpu().numpy()


def extract(flags: argparse.Namespace, texts: list[str], file: Path) -> None:
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model = AutoModel.from_pretrained(flags.model, dtype=dtype).to(device)
    model.layers, model.norm = model.layers[: flags.layers], nn.Identity()
    for layer in (module for module in model.modules() if isinstance(module, nn.Linear)):
        if flags.mixed:
            layer.forward = partial(bfloat16_linear, layer.bfloat16())
        elif flags.onednn:
            layer.forward = partial(onednn_linear, layer)
    torch.empty(31 << 20, dtype=torch.uint8)  # as in our kernels: glibc then keeps freed activations' pages
    tokenizer = AutoTokenizer.from_pretrained(flags.model)
    print("Extracting", flush=True)
    ids = tokenizer(texts, truncation=True, max_length=MAX_LENGTH).input_ids
    x = np.lib.format.open_memmap(file, "w+", np.float32, (flags.layers, len(ids), model.config.hidden_size))
    for batch in sorted_batches(np.array(list(map(len, ids))), flags.batch_tokens or BATCH_TOKENS[device]):
        x[:, batch] = last_tokens(model, [ids[i] for i in batch])
    print("Extracting: done", flush=True)


def onednn_linear(layer: nn.Linear, x: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, layer.weight, layer.bias, "none", [], "")


def bfloat16_linear(layer: nn.Linear, x: Tensor) -> Tensor:
    return nn.functional.linear(x.bfloat16(), layer.weight, layer.bias).float()


def logistic(x: np.ndarray, y: np.ndarray, inner: np.ndarray, validation: np.ndarray) -> LogisticRegression:
    model, best = LogisticRegression(max_iter=5000, warm_start=True), (np.inf, {})
    inner_x, validation_x, signs = x[inner], x[validation], 2 * y[validation] - 1
    for c in PENALTIES:
        model.set_params(C=c).fit(inner_x, y[inner])
        loss = np.logaddexp(0, -signs * model.decision_function(validation_x)).mean()
        if loss < best[0]:
            best = loss, {"C": c, "coef_": model.coef_.copy(), "intercept_": model.intercept_.copy()}
        elif loss > PAST_THE_BEST * best[0]:
            break
    vars(model).update(best[1])
    return model.fit(x, y)


def step(model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor, y: Tensor) -> None:
    optimizer.zero_grad()
    binary_cross_entropy_with_logits(model(x), y).backward()
    optimizer.step()


def train_early_stopping(model: nn.Module, x: Tensor, y: Tensor, inner: Tensor, validation: Tensor) -> None:
    rate = min(5e-3, 2.5 / x.shape[1])
    decay = 1 / (rate * max(2 * math.ceil(len(inner) / BATCH), 40))
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=decay, fused=True)
    validation_x, validation_y, best, stale = x[validation], y[validation], math.inf, 0
    for _ in range(MOST_EPOCHS):
        for batch in inner[torch.randperm(len(inner))].split(BATCH):
            step(model, optimizer, x[batch], y[batch])
        with torch.no_grad():
            loss = binary_cross_entropy_with_logits(model(validation_x), validation_y).item()
        stale = 0 if loss < best - MIN_DELTA else stale + 1
        if not stale:
            best, weights = loss, {name: value.clone() for name, value in model.state_dict().items()}
        elif stale == PATIENCE:
            break
    model.load_state_dict(weights)


def train_annealed(model: nn.Module, x: Tensor, y: Tensor, inner: Tensor, validation: Tensor) -> None:
    def batches() -> Iterator[Tensor]:
        while True:
            yield from torch.randperm(len(x)).split(BATCH)[: max(1, len(x) // BATCH)]

    optimizer = torch.optim.AdamW(model.parameters(), ANNEALED_RATE, weight_decay=ANNEALED_DECAY, fused=True)
    for i, batch in zip(range(ANNEALED_STEPS), batches(), strict=False):
        optimizer.param_groups[0]["lr"] = ANNEALED_RATE * (1 + math.cos(math.pi * i / ANNEALED_STEPS)) / 2
        step(model, optimizer, x[batch], y[batch])


TRAINERS = {"early_stopping": train_early_stopping, "annealed": train_annealed}


def fit(file: Path, data: dict[str, np.ndarray], mlp: str, layer: int, fold: int) -> list[tuple[int, int, str, float]]:
    x, held = np.load(file, mmap_mode="r")[layer], data["folds"] == fold
    train, y = x[~held], data["labels"][~held]
    mean, spread = train.mean(0), train.std(0).clip(1e-12)
    train, test = (train - mean) / spread, (x[held] - mean) / spread
    split = next(GroupShuffleSplit(1, test_size=INNER_SHARE, random_state=fold).split(y, groups=data["groups"][~held]))
    torch.manual_seed(fold)
    network = nn.Sequential(nn.Linear(x.shape[1], HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1))
    TRAINERS[mlp](network, torch.from_numpy(train), torch.from_numpy(y).float()[:, None], *map(torch.from_numpy, split))
    scores = {
        "logistic": logistic(train, y, *split).decision_function(test),
        "mlp": network(torch.from_numpy(test)).detach().numpy()[:, 0],
    }
    return [(layer, fold, probe, roc_auc_score(data["labels"][held], each)) for probe, each in scores.items()]


def use_one_thread() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    threadpool_limits(1)
    sklearn.set_config(assume_finite=True, skip_parameter_validation=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSON with texts, labels, groups and folds")
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--layers", type=int, required=True)
    parser.add_argument("--mlp", choices=TRAINERS, required=True)
    parser.add_argument("--onednn", action="store_true")
    parser.add_argument("--mixed", action="store_true", help="bfloat16 products, with a float32 residual stream")
    parser.add_argument("--batch_tokens", type=int)
    flags = parser.parse_args()
    data, file = json.loads(flags.data.read_bytes()), flags.output / "activations.npy"
    texts, data = data.pop("texts"), {name: np.array(values) for name, values in data.items()}
    flags.output.mkdir()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Forked after the imports, which then cost nothing, and before any thread starts.
    with multiprocessing.get_context("fork").Pool(cores, use_one_thread) as pool:
        extract(flags, texts, file)
        tasks = product(range(flags.layers), np.unique(data["folds"]).tolist())
        rows = pool.starmap(partial(fit, file, data, flags.mlp), tasks, chunksize=1)
    print("Fitting: done", flush=True)
    with (flags.output / "results.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([("layer", "fold", "probe", "auroc"), *(row for pair in rows for row in pair)])


if __name__ == "__main__":
    main()
