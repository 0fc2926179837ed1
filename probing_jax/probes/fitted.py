"""A probe that has been fitted, ready to score raw activations."""

import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from scipy.special import expit, softmax

from probing_jax.activations.dump import Dump
from probing_jax.activations.tokens import Tokens
from probing_jax.errors import InputError
from probing_jax.models.export import SEQUENCES, Export
from probing_jax.probes import inputs
from probing_jax.probes.base import Layers, Probe
from probing_jax.probes.flax_module import as_module
from probing_jax.probes.members import Member, merged_layers, run_layers
from probing_jax.probes.sequence import SequenceProbe
from probing_jax.probes.thresholds import threshold_at
from probing_jax.solvers.features import Dense
from probing_jax.solvers.fits import Weights
from probing_jax.solvers.pooling import WINDOW
from probing_jax.solvers.ragged import Ragged
from probing_jax.solvers.token_scale import FAR
from probing_jax.support.files import StrPath, write_atomically
from probing_jax.support.phrases import listing

_NUMBERS_AT_ONCE = 2**25  # Of the tokens that a sequence probe scores.
Scored = ArrayLike | Dump | Tokens


class HeldOut(NamedTuple):
    scores: Float[np.ndarray, "examples outputs"]
    labels: Float[np.ndarray, "examples labels"]


def _nothing_held_out() -> HeldOut:
    raise InputError("This probe was fitted on all rows, and has no held-out scores. Load one from a sweep's folder.")


