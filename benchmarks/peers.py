"""What people use today, each as a function from one layer's activations to held-out logits.

The PyTorch loops also serve the tests as oracles for the papers' recipes.
"""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from joblib import Parallel, delayed
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.torch_salsa import Salsa

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def scikit_learn(
    x: np.ndarray, y: np.ndarray, folds: np.ndarray, penalties: Sequence[float], threads: int, jobs: int, **options: Any
) -> np.ndarray:
    """[penalties, examples, labels]. Each fold is standardised once, and each penalty starts from the last."""
    ids = np.unique(folds)
    tasks = (delayed(_scikit_fold)(x, y, folds == fold, penalties, threads, options) for fold in ids)
    logits = np.zeros((len(penalties), *y.shape))
    for fold, scores in zip(ids, Parallel(jobs)(tasks), strict=True):
        logits[:, folds == fold] = scores
    return logits


def _scikit_fold(
    x: np.ndarray, y: np.ndarray, held: np.ndarray, penalties: Sequence[float], threads: int, options: dict[str, Any]
) -> np.ndarray:
    logits = np.zeros((len(penalties), held.sum(), y.shape[1]))
    with threadpool_limits(threads), warnings.catch_warnings(action="ignore"):
        scaler = StandardScaler().fit(x[~held])
        train, test = scaler.transform(x[~held]), scaler.transform(x[held])
        for label in range(y.shape[1]):
            model = LogisticRegression(max_iter=5000, warm_start=True, **options)
            for i, c in enumerate(penalties):
                logits[i, :, label] = model.set_params(C=c).fit(train, y[~held, label]).decision_function(test)
    return logits


def probekit(x: np.ndarray, y: np.ndarray, folds: np.ndarray, threads: int, **options: Any) -> np.ndarray:
    """Its batched solver, a fold at a time, since a batch needs folds of one size."""
    from probekit.fitters.batch.logistic import fit_logistic_batch

    torch.set_num_threads(threads)
    logits, values, labels = np.zeros((1, *y.shape)), _tensor(x), _tensor(y[:, 0])
    for held in (folds == fold for fold in np.unique(folds)):
        probe = fit_logistic_batch(values[~held][None], labels[~held], c_param=1.0, **options)[0]
        logits[0, held, 0] = probe.predict_score(x[held])
    return logits


def probelab(x: np.ndarray, y: np.ndarray, folds: np.ndarray, threads: int, **options: Any) -> np.ndarray:
    from probelab.activations import Activations
    from probelab.probes.logistic import Logistic

    torch.set_num_threads(threads)
    logits, values, labels = np.zeros((1, *y.shape)), _tensor(x), _tensor(y[:, 0])
    for held in (folds == fold for fold in np.unique(folds)):
        probe = Logistic(C=1.0, seed=0, **options).fit(Activations.from_tensor(values[~held]), labels[~held])
        logits[0, held, 0] = probe(values[held]).detach().cpu()
    return logits


def toxicity_loop(x: np.ndarray, y: np.ndarray, folds: np.ndarray, probe: str, threads: int) -> np.ndarray:
    """The toxicity paper's training with fused AdamW, as [1, examples, labels]."""
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    logits, values, labels = np.zeros((1, *y.shape)), _tensor(x - x.mean(0)), _tensor(y)
    for held in (folds == fold for fold in np.unique(folds)):
        train, target = values[~held], labels[~held]
        if probe == "logistic":
            model: nn.Module = nn.Linear(x.shape[1], 1, bias=False).to(DEVICE)
            optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.1, fused=True)
            batches: Any = [slice(None)] * 1000
        else:
            model = nn.Sequential(nn.Linear(x.shape[1], 512), nn.ReLU(), nn.Dropout(0.1), nn.Linear(512, 1)).to(DEVICE)
            optimizer = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=1e-4, fused=True)
            batches = [batch for _ in range(20) for batch in torch.randperm(len(train), device=DEVICE).split(32)]
        for batch in batches:
            optimizer.zero_grad()
            functional.binary_cross_entropy_with_logits(model(train[batch]), target[batch]).backward()
            optimizer.step()
        logits[0, held] = model.eval()(values[held]).detach().cpu()
    return logits


def concepts_loop(
    x: np.ndarray, y: np.ndarray, folds: np.ndarray, probe: str, threads: int, steps: Sequence[int]
) -> np.ndarray:
    """The concepts paper's training with SaLSa, as [1, examples, labels].

    When early stopping comes is a matter of chance, so for the same work each fold is told its number of `steps`.
    """
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    logits, values, labels, ids = np.zeros((1, *y.shape)), _tensor(x), _tensor(y), np.unique(folds)
    positives, negatives = (np.array([(y[folds == fold] == value).sum(0) for fold in ids]) for value in (1, 0))
    ratios = np.where(positives < 5, 0, negatives / np.maximum(positives, 1))
    for fold, count in zip(ids, steps, strict=True):
        width, held = x.shape[1], folds == fold
        hidden = [nn.Linear(width, width), nn.ReLU()] if probe == "mlp" else []
        model = nn.Sequential(*hidden, nn.Linear(width, y.shape[1])).to(DEVICE)
        _train_with_salsa(model, values[~held], labels[~held], _tensor(ratios[ids != fold].mean(0)), count)
        logits[0, held] = model(values[held]).detach().cpu()
    return logits


def _train_with_salsa(model: nn.Module, x: Tensor, y: Tensor, weight: Tensor, steps: int) -> None:
    def loss(inputs: Tensor, targets: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(model(inputs).sigmoid(), targets, pos_weight=weight)

    order = torch.randperm(len(x), device=DEVICE)
    validation, train = order[: len(x) // 10], order[len(x) // 10 :]
    optimizer = Salsa(list(model.parameters()))
    while optimizer.steps < steps:
        for batch in train[torch.randperm(len(train), device=DEVICE)].split(64):
            optimizer.step(partial(loss, x[batch], y[batch]))
        with torch.no_grad():
            loss(x[validation], y[validation]).item()


def _tensor(values: np.ndarray) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=DEVICE)
