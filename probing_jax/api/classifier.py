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
from probing_jax.backend.compute import Compute
from probing_jax.data.splits import hold_out
from probing_jax.errors import InputError
from probing_jax.probes.base import Probe
from probing_jax.probes.fitted import FittedProbe
from probing_jax.probes.members import members
from probing_jax.probes.recipes import choose_probes, get_recipe, named_probe
from probing_jax.settings.study import Study
from probing_jax.solvers.fits import Task
from probing_jax.train.plan import Fit, Plan
from probing_jax.train.scheduler import train


class ProbeClassifier(ClassifierMixin, BaseEstimator):
    """Fits one probe on one layer, for pipelines and searches. `sweep` is far quicker for many layers or folds.

    Args:
        probe: a name, or a spec such as `Logistic(C=1.0)`.
        recipe: what a name stands for.
        random_state: a whole number, which seeds the inner split and the training.

    Attributes:
        classes_: [classes] the sorted labels, once fitted.
        probe_: the `FittedProbe`.

    >>> import numpy as np, probing_jax
    >>> x = np.random.default_rng(0).normal(size=(100, 4))
    >>> probing_jax.ProbeClassifier("lda").fit(x, x[:, 0] > 0).score(x, x[:, 0] > 0) > 0.9
    True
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
        """Fits the probe to activations `X` [examples, width], an array or a tensor, and classes `y` [examples]."""
        X, y = validate_data(self, _from_torch(X), _from_torch(y), dtype=[np.float64, np.float32])
        check_classification_targets(y)
        classes, indices = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise InputError("y holds one class only, and a probe needs at least two.")
        task = Task("binary", 1) if len(classes) == 2 else Task("multiclass", 1, len(classes))
        x = Activations(X)
        seed = self.random_state or 0
        [(name, probe)] = choose_probes(get_recipe(self.recipe), self.probe, task.kind).items()
        probe.check_task(task.kind)
        values = indices[:, None].astype(np.float32)
        rows = np.arange(len(y))
        validation = rows[:0]
        if probe.traits.validation:
            draw = int(np.random.SeedSequence([seed]).generate_state(1)[0])
            splits = Study(recipe=self.recipe).splits
            validation = rows[hold_out(values, task.kind, splits.validation, seed=draw, stratify=splits.stratify)]
        fit = Fit(train=rows, validation=validation, test=rows[:0], seed=seed)
        plan = Plan(probes={name: probe}, fits=[fit], targets=values[None], task=task, folds=0 * rows)
        [(_, outcomes)] = train(x, plan, x.places, Compute(progress=False))
        if not (fitted := members(outcomes[name], [0])):
            raise InputError(f"The {name} probe diverged. Lower its learning rate, or check the scale of X.")
        if not (outcomes[name]["converged"].all() or probe.traits.fixed_steps):
            warnings.warn(f"The {name} probe did not converge. Allow it more steps.", ConvergenceWarning, stacklevel=2)
        self.classes_ = classes
        numbers = tuple(range(len(classes)))
        self.probe_ = FittedProbe(name, 0, task.kind, ("label",), numbers, probe.traits.calibrated, probe, fitted)
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """The logits of `X` [examples, width]: [examples] for two classes, and else [examples, classes]."""
        X = self._validate(X)
        return self.probe_.decision_function(X)

    def predict_proba(self, X: Any) -> np.ndarray:
        """[examples, classes] for `X` [examples, width], in the order of `classes_`."""
        X = self._validate(X)
        return self.probe_.predict_proba(X)

    def predict(self, X: Any) -> np.ndarray:
        """[examples] the likeliest of `classes_` for `X` [examples, width]."""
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
