"""Is this concept in this model, at which layer, and is it linear? Batched probes in JAX.

The names in `__all__` are the public interface. They load on first use, so that importing the package is instant.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from probing_jax import stats
    from probing_jax.data.loading import load_dataset
    from probing_jax.errors import InputError
    from probing_jax.experiments.sweep import sweep
    from probing_jax.outputs.result import load_results
    from probing_jax.outputs.saved import load_probe
    from probing_jax.probes.lda import LDA
    from probing_jax.probes.linear import Linear
    from probing_jax.probes.logistic import Logistic
    from probing_jax.probes.mass_mean import MassMean
    from probing_jax.probes.mlp import MLP
    from probing_jax.probes.ridge import Ridge
    from probing_jax.solvers.salsa import salsa
    from probing_jax.train.classifier import ProbeClassifier

_HOMES = {
    "InputError": "errors",
    "LDA": "probes.lda",
    "Linear": "probes.linear",
    "Logistic": "probes.logistic",
    "MLP": "probes.mlp",
    "MassMean": "probes.mass_mean",
    "ProbeClassifier": "train.classifier",
    "Ridge": "probes.ridge",
    "load_dataset": "data.loading",
    "load_probe": "outputs.saved",
    "load_results": "outputs.result",
    "salsa": "solvers.salsa",
    "sweep": "experiments.sweep",
}

__all__ = [
    "LDA",
    "MLP",
    "InputError",
    "Linear",
    "Logistic",
    "MassMean",
    "ProbeClassifier",
    "Ridge",
    "load_dataset",
    "load_probe",
    "load_results",
    "salsa",
    "stats",
    "sweep",
]


def __getattr__(name: str) -> Any:
    if name == "stats":
        return importlib.import_module("probing_jax.stats")
    if name in _HOMES:
        return getattr(importlib.import_module(f"probing_jax.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'probing_jax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
