"""The second stage of a probe of all layers: one weight for each layer's scores. It is small, so the host solves it."""

from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float

from probing_jax.solvers.endings import Ending

_LEAST = 1e-6  # Where no layer helps, the scores still rank the examples, and the weights still have shares.
_LAYERS_PER_PENALTY = 8


class LayerWeights(NamedTuple):
    weights: Float[np.ndarray, " layers"]
    bias: Float[np.ndarray, " outputs"]
    ended: Ending
    steps: int


def weigh_layers(
    kind: str, scores: Float[np.ndarray, "layers rows outputs"], y: Float[np.ndarray, "rows labels"]
) -> LayerWeights:
    """Minimises `sum_i loss(sum_l w_l scores_li + b, y_i) + layers / 16 |w|^2` over positive weights and a bias.

    The loss is the log loss, or half the squared error. Weights are positive, as in Breiman's stacked regressions, so
    that layers which say the same share a weight, and do not cancel each other's noise with large ones.

    Args:
        kind: "binary" (for each label), "multiclass" or "regression".
        scores: each layer's, at about unit scale. All outputs share a layer's weight.
        y: NaN where missing. Regression targets are standardised.
    """
    layers, _, outputs = scores.shape
    flat = scores.reshape(layers, -1)
    known = ~np.isnan(y)
    targets = y == np.arange(outputs) if kind == "multiclass" else np.nan_to_num(y)
    strength = layers / _LAYERS_PER_PENALTY

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        w = point[:layers]
        logits = (w.astype(flat.dtype) @ flat).reshape(-1, outputs) + point[layers:]
        if kind == "multiclass":
            log_probabilities = scipy.special.log_softmax(logits, axis=1)
            losses, predictions = -log_probabilities * targets, np.exp(log_probabilities)
        elif kind == "binary":
            losses, predictions = np.logaddexp(0, logits) - targets * logits, scipy.special.expit(logits)
        else:
            losses, predictions = np.square(logits - targets) / 2, logits
        residuals = (predictions - targets) * known
        gradient = np.concatenate([flat @ residuals.ravel().astype(flat.dtype) + strength * w, residuals.sum(0)])
        return ((losses * known).sum() + strength / 2 * w @ w) / len(y), gradient / len(y)

    found = scipy.optimize.minimize(
        objective,
        np.concatenate([np.full(layers, 1 / layers), np.zeros(outputs)]),
        method="L-BFGS-B",
        jac=True,
        bounds=[(_LEAST, None)] * layers + [(None, None)] * outputs,
        options={"maxiter": 500, "ftol": 1e-7, "maxcor": 20},
    )
    ended = Ending.OUT_OF_STEPS if found.status == 1 else Ending.CONVERGED
    return LayerWeights(found.x[:layers], found.x[layers:], ended, found.nit)
