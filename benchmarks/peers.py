"""What people use today, each as a function from one layer's activations to held-out logits.

The PyTorch loops also serve the tests as oracles for the papers' recipes.
"""

import time
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn import config_context
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.torch_salsa import Salsa

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def warm_up() -> None:
    """Lets a worker import all that it needs, before it is timed."""
    torch.optim.AdamW([torch.zeros(1, requires_grad=True)])
    time.sleep(0.2)  # So that another worker takes the next call.


def scikit_learn(
    x: np.ndarray, y: np.ndarray, folds: np.ndarray, penalties: Sequence[float], threads: int, **options: Any
) -> np.ndarray:
    """[penalties, examples, outputs]. Each fold is standardised once, and each penalty starts from the last."""
    each = int(y.max()) + 1 if y.max() > 1 else 1
    logits = np.zeros((len(penalties), *y.shape, each))
    for held, train, test in _standardised(x, folds, threads):
        for label in range(y.shape[1]):
            model = LogisticRegression(max_iter=5000, warm_start=True, **options)
            for i, c in enumerate(penalties):
                model.set_params(C=c).fit(train, y[~held, label])
                logits[i, held, label] = model.decision_function(test).reshape(-1, each)
    return logits.reshape(len(penalties), len(y), -1)


def scikit_search(x: np.ndarray, y: np.ndarray, folds: np.ndarray, threads: int) -> np.ndarray:
    """[1, examples, outputs]. Walks up warm-started half decades of C until it is past the best on a 15% inner split.

    That is less than we do, who fit and score both halves of the rows, and solve to a tighter tolerance.
    """
    classes = len(np.unique(y))
    logits = np.zeros((1, len(y), classes if classes > 2 else 1))
    for held, train, test in _standardised(x, folds, threads):
        labels, model = y[~held, 0], LogisticRegression(max_iter=5000, warm_start=True)
        inner, validation, *targets = train_test_split(train, labels, test_size=0.15, stratify=labels, random_state=0)
        lowest, best = np.inf, {}
        for c in np.logspace(-4, 3, 15):
            chances = model.set_params(C=c).fit(inner, targets[0]).predict_proba(validation)
            loss = -np.log(chances[np.arange(len(chances)), targets[1].astype(int)] + 1e-30).mean()
            if loss < lowest:
                lowest, best = loss, {"C": c, "coef_": model.coef_.copy(), "intercept_": model.intercept_.copy()}
            elif loss > 1.02 * lowest:
                break
        vars(model).update(best)
        logits[0, held] = model.fit(train, labels).decision_function(test).reshape(len(test), -1)
    return logits


def _standardised(x: np.ndarray, folds: np.ndarray, threads: int) -> Iterator[tuple[np.ndarray, ...]]:
    """For each fold its mask, training rows and held-out rows, with scikit-learn's checks turned off."""
    unchecked = config_context(assume_finite=True, skip_parameter_validation=True)
    with threadpool_limits(threads), warnings.catch_warnings(action="ignore"), unchecked:
        for held in (folds == fold for fold in np.unique(folds)):
            train = x[~held]
            mean, spread = train.mean(0), train.std(0).clip(1e-12)
            yield held, (train - mean) / spread, (x[held] - mean) / spread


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


def default_loop(x: np.ndarray, y: np.ndarray, folds: np.ndarray, probe: str, threads: int) -> np.ndarray:
    """Probes like our default ones, in PyTorch, as [1, examples, labels].

    The logistic probe walks up half decades of C by warm-started L-BFGS. The MLP has a short annealed schedule.
    """
    from benchmarks.whole_job_peer import HIDDEN, train_annealed

    torch.set_num_threads(threads)
    torch.manual_seed(0)
    logits, values, labels = np.zeros((1, *y.shape)), _tensor(x), _tensor(y)
    for held in (folds == fold for fold in np.unique(folds)):
        spread, mean = torch.std_mean(values[~held], dim=0)
        train, test = ((values[rows] - mean) / spread.clamp(min=1e-12) for rows in (~held, held))
        if probe == "logistic":
            model: nn.Module = _search_penalty(train, labels[~held])
        else:
            model = nn.Sequential(nn.Linear(x.shape[1], HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1)).to(DEVICE)
            train_annealed(model, train, labels[~held], *[torch.empty(0)] * 2)
        logits[0, held] = model(test).detach().cpu()
    return logits


def _search_penalty(x: Tensor, y: Tensor) -> nn.Module:
    model, inner = nn.Linear(x.shape[1], 1).to(DEVICE), int(0.85 * len(x))

    def solve(c: float, rows: int) -> None:
        def objective() -> Tensor:
            model.zero_grad()
            loss = functional.binary_cross_entropy_with_logits(model(x[:rows]), y[:rows])
            loss = loss + model.weight.square().sum() / (2 * c * rows)
            loss.backward()
            return loss

        options = {"max_iter": 500, "tolerance_grad": 1e-4, "history_size": 10, "line_search_fn": "strong_wolfe"}
        torch.optim.LBFGS(model.parameters(), **options).step(objective)

    lowest, best = np.inf, 1.0
    for c in np.logspace(-4, 3, 15):
        solve(c, inner)
        loss = functional.binary_cross_entropy_with_logits(model(x[inner:]), y[inner:]).item()
        if loss < lowest:
            lowest, best = loss, c
        elif loss > 1.02 * lowest:
            break
    solve(best, len(x))
    return model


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
