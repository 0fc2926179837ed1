"""How metrics, layers, intervals and failed fits are written in sentences, tables and figures."""

import numpy as np

from probing_jax.support.findings import Sentences
from probing_jax.support.phrases import listing

METRICS = {
    "accuracy": "accuracy",
    "auroc": "AUROC",
    "average_precision": "average precision",
    "pr_auc": "PR-AUC",
    "log_loss": "log loss",
    "r2": "R²",
    "mse": "mean squared error",
    "mae": "mean absolute error",
    "uuas": "UUAS",
    "spearman": "Spearman",
    "root_accuracy": "root accuracy",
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


def _not_converged(probe: str, count: int, fits: int, fixed_steps: bool) -> str:
    if fixed_steps:
        return f"The {probe} probe was trained for a fixed number of steps, not to convergence."
    return f"{count:,} of {fits:,} {probe} fits did not converge."


def _failed_to_fit(
    probe: str, reference: str, deficit: float, layers: list[int], heads: bool, count: int, evaluations: int
) -> str:
    where = f" at {'heads of ' * heads}layer{'s' * (len(layers) > 1)} {listing(layers)}" if layers else ""
    where = f" in {count} of {evaluations} evaluations" if evaluations > 1 else where
    return (
        f"The {probe} probe failed to fit{where}: it scores more than {deficit} below the {reference} probe, which it "
        f"could have matched. So this run cannot tell whether the concept is linear{' there' * bool(where)}."
    )


# Of the findings that a comparison's note shares with the report.
SENTENCES: Sentences = {
    "not_converged": _not_converged,
    "failed_to_fit": _failed_to_fit,
    "not_optimal": "The {probe} probe is not solved to an optimum, so a better linear probe may exist.",
}
