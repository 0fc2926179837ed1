"""How metrics, evaluations and intervals are named in sentences, tables and figures."""

import re
from collections.abc import Iterable

import numpy as np

from probing_jax.scores.records import Evaluation

METRICS = {
    "accuracy": "accuracy",
    "auroc": "AUROC",
    "average_precision": "average precision",
    "pr_auc": "PR-AUC",
    "log_loss": "log loss",
    "r2": "R²",
    "mse": "mean squared error",
    "mae": "mean absolute error",
}
BASELINES = {"majority": "majority", "length": "text length", "bag_of_words": "bag of words"}


def plain(text: object, limit: int = 48) -> str:
    """One line without control characters, shortened in the middle."""
    line = "".join(c if c.isprintable() else " " for c in str(text))
    return line if len(line) <= limit else f"{line[: limit // 2 - 1]}…{line[-(limit // 2) :]}"


def short_names(names: Iterable[str]) -> dict[str, str]:
    """Each model or file without its owner or folder, unless two would then read alike."""
    short = {name: re.split(r"[/\\]", name.rstrip("/\\"))[-1] or name for name in names}
    return short if len(set(short.values())) == len(short) else {name: name for name in short}


def data_name(e: Evaluation) -> str:
    names = short_names([e.train, e.eval])
    return names[e.train] if e.train == e.eval else f"{names[e.train]} → {names[e.eval]}"


def titles(evaluations: Iterable[Evaluation]) -> dict[Evaluation, str]:
    members = list(evaluations)
    models = short_names(e.model for e in members)
    return {e: f"{models[e.model]}, {data_name(e)}" for e in members}


def with_interval(value: float, interval: tuple[float, float], sign: str = "") -> str:
    if np.isnan(value):
        return "not scored"
    if np.isnan(interval[0]):
        return f"{value:{sign}.3f}"
    return f"{value:{sign}.3f} ({interval[0]:{sign}.3f} to {interval[1]:{sign}.3f})"
