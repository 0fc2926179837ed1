"""The MLP's linear skip path: the default linear probe, which is mixed with the network as far as the inner split says.

So the MLP is never much worse than a linear probe, and where it is better, the network has earned that. The two are
fitted by programs of their own and mixed on the host, so a sweep of both probes fits the linear one once. The mixture
is an ordinary ReLU network, in which one unit for each output is always active.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import softmax

from probing_jax.probes.mlp import MLP
from probing_jax.solvers.endings import Ending
from probing_jax.solvers.fits import Task, Weights
from probing_jax.train.outcomes import LayerOutcome, Units
from probing_jax.train.plan import SAVED_ROLES, Plan
from probing_jax.train.program import Outcome

_SHARES = np.linspace(0, 1, 9, dtype=np.float32)
_TEMPERATURES = {
    "regression": [1],
    "binary": [0.5, 0.7, 1, 1.4, 2],
    # A penalty that is chosen for accuracy leaves the linear probe far too unsure of itself.
    "multiclass": [0.06, 0.09, 0.125, 0.18, 0.25, 0.35, 0.5, 0.7, 1, 1.4, 2],
}
_LINEAR_ALONE = 5.0  # The further log odds, before any evidence, that the network adds nothing.
_ALWAYS_ON = 64.0  # The bias of a unit that carries a linear score. No logit that matters is below minus this.


def with_skip_paths(plan: Plan) -> Plan:
    """The plan, and the linear probe of each MLP if it is not among the probes already."""
    probes = dict(plan.probes)
    for name, probe in plan.probes.items():
        linear = probe.skip_path(plan.task) if isinstance(probe, MLP) else None
        if linear and linear not in probes.values():
            probes[f"{name}'s skip path"] = linear
    return plan if len(probes) == len(plan.probes) else replace(plan, probes=probes)


def mix_skip_paths(plan: Plan, outcomes: LayerOutcome, units: Units, width: int) -> LayerOutcome:
    """One layer's outcomes for a plan `with_skip_paths`, with each MLP's mixture in place of its network."""
    mixed = dict(outcomes)
    for name, probe in plan.probes.items():
        if isinstance(probe, MLP) and (linear := probe.skip_path(plan.task)):
            fitted = next(outcomes[other] for other, each in plan.probes.items() if each == linear)
            mixed[name] = _mixture(plan, outcomes[name], fitted, units, width)
    return {name: {key: value for key, value in each.items() if key != "inner"} for name, each in mixed.items()}


class _InnerSplit(NamedTuple):
    """One fit's, with the logits of the network and the linear probe from before they trained on it."""

    task: Task
    network: Float[np.ndarray, "labels classes rows"]
    linear: Float[np.ndarray, "labels classes rows"]
    prior: Float[np.ndarray, "labels classes 1"]
    y: Float[np.ndarray, "labels rows"]
    weights: Float[np.ndarray, "labels rows"]  # Zero for padding, and for a label that is missing.

    @classmethod
    def of(cls, task: Task, network: Outcome, linear: Outcome, fit: int) -> "_InnerSplit":
        def by_label(logits: np.ndarray) -> np.ndarray:
            return np.ascontiguousarray(logits[fit].T).reshape(task.labels, task.classes, -1)

        inner, linear_logits = network["inner"], by_label(linear["inner"]["logits"])
        weights = inner["weights"][fit] * np.isfinite(linear_logits).all(1)
        y = np.nan_to_num(inner["y"][fit])
        return cls(task, by_label(inner["logits"]), linear_logits, by_label(inner["prior"]), y, weights)

    def linear_share(self, features_per_row: float) -> float:
        """The linear probe's share of the logits: a mean of nine, weighted by a prior and by the loss.

        The prior favours the linear probe alone, the more so the fewer rows the network has for its width. Each mixture
        is judged at its best temperature, or a network that only makes the linear probe more or less confident would
        earn a share, and spoil its ranking.
        """
        temperatures = np.array(_TEMPERATURES[self.task.kind], np.float32)

        def lowest_loss(share: float) -> float:
            logits = self.prior + (self.logits(share) - self.prior) / temperatures[:, None, None, None]
            return np.nansum(self.loss(logits, self.weights), axis=1).min()

        losses = np.array([lowest_loss(share) for share in _SHARES], float)
        rows = self.weights.any(0).sum()
        doubt = 1 + 12 * min(features_per_row, 1)
        log_prior = doubt * _SHARES + _LINEAR_ALONE * (_SHARES == 1)
        return float(_SHARES @ softmax(log_prior - rows * np.log(losses + 1e-6)))

    def logits(self, share: float) -> Float[np.ndarray, "labels classes rows"]:
        return self.network + share * (self.linear - self.network)

    def loss(self, logits: Float[np.ndarray, "*mixtures labels classes rows"], weights: np.ndarray) -> np.ndarray:
        """Each label's `solvers.losses.mean_loss`, in NumPy."""
        if self.task.kind == "regression":
            losses = np.square(logits[..., 0, :] - self.y)
        elif self.task.kind == "binary":
            wrong = (1 - 2 * self.y) * logits[..., 0, :]
            losses = np.maximum(wrong, 0) + np.log1p(np.exp(-np.abs(wrong)))
        else:
            logits = logits - logits.max(-2, keepdims=True)
            own = logits[..., self.y[0].astype(int), np.arange(self.y.shape[1])]
            losses = np.log(np.exp(logits).sum(-2)) - own
        return np.where(weights > 0, weights * losses, 0).sum(-1) / weights.sum(-1)


