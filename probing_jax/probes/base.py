"""What the trainer, the scoring and a saved probe ask of a kind of probe."""

import math
import numbers
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, NamedTuple, Self

from jax import Array
from jaxtyping import Float, Int

from probing_jax.errors import InputError
from probing_jax.solvers.features import Features
from probing_jax.solvers.fits import Fits, Fitted, Task, Weights
from probing_jax.solvers.preprocessing import SCALINGS

KINDS: dict[str, type["Probe"]] = {}
Layers = list[tuple[Any, Any]]
"""Kernels [inputs, outputs] and biases [outputs], with a ReLU between two."""


@dataclass(frozen=True)
class Shape:
    """Of a layer and its targets. It unpacks as examples, width and outputs."""

    examples: int
    width: int
    outputs: int
    whole: bool = True  # As in `Features`.
    block: int = 0  # The rows that a function gets at once, where the layer is not whole.
    tokens: int = 0  # Of all examples, and of the longest, for a probe that reads them.
    longest: int = 0
    classes: int = 1  # Outputs that belong to one label.

    def __iter__(self) -> Iterator[int]:
        return iter((self.examples, self.width, self.outputs))


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a probe needs, and what its results mean. The defaults are those of an exact linear probe."""

    tokens: bool = False  # It reads `Ragged` tokens, with nothing subtracted, in place of a vector for each example.
    pairs: bool = False  # It reads `Fits.partner`.
    validation: bool = False  # It needs an inner split.
    halves: bool = False  # It cross-validates on two halves of its training rows.
    pads: bool = True  # More padding in its lists of rows leaves a fit as it is.
    exact: bool = True  # It is solved to a tolerance, and so always in full float32.

    linear: bool = True
    sparse: bool = False  # Most of its weights are exactly zero.
    optimal: bool = True  # A fit is the optimum of a loss.
    calibrated: bool = True  # Its scores for classes are logits.
    fixed_steps: bool = False  # It trains for a set number of steps, converged or not.
    metric: str = ""  # That of a structural probe, whose scores are `WORD_SCORES`. Others have their task's.


class Cost(NamedTuple):
    """About how many numbers `fit_layer` holds besides the layer."""

    shared: int  # Once for the layer.
    each: int  # For each fit.
    one_per_core: bool = False  # Whether a CPU fits these faster one at a time than in a batch.


@dataclass(frozen=True, kw_only=True)
class Probe:
    """The settings of a probe, and the type of `Logistic`, `MLP`, `Custom` and the others.

    `name` replaces the name of its kind in the results. Where the activations keep every token, `pooling` says what a
    probe of single vectors reads of them: "mean", "last", "first" or "max".

    `scaling` is the preprocessing, which is fitted to the training rows:

    - "robust" shrinks outlier rows, standardises the features, and gives sparse features one common scale. On data
      with neither outliers nor sparse features, it is the same as "standardise".
    - "standardise" is scikit-learn's `StandardScaler`.
    - "centre" subtracts each dataset's own mean, held-out rows included, as the toxicity paper does.
    - "none" leaves the activations as they are.

    >>> import probing_jax
    >>> probe: probing_jax.Probe = probing_jax.Logistic(C=0.1, name="strict")
    >>> probe.name
    'strict'
    """

    kind: ClassVar[str]
    tasks: ClassVar[tuple[str, ...]] = ("binary", "multiclass", "regression")

    name: str | None = field(default=None, compare=False, repr=False)
    pooling: str = "mean"
    pooled: bool = field(default=False, compare=False, repr=False)  # Whether it was asked for as NAME@POOLING.
    scaling: str = "robust"

    def __post_init__(self) -> None:
        self._require_choice("scaling", *SCALINGS)

    def __init_subclass__(cls, by_name: bool = True) -> None:
        if by_name and "kind" in vars(cls):
            KINDS[cls.kind] = cls

    @classmethod
    def fit_layer(cls, probes: Sequence[Self], x: Features, fits: Fits) -> list[Fitted]:
        """Fits probes with the same `shares_work` on one layer. A pure JAX function.

        Args:
            probes: their settings.
            x: the layer, [examples, width], less what `centring` names.
            fits: rows and targets, with a leading axis of fits.

        Returns:
            For each probe, its weights and how it ended, with the same leading axis.
        """
        raise NotImplementedError

    def apply(self, weights: Weights, x: Float[Array, "rows width"]) -> Float[Array, "rows outputs"]:
        """The forward pass of one fitted probe: an affine map, unless a subclass has another."""
        return x @ weights["kernel"] + weights["bias"][None]

    def score(self, weights: Weights, x: Any, rows: Int[Array, " rows"]) -> Float[Array, "rows outputs"]:
        """What takes the place of `apply` in a probe that reads tokens, whose `x` is `Ragged`."""
        raise NotImplementedError

    def token_scores(self, weights: Weights, x: Float[Array, "tokens width"]) -> Float[Array, "tokens outputs"]:
        """What each token of one text says."""
        return self.apply(weights, x)

    def as_layers(self, weights: Weights) -> Layers | None:
        """`apply` as a stack that PyTorch can load, if it is one. A probe that is `linear` has one layer."""
        return [(weights["kernel"], weights["bias"])] if type(self).apply is Probe.apply else None

    @property
    def traits(self) -> Traits:
        """A subclass whose traits do not depend on its settings can make this a class attribute."""
        return Traits()

    @property
    def needs_tokens(self) -> bool:
        """Whether the activations must keep every token."""
        return self.traits.tokens or self.pooling != "mean" or self.pooled

    def cost(self, shape: Shape) -> Cost:
        """What the memory planner must allow for a layer of this shape."""
        raise NotImplementedError

    def identity(self, width: int, task: Task) -> str:
        """What a resumed run must share."""
        shown = [f for f in fields(self) if f.repr]
        return f"{type(self).__qualname__}({', '.join(f'{f.name}={getattr(self, f.name)!r}' for f in shown)})"

    def check_task(self, kind: str) -> None:
        if kind not in self.tasks:
            others = sorted(name for name, probe in KINDS.items() if kind in probe.tasks)
            advice = "; or, if the labels are classes, set task (--task) to multiclass" * (kind == "regression")
            raise InputError(
                f"The {self.kind} probe cannot fit {kind} targets. Choose probes (--probes) among {', '.join(others)}"
                f"{advice}."
            )

    @property
    def shares_work(self) -> Hashable:
        """Probes that agree on this are fitted in one call."""
        return self

    @property
    def centring(self) -> str:
        """What is subtracted before `fit_layer`: a "typical" row, for precision alone, or the mean of the "dataset".

        With "none" nothing is, nor with "own", where each fit returns a centre among its weights.
        """
        return "dataset" if self.scaling == "centre" else "typical"

    def _require(self, setting: str, holds: bool, wanted: str) -> None:
        """None passes where it is the default, and stands for a value that is chosen later."""
        value = getattr(self, setting)
        if not holds and not (value is None and getattr(type(self), setting, self) is None):
            raise InputError(f"{setting} (--{setting}) of the {self.kind} probe must be {wanted}, but it is {value!r}.")

    def _require_choice(self, setting: str, *choices: Any) -> None:
        self._require(setting, getattr(self, setting) in choices, f"one of {', '.join(map(repr, choices))}")

    def _require_count(self, setting: str, least: int) -> None:
        value = getattr(self, setting)
        self._require(
            setting, isinstance(value, numbers.Integral) and int(value) >= least, f"a whole number from {least}"
        )

    def _require_counts(self, setting: str, least: int) -> None:
        """One, or a list, of which `choose_probes` makes as many probes."""
        values = getattr(self, setting)
        if not isinstance(values, list | tuple) or not values:
            return self._require_count(setting, least)
        object.__setattr__(self, setting, tuple(values))
        for value in values:
            replace(self, **{setting: value})

    def _require_between(self, setting: str, low: float, high: float = math.inf, *, or_low: bool = False) -> None:
        value = getattr(self, setting)
        holds = isinstance(value, numbers.Real) and (low < float(value) < high or (or_low and value == low))
        upper = f" and below {high}" if high < math.inf else ", and finite"
        self._require(setting, holds, f"{'at least' if or_low else 'above'} {low}{upper}")
