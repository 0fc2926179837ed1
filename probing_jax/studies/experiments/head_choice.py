"""The heads to shift, after Li et al., "Inference-Time Intervention"."""

from collections.abc import Sequence

import numpy as np

from probing_jax.activations.layers import Activations, Place
from probing_jax.errors import InputError
from probing_jax.train.plan import Plan


def best_heads(plan: Plan, x: Activations, heads: Sequence[Place], count: int) -> list[Place]:
    """Those where each half of the first fold's training rows predicts the other best, the best first.

    The sweep's own scores cannot serve: every one of them has seen the held-out rows that the shift is judged on. One
    ridge classifier ranks for all probes, so that their directions are compared on the same heads.
    """
    from sklearn.linear_model import RidgeClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    if count > len(heads):
        raise InputError(f"--intervene_heads is {count}, but the layers to choose from have only {len(heads)} heads.")
    split, labels = plan.splits[0], plan.train.targets.values[:, 0]
    rows = split.train[~np.isnan(labels[split.train])]
    half, y = np.isin(rows, plan.train.hold_out(rows, 0.5, True, split.seed)), labels[rows]
    if not 0 < y[half].mean() < 1 or not 0 < y[~half].mean() < 1:
        raise InputError(f"{plan.train.name} has too few groups of each class to choose heads on. Add examples.")

    def error(place: Place) -> float:
        """Squared, which still tells apart heads that all rank the examples perfectly."""
        values, model = x.read(*place, rows=rows), make_pipeline(StandardScaler(), RidgeClassifier(alpha=x.width))
        scores = ((model.fit(values[part], y[part]).decision_function(values[~part]), part) for part in (half, ~half))
        return sum(np.square(score - (2 * y[~part] - 1)).sum() for score, part in scores)

    return sorted(heads, key=error)[:count]
