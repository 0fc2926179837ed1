"""A probe as a scikit-learn classifier."""

import warnings
from dataclasses import fields, replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from probing_jax.activations.layers import Activations
from probing_jax.data.targets import Targets
from probing_jax.errors import InputError
from probing_jax.experiments.sweep import array_examples
from probing_jax.experiments.trial import task_of
from probing_jax.outputs.saved import FittedProbe, merge_fits
from probing_jax.probes.base import Probe
from probing_jax.probes.recipes import choose_probes, get_recipe, named_probe
from probing_jax.train.compute import Compute
from probing_jax.train.plan import Fit, Plan
from probing_jax.train.trainer import train


class ProbeClassifier(ClassifierMixin, BaseEstimator):
    """Fits one probe on one layer, for pipelines and searches. `sweep` is far quicker for many layers or folds.

    Args:
        probe: a name, or a spec such as `Logistic(C=1.0)`.
        recipe: what a name stands for.
        random_state: a whole number, which seeds the inner split and the training.
    """

    def __init__(self, probe: str | Probe = "logistic", recipe: str = "default", random_state: int = 0) -> None:
        self.probe, self.recipe, self.random_state = probe, recipe, random_state

    def set_params(self, **params: Any) -> Self:
        """Also takes the probe's settings, as in `probe__C`, so that a search can vary them."""
        nested = {key.removeprefix("probe__"): params.pop(key) for key in list(params) if key.startswith("probe__")}
        super().set_params(**params)
        if nested:
            spec = self.probe if isinstance(self.probe, Probe) else named_probe(get_recipe(self.recipe), self.probe)
            if unknown := sorted(set(nested) - {field.name for field in fields(spec)}):
                raise InputError(f"The {spec.kind} probe has no setting {', '.join(unknown)}.")
            self.probe = replace(spec, **nested)
        return self

    def fit(self, X: Any, y: Any) -> Self:
        X, y = validate_data(self, _from_torch(X), _from_torch(y), dtype=np.float32)
        check_classification_targets(y)
        classes, indices = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise InputError("y holds one class only, and a probe needs at least two.")
        task = "binary" if len(classes) == 2 else "multiclass"
        targets = Targets(indices[:, None].astype(np.float32), task, ("label",), tuple(map(str, classes)))
        x, recipe, seed = Activations(X), get_recipe(self.recipe), self.random_state or 0
        [(name, probe)] = choose_probes(recipe, self.probe, task).items()
        probe.check_task(task)
        examples = array_examples("data", x, targets, None, None)
        rows, none = examples.rows, examples.rows[:0]
        validation = examples.hold_out(rows, recipe.validation, recipe, seed) if probe.needs_validation else none
        fit = Fit(train=rows, validation=validation, test=none, seed=seed)
        plan = Plan(
            probes={name: probe}, fits=[fit], targets=targets.values[None], task=task_of(targets), folds=0 * rows
        )
        [(_, outcomes)] = train(x, plan, x.layers, Compute(progress=False))
        layers = merge_fits(outcomes[name], [0])
        if np.isnan(layers[-1][1]).any():
            raise InputError(f"The {name} probe diverged. Lower its learning rate, or check the scale of X.")
        if not (outcomes[name]["converged"].all() or probe.fixed_steps):
            warnings.warn(f"The {name} probe did not converge. Allow it more steps.", ConvergenceWarning, stacklevel=2)
        self.classes_, self.probe_ = (
            classes,
            FittedProbe(name, 0, task, targets.label_names, tuple(range(len(classes))), probe.calibrated, layers),
        )
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        X = self._validate(X)
        return self.probe_.decision_function(X)

    def predict_proba(self, X: Any) -> np.ndarray:
        X = self._validate(X)
        return self.probe_.predict_proba(X)

    def predict(self, X: Any) -> np.ndarray:
        X = self._validate(X)
        return self.classes_[self.probe_.predict(X)]

    def _validate(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return validate_data(self, _from_torch(X), reset=False)


def _from_torch(x: Any) -> Any:
    """Scikit-learn takes no tensor that is in bfloat16, on a GPU, or has a gradient."""
    if not hasattr(x, "detach"):
        return x
    return (x.float() if x.is_floating_point() else x).detach().cpu().numpy()
