"""How metrics, layers, intervals and comparisons are written in sentences, tables and figures."""

import numpy as np

from probing_jax.stats.comparison import Comparison

METRICS = {
    "accuracy": "accuracy",
    "auroc": "AUROC",
    "average_precision": "average precision",
    "pr_auc": "PR-AUC",
    "log_loss": "log loss",
    "r2": "R²",
    "mse": "mean squared error",
    "mae": "mean absolute error",
    "error_rate": "error rate",
    "recall_at_fpr_0.01": "recall at 1% false positives",
    "recall_at_fpr_0.001": "recall at 0.1% false positives",
}


def place_name(layer: int, head: int | None) -> str:
    return f"layer {layer}" if head is None else f"head {head} of layer {layer}"


def p_value(p: float) -> str:
    return "" if np.isnan(p) else "p < 0.001" if p < 0.001 else f"p = {p:.3f}"


def with_interval(value: float, interval: tuple[float, float] = (np.nan, np.nan), sign: str = "") -> str:
    if np.isnan(value):
        return "not scored"
    if np.isnan(interval[0]):
        return f"{value:{sign}.3f}"
    return f"{value:{sign}.3f} ({interval[0]:{sign}.3f} to {interval[1]:{sign}.3f})"


def evidence(c: Comparison) -> str:
    """The two scores that a verdict rests on, and their difference."""
    if np.isnan(c.difference):
        return "not scored"
    test = ", ".join(filter(None, (with_interval(c.difference, c.interval, "+"), p_value(c.pvalue))))
    return f"{c.scores[0]:.3f} against {c.scores[1]:.3f}, a difference of {test}"