@np.errstate(all="ignore")  # A fit that failed is NaN, and so is its mixture.
def _mixture(plan: Plan, network: Outcome, linear: Outcome, units: Units, width: int) -> Outcome:
    shares = np.empty((len(plan.fits), 1, 1), np.float32)
    inner_loss = np.empty_like(network["inner_loss"])
    for i, fit in enumerate(plan.fits):
        split = _InnerSplit.of(plan.task, network, linear, i)
        shares[i] = share = split.linear_share(max(width, 100) / max(len(fit.train), 1))
        inner_loss[i] = split.loss(split.logits(share), split.weights > 0)

    lowest = (units.offset - _ALWAYS_ON * units.spread).astype(linear["logits"].dtype)
    failed = linear["ended"] == Ending.DIVERGED
    mixture = network | {
        "logits": (1 - shares) * network["logits"] + shares * np.maximum(linear["logits"], lowest[:, None]),
        "converged": network["converged"] & ~failed,
        "ended": np.where(failed, linear["ended"], network["ended"]),
        "inner_loss": np.where(failed | np.isnan(network["inner_loss"]), np.nan, inner_loss),
    }
    if saved := plan.with_role(*SAVED_ROLES):
        mixture["weights"] = _one_network(network, linear, shares[saved])
        mixture["offset"] = np.where(np.isnan(linear["offset"]), np.nan, network["offset"])
    return mixture


def _one_network(network: Outcome, linear: Outcome, shares: Float[np.ndarray, "fits 1 1"]) -> Weights:
    """The mixture's weights, which read activations less the network's centre."""
    own, kernel = network["weights"], linear["weights"]["kernel"]
    bias = linear["weights"]["bias"] + np.einsum("fw,fwo->fo", network["centre"] - linear["centre"], kernel)
    passed_on = shares * np.eye(kernel.shape[2], dtype=np.float32)
    return {
        "hidden_kernel": np.concatenate([own["hidden_kernel"], kernel], axis=2),
        "hidden_bias": np.concatenate([own["hidden_bias"], bias + _ALWAYS_ON], axis=1, dtype=np.float32),
        "kernel": np.concatenate([(1 - shares) * own["kernel"], passed_on], axis=1),
        "bias": (1 - shares[:, 0]) * own["bias"] - shares[:, 0] * _ALWAYS_ON,
    }