@dataclass(frozen=True, eq=False, repr=False)
class FittedProbe:
    """What `load_probe` returns. It takes raw activations; the built-in kinds score them with NumPy, in float64.

    Of a dump or `Tokens` it takes its own `layer` and `head`. Where those keep every token, a probe of single vectors
    pools them as it was fitted, or by their mean if it was fitted on a plain array.

    >>> import numpy as np, probing_jax
    >>> x = np.random.default_rng(0).normal(size=(100, 4))
    >>> _ = probing_jax.sweep(x, x[:, 0] > 0, ["mass_mean"], output_dir="fitted")
    >>> probe: probing_jax.FittedProbe = probing_jax.load_probe("fitted", probe="mass_mean")
    >>> probe.predict([[3, 0, 0, 0], [-3, 0, 0, 0]]).tolist()
    [True, False]
    >>> np.allclose(probe.module(x), probe.decision_function(x), atol=1e-4)
    True
    """

    name: str
    layer: int
    task: str
    label_names: tuple[str, ...]
    classes: tuple[Any, ...]
    has_probabilities: bool
    _probe: Probe
    _fits: Sequence[Member]
    _reading: Mapping[str, Any] | None = None  # Of the dump that it was fitted on.
    _held_out: Callable[[], HeldOut] = _nothing_held_out
    _depth: int | None = None  # Of that dump's model, or of the array.
    _is_refit: bool = False
    head: int | None = None

    def __repr__(self) -> str:
        head = "" if self.head is None else f", head={self.head}"
        return f"FittedProbe({self.name!r}, layer={self.layer}{head}, task={self.task!r})"

    @property
    def features(self) -> Int[np.ndarray, " features"]:
        """The indices of the activations that it reads, rising. A mean of folds reads what any of them does."""
        return np.flatnonzero(self._layers[0][0].any(1)) if self._layers else np.arange(self._width)

    @cached_property
    def module(self) -> nnx.Module:
        """The probe as a Flax module, from raw activations [batch, width] to what `decision_function` gives.

        It computes in float32, and works under `nnx.jit` and `grad`. That of a probe that reads tokens also takes
        [batch, tokens, width], with a mask [batch, tokens] that is True on the real tokens, which come first.
        """
        return as_module(self._probe, self._fits, self._has_axis)

    def decision_function(self, x: Scored) -> Float[np.ndarray, "examples ..."]:
        """Logits, or predictions for regression. There is an axis of labels or classes only if there are several."""
        if self._probe.traits.tokens:
            logits = self._score_texts(*self._select(x))
        else:
            values = self._vectors(*self._select(x))
            logits = self._score_rows(np.atleast_2d(values))
            logits = logits[0] if values.ndim == 1 else logits
        return logits if self._has_axis else logits[..., 0]

    def token_scores(self, x: ArrayLike) -> Float[np.ndarray, "tokens outputs"]:
        """What each token of one text, [tokens, width], says. This is what shades it in a report."""
        rows = np.atleast_2d(inputs.checked(x, self.layer, self._width))
        if not self._probe.traits.tokens:
            return self._score_rows(rows)
        return self._mean(self._probe.token_scores, rows)

    def threshold(self, fpr: float = 0.01, negatives: Scored | None = None) -> float | Float[np.ndarray, " labels"]:
        """The logit that at most this share of negatives exceeds; one for each label where there are several.

        It is read off the run's held-out scores, which come from each fold's own probe. So it is exact for a probe
        loaded with `fold=`, and tends to err on the safe side for their mean, which scatters less. For any probe it is
        exact on `negatives`: the activations of examples that it was not fitted on. Too few negatives are refused, and
        a number that leaves the rate uncertain is warned of.
        """
        if self.task not in ("binary", "multilabel"):
            raise InputError(f"A false-positive rate needs yes/no labels, but this probe's task is {self.task}.")
        if negatives is not None:
            scores = self.decision_function(negatives).reshape(-1, len(self.label_names))
            labels = np.zeros_like(scores)
        else:
            scores, labels = self._held_out()
            if self._is_refit:
                warnings.warn(
                    "The held-out scores are those of the folds' probes, and this one was refitted on all rows, so its "
                    "scale and false-positive rate can differ. Give threshold new negatives, or load_probe a fold.",
                    stacklevel=2,
                )
        found = np.empty(len(self.label_names))
        for i, name in enumerate(self.label_names):
            what = f"{'held out' if negatives is None else 'given'} for {name}"
            found[i] = threshold_at(scores[labels[:, i] == 0, i], fpr, what)
        return found if self._has_axis else float(found[0])

    def predict_proba(self, x: Scored) -> Float[np.ndarray, "examples outputs"]:
        """As in scikit-learn: a column for each class, so two for a binary task; or one for each label."""
        if not self.has_probabilities:
            raise InputError(f"The scores of this {self.name} probe are not logits. Call decision_function or predict.")
        logits = self.decision_function(x)
        if self.task == "multiclass":
            return softmax(logits, axis=-1)
        return np.stack([expit(-logits), expit(logits)], axis=-1) if self.task == "binary" else expit(logits)

    def predict(self, x: Scored) -> np.ndarray:
        """One of `classes`; zeros and ones for several labels (NaN for one that was not learnt); or numbers."""
        logits = self.decision_function(x)
        if self.classes:
            return np.array(self.classes)[logits.argmax(-1) if self.task == "multiclass" else (logits > 0).astype(int)]
        return logits if self.task == "regression" else np.heaviside(logits, 0)

    def gradient(self, x: Scored) -> Float[np.ndarray, "examples outputs width"]:
        """Of each logit with respect to the activations. It is the same at every example for a linear probe."""
        if self._probe.traits.tokens:
            raise InputError(f"The {self.name} probe reads whole texts, and has no gradient at a single vector.")
        values = self._vectors(*self._select(x))
        if self._layers:
            (kernel, bias), *rest = self._layers
            if not rest:
                return np.broadcast_to(kernel.T, (*values.shape[:-1], *kernel.T.shape))
            return ((values @ kernel + bias > 0)[..., None, :] * rest[0][0].T) @ kernel.T
        jacobian = jax.vmap(jax.jacrev(lambda weights, row: self._probe.apply(weights, row[None])[0], 1), (None, 0))
        rows = np.atleast_2d(values)
        total = sum(f.share[:, None] * _call(jacobian, f.weights, rows - f.centre) for f in self._fits)
        return np.reshape(total, (*values.shape[:-1], -1, values.shape[-1]))

    def export(self, path: StrPath) -> None:
        """Writes a safetensors file: the state dict of `nn.Linear`, or of `nn.Sequential(Linear, ReLU, Linear)`."""
        from safetensors.numpy import save

        if not self._layers:
            raise InputError(
                f"The {self.name} probe has no PyTorch form as a stack of linear layers. Keep the run's folder for "
                "load_probe, which also needs the builder of a network of your own."
            )
        tensors = dict(self._export.tensors)
        file = Path(path).expanduser()
        if file.exists():
            raise InputError(f"{file} already exists, and would be overwritten. Give a new name.")
        write_atomically(file, save(tensors, {"probe": self.name, "layer": str(self.layer), "task": self.task}), "path")

    @cached_property
    def _layers(self) -> Layers | None:
        return merged_layers(self._probe, self._fits)

    @property
    def _width(self) -> int:
        return len(self._fits[0].centre)

    @property
    def _has_axis(self) -> bool:
        return len(self._fits[0].share) > 1 or self.task == "multilabel"

    @property
    def _pooling(self) -> str:
        if self._reading and self._reading["pooling"] != "none":
            return self._reading["pooling"]
        return "none" if self._probe.traits.tokens else self._probe.pooling

    @cached_property
    def _export(self) -> Export:
        network, tensors = "own", {}
        if self._layers:
            network = "mlp" if self._layers[1:] else "linear"
            for prefix, (kernel, bias) in zip(["0.", "2."] if self._layers[1:] else [""], self._layers, strict=True):
                tensors |= {f"{prefix}weight": kernel.T, f"{prefix}bias": bias}
        elif self._probe.traits.tokens:
            if (network := self._probe.kind) not in SEQUENCES:
                raise InputError(
                    f"The {self.name} probe is a network of your own over whole texts, which cannot follow a growing "
                    'one. Use a built-in probe, or score the text afterwards, with pooling="none".'
                )
            tensors = jax.tree.map(lambda *a: np.stack(a), *map(_folded, self._fits)) | {"far": FAR, "window": WINDOW}
        return Export(
            network=network,
            tensors={name: np.ascontiguousarray(array, np.float32) for name, array in tensors.items()},
            layer=self.layer,
            head=self.head,
            width=self._width,
            depth=self._depth,
            reading=self._reading or {},
            has_axis=self._has_axis,
            own=None if tensors else self._score_rows,
        )

    def _contrast(self, label: object) -> tuple[np.ndarray, float]:
        names = list(self.classes if self.task == "multiclass" else self.label_names)
        if label not in names and (label is not None or len(names) > 1):
            raise InputError(f"Say what to steer towards: label= one of {listing(map(repr, names))}, not {label!r}.")
        own = np.arange(len(names)) == (0 if label is None else names.index(label))
        weights = own - own.mean() if self.task == "multiclass" else 1.0 * own
        return weights, float(np.nanstd(self._held_out().scores[:, weights != 0] @ weights[weights != 0]))

    def _select(self, x: Scored) -> tuple[Any, np.ndarray | None]:
        if isinstance(x, Dump) and self._reading:
            inputs.warn_of_other_reading(x, self._reading, self._pooling)
        return inputs.own_rows(x, self.layer, self.head)

    def _vectors(self, values: Any, offsets: np.ndarray | None) -> np.ndarray:
        values = values if offsets is None else inputs.pooled(values, offsets, self._pooling)
        return inputs.checked(values, self.layer, self._width)

    def _score_rows(self, rows: np.ndarray) -> np.ndarray:
        if not self._layers:
            return self._mean(self._probe.apply, rows)
        if len(self._layers) == 1:
            return run_layers(self._layers, rows)
        # A fit at a time, since all their hidden units together may not fit in memory.
        return self._mean(lambda weights, x: run_layers(self._probe.as_layers(weights) or [], x), rows)

    def _score_texts(self, values: Any, offsets: np.ndarray | None) -> np.ndarray:
        if offsets is None:
            raise InputError(
                f'The {self.name} probe reads every token of a text. Give it a dump with pooling="none", or Tokens.'
            )
        firsts = np.unique(offsets[:-1] * self._width // _NUMBERS_AT_ONCE, return_index=True)[1]
        parts = []
        for first, end in itertools.pairwise([*firsts, len(offsets) - 1]):
            rows = inputs.checked(values[offsets[first] : offsets[end]], self.layer, self._width)
            bounds = (offsets[first : end + 1] - offsets[first]).astype(np.int32)
            if isinstance(self._probe, SequenceProbe):
                parts.append(self._mean(partial(self._probe.text_scores, bounds), rows))
            else:
                parts.append(self._mean(partial(self._score_ragged, bounds, int(np.diff(bounds).max())), rows))
        return np.concatenate(parts)

    @cached_property
    def _score_ragged(self) -> Callable[..., Any]:
        def score(offsets: Any, longest: int, weights: Weights, rows: Any) -> Any:
            examples = jax.numpy.arange(len(offsets) - 1)
            return self._probe.score(weights, Ragged(Dense(rows), offsets, longest), examples)

        return jax.jit(score, static_argnums=1)

    def _mean(self, forward: Callable[..., Any], rows: np.ndarray) -> np.ndarray:
        return np.sum([f.share * _call(forward, f.weights, rows - f.centre) + f.offset for f in self._fits], axis=0)


def _folded(fit: Member) -> Weights:
    """A sequence probe's weights, with the fit's centre, share and offset taken into them."""
    network = fit.weights["network"]
    scaled = {"values": network["values"] * fit.share, "bias": network["bias"] * fit.share + fit.offset}
    return network | scaled | {"mean": fit.centre + fit.weights["mean"], "inverse": fit.weights["inverse"]}


def _call(forward: Callable[..., Any], weights: Weights, rows: np.ndarray) -> np.ndarray:
    with jax.default_matmul_precision("float32"), jax.enable_x64(False):
        return np.asarray(forward(weights, rows))
