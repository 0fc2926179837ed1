"""A probe that has been fitted, ready to score raw activations."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from flax import nnx
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from scipy.special import expit, log_softmax, softmax

from probing_jax.activations.dump import Dump
from probing_jax.activations.tokens import Tokens
from probing_jax.data.dataset import Dataset
from probing_jax.errors import InputError
from probing_jax.models.export import SEQUENCES, Export, contrasts
from probing_jax.models.sources import ModelSource, TokenizerSource
from probing_jax.probes import evaluation, exporting, inputs
from probing_jax.probes.base import Probe
from probing_jax.probes.ensemble import Ensemble
from probing_jax.probes.flax_module import OnSeveralLayers, as_module
from probing_jax.probes.held_out import HeldOut
from probing_jax.probes.members import Member
from probing_jax.probes.shift import Shift, Sketch
from probing_jax.probes.thresholds import threshold_at
from probing_jax.support.files import StrPath
from probing_jax.support.progress import warn

_ROUNDING = 1e-3  # Of scores, as a share of their spread.
Scored = ArrayLike | Dump | Tokens
Threshold = float | Float[np.ndarray, " labels"]


def _nothing_held_out() -> HeldOut:
    raise InputError("This probe has no held-out scores. Give it new negatives, or load it from a sweep's folder.")


@dataclass(frozen=True, eq=False, repr=False)
class FittedProbe:
    """What `load_probe` returns. It takes raw activations; the built-in kinds score them with NumPy, in float64.

    Of a dump, `Tokens` or what `load_activations` gives, it takes its own `layer` and `head`. Where those keep every
    token, a probe of single vectors pools them as it was fitted, or by their mean if it was fitted on a plain array. A
    probe of several `layers` has a name as its `layer`, and takes [layers, examples, width]: all blocks, or its own.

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
    layer: int | str
    task: str
    label_names: tuple[str, ...]
    classes: tuple[Any, ...]
    has_probabilities: bool
    _probe: Probe
    _fits: Sequence[Member]
    _reading: Mapping[str, Any] | None = None  # Of the dump that it was fitted on.
    _: KW_ONLY
    head: int | None = None
    _held_out: Callable[[], HeldOut] = _nothing_held_out
    _depth: int | None = None  # Of that dump's model, or of the array.
    _is_refit: bool = False
    _sketch: Sketch | None = None
    _several: tuple[int, ...] = ()  # The blocks, if it reads several. Its fits then take their vectors side by side.
    _opened: Export | None = None  # The file that it came from.

    def __repr__(self) -> str:
        head = "" if self.head is None else f", head={self.head}"
        return f"FittedProbe({self.name!r}, layer={self.layer!r}{head}, task={self.task!r})"

    @property
    def layers(self) -> tuple[int, ...]:
        """The blocks that it reads."""
        return self._several or (int(self.layer),)

    @property
    def features(self) -> Int[np.ndarray, " features"]:
        """The indices of the activations that it reads, rising. A mean of folds reads what any of them does."""
        return (
            np.flatnonzero(dense[0][0].any(1)) if (dense := self._ensemble.dense) else np.arange(self._ensemble.width)
        )

    @cached_property
    def module(self) -> nnx.Module:
        """The probe as a Flax module, from raw activations [batch, width] to what `decision_function` gives.

        It computes in float32, and works under `nnx.jit` and `grad`. That of a probe that reads tokens also takes
        [batch, tokens, width], with a mask [batch, tokens] that is True on the real tokens, which come first. That of
        several layers takes a further first axis of them.
        """
        module = as_module(self._probe, self._fits, self._has_axis)
        return OnSeveralLayers(module) if self._several else module

    def decision_function(self, x: Scored) -> Float[np.ndarray, "examples ..."]:
        """Logits, or predictions for regression. There is an axis of labels or classes only if there are several."""
        logits = self._ensemble.score(*self._select(x))
        return logits if self._has_axis else logits[..., 0]

    def token_scores(self, x: ArrayLike) -> Float[np.ndarray, "tokens outputs"]:
        """What each token of one text, [tokens, width], says. This is what shades it in a report."""
        rows = np.atleast_2d(self._ensemble.vectors(self._select(x)[0] if self._several else x, None))
        if self._probe.traits.tokens:
            return self._ensemble.mean(self._probe.token_scores, rows)
        return self._ensemble.score_rows(rows)

    def threshold(
        self,
        fpr: float = 0.01,
        negatives: Scored | None = None,
        *,
        confidence: float | None = None,
        groups: ArrayLike | None = None,
        running: bool = False,
        tokens: Dump | Tokens | None = None,
    ) -> Threshold:
        """The logit that at most this share of negatives exceeds; one for each label where there are several.

        It is read off the run's held-out scores, which come from each fold's own probe. So it is exact for a probe
        loaded with `fold=`, and tends to err on the safe side for their mean, which scatters less. Too few negatives
        are refused, with the number that it takes.

        Args:
            fpr: The false-positive rate.
            negatives: The activations of negatives that it was not fitted on, in place of the held-out ones.
            confidence: Keeps the true rate below `fpr` with this probability, and not only on average.
            groups: An id for each of `negatives` that those of one prompt or source share. The run knows its own.
            running: The threshold is for the highest score that a text has at any of its tokens, as stopping it needs.
            tokens: For `running` without `negatives`: the run's own examples again, read with pooling="none".
        """
        if self.task not in ("binary", "multilabel"):
            raise InputError(f"A false-positive rate needs yes/no labels, but this probe's task is {self.task}.")
        if (tokens is not None) != bool(running and negatives is None) or (negatives is None and groups is not None):
            raise InputError(
                'running=True needs every token (pooling="none"): of the run\'s own examples as tokens=, or of new '
                "negatives as negatives=. Nothing else takes tokens=, and groups= is for new negatives."
            )
        if negatives is not None:
            values, offsets = self._select(negatives)
            score = self._ensemble.highest if running else self._ensemble.score
            scores = np.atleast_2d(score(values, offsets))
            labels, ids = np.zeros_like(scores), inputs.group_ids(groups, negatives, len(scores))
        else:
            held = self._held_out()
            scores = held.scores if tokens is None else held.highest(tokens, *self._select(tokens))
            labels, ids = held.labels, held.groups
            if self._is_refit:
                warnings.warn(
                    "The held-out scores are those of the folds' probes, and this one was refitted on all rows, so its "
                    "scale and false-positive rate can differ. Give threshold new negatives, or load_probe a fold.",
                    stacklevel=2,
                )
        found = np.empty(len(self.label_names))
        for i, name in enumerate(self.label_names):
            own, what = labels[:, i] == 0, f"{'held out' if negatives is None else 'given'} for {name}"
            found[i] = threshold_at(scores[own, i], fpr, what, confidence, ids[own])
            if running:  # Texts that begin alike can share their highest score, and rounding must not lift them all.
                found[i] += _ROUNDING * (np.nanstd(scores[own, i]) + abs(found[i]))
        return found if self._has_axis else float(found[0])

    def evaluate(
        self,
        x: Scored,
        labels: Dataset | ArrayLike | None = None,
        threshold: Threshold | None = None,
        *,
        groups: ArrayLike | None = None,
    ) -> pd.DataFrame:
        """How the probe does on new examples, and whether they are like those that it was trained on.

        Args:
            x: Their activations.
            labels: [examples] or [examples, labels], written as the probe's own; or a Dataset, which has groups too.
            threshold: Of an alarm; by default the one that it was exported with, or else a logit of zero.
            groups: An id that examples of one prompt or source share.

        Returns:
            A row for each label or class: `auroc`, `fpr` and `recall` with 95% intervals (`fpr_low`, `fpr_high`), and
            `alarm_rate`; or `r2` and `mae` for regression. `outside` is the share of examples that lie further from
            the training set than 95% of its own do, and `shift` whether that is significant. Shift is warned of.
        """
        values, offsets = self._select(x)
        scores = np.atleast_2d(self._ensemble.score(values, offsets))
        if not len(scores):
            raise InputError("There are no examples to evaluate the probe on.")
        if isinstance(labels, Dataset):
            groups = labels.groups if groups is None else groups
            labels = labels if labels.label_names else None
        ids = inputs.group_ids(groups, x, len(scores))
        y = np.full((len(scores), len(self.label_names)), np.nan)
        if labels is not None:
            y = evaluation.label_matrix(labels, self.task, self.label_names, self.classes)
            y = inputs.of_kept(y, x, len(scores), "labels")
        if threshold is not None and self.task not in ("binary", "multilabel"):
            raise InputError(f"A threshold needs yes/no labels, but this probe's task is {self.task}.")
        given = self._described.checked_threshold(self._described.threshold if threshold is None else threshold)
        if self.task == "multiclass" and self.has_probabilities:
            scores = log_softmax(np.nan_to_num(scores, nan=-np.inf), axis=1)
        thresholds = np.broadcast_to(given or 0.0, scores.shape[1])
        table = pd.DataFrame(evaluation.measures(scores, y, ids, self.task, thresholds))
        table.insert(0, "label", self.label_names * (len(table) // len(self.label_names)))
        if self.task == "multiclass":
            table.insert(1, "class", self.classes)
        outside, is_shifted = self._shift(values, offsets, ids) or (np.nan, None)
        return table.assign(outside=outside, shift=pd.array([is_shifted] * len(table), "boolean"))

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
        """Of each logit with respect to the activations. It is the same at every example for a linear probe.

        Several layers stand side by side along the last axis.
        """
        if self._probe.traits.tokens:
            raise InputError(f"The {self.name} probe reads whole texts, and has no gradient at a single vector.")
        return self._ensemble.gradient(self._ensemble.vectors(*self._select(x)))

    def export(
        self,
        path: StrPath,
        threshold: Threshold | None = None,
        *,
        running_threshold: Threshold | None = None,
        model: "ModelSource | None" = None,
        tokenizer: TokenizerSource = None,
        **options: Any,
    ) -> None:
        """Writes a new safetensors file with all that serving needs, for `extract.load_monitor` or `load_probe`.

        The tensors of a linear probe are the state dict of `nn.Linear`, and an MLP's that of `nn.Sequential(Linear,
        ReLU, Linear)`. The metadata says what to read and how to pool it, and has a self-test: one input and its score.

        Args:
            path: The file.
            threshold, running_threshold: Those of an alarm and of stopping a generation.
            model: What the self-test is recorded on. By default the model that the probe was fitted on is loaded by
                its name, in a child process. A probe that was fitted on an array names none.
            tokenizer, **options: As in `extract.activations`, such as `blocks` or `trust_remote_code`.
        """
        if (export := self._described).own:
            raise InputError(
                f"The {self.name} probe has no PyTorch form. Keep the run's folder for load_probe, which also needs "
                "the builder of a network of your own."
            )
        if (file := Path(path).expanduser()).exists():
            raise InputError(f"{file} already exists, and would be overwritten. Give a new name.")
        given = {"threshold": threshold, "running_threshold": running_threshold}
        fields = {name: export.checked_threshold(value) for name, value in given.items() if value is not None}
        record = partial(exporting.self_test, export, self._ensemble, self._has_axis, model, tokenizer, options)
        if model is not None:
            fields |= record()
        elif self._reading and export.can_be_hooked and not export.self_test:
            try:
                fields |= record()
            except InputError as error:
                warn(f"{file} gets no self-test: {error} To record one, give export the loaded model as model=.")
        sketch = None if self._sketch is None else exporting.written_sketch(self._sketch)
        replace(export, **fields, spreads=self._spreads, sketch=sketch).write(file)

    @classmethod
    def _from_export(cls, export: Export) -> Self:
        probe, fits = exporting.as_fits(export)
        layer = int(export.layer) if export.layer.isdigit() else export.layer
        names = tuple(export.label_names), tuple(export.classes)
        return cls(
            *(export.probe, layer, export.task, *names, export.has_probabilities, probe, fits, export.reading),
            head=export.head,
            _depth=export.depth,
            _sketch=Sketch(**{name: np.array(each) for name, each in export.sketch.items()}) if export.sketch else None,
            _several=() if isinstance(layer, int) else tuple(export.layers),
            _opened=export,
        )

    @cached_property
    def _described(self) -> Export:
        """Without what only a file needs."""
        if self._opened:
            return self._opened
        network, tensors = exporting.as_tensors(self._probe, self._fits, self._ensemble.dense)
        return Export(
            tensors=tensors,
            probe=self.name,
            task=self.task,
            network=network,
            layer=str(self.layer),
            layers=self.layers,
            width=self._ensemble.width // len(self.layers),
            label_names=self.label_names,
            classes=self.classes,
            has_probabilities=self.has_probabilities,
            head=self.head,
            depth=self._depth,
            pooling=self._pooling,
            reading=self._reading or {},
            revision=exporting.commit_of(self._reading or {}),
            own=None if tensors else self._ensemble.score_rows,
        )

    @property
    def _export(self) -> Export:
        """What a monitor runs."""
        if self._probe.traits.tokens and self._described.network not in SEQUENCES:
            raise InputError(
                f"The {self.name} probe is a network of your own over whole texts, which cannot follow a growing one. "
                'Use a built-in probe, or score the text afterwards, with extract.activations(..., pooling="none").'
            )
        return self._described

    @cached_property
    def _spreads(self) -> Sequence[float] | None:
        """The standard deviation of each output's held-out scores."""
        with suppress(InputError):
            scores = pd.DataFrame(self._held_out().scores)
            weights = contrasts(self.task, scores.shape[1])
            return (scores @ weights if self.task == "multiclass" else scores).std(ddof=0).fillna(0).tolist()
        return self._described.spreads

    def _shift(self, values: Any, offsets: np.ndarray | None, groups: np.ndarray) -> Shift | None:
        vectors = self._ensemble.vectors(values, offsets).reshape(len(groups), len(self.layers), -1)
        if (found := self._sketch and self._sketch.judge(vectors, self.layers, groups)) is None:
            why = "it was trained on too few groups" if self._sketch else "it was saved without training statistics"
            warn(f"The {self.name} probe cannot judge shift, since {why}. Fit it again for that.")
        elif found.is_shifted:
            warn(
                f"These activations are unlike those that the {self.name} probe of layer {self.layer} was trained on: "
                f"{found.outside:.0%} lie outside them, where 5% would. Its scores and thresholds may not hold. Label "
                "some of these examples, and set the threshold on them or fit the probe again."
            )
        return found

    @cached_property
    def _ensemble(self) -> Ensemble:
        return Ensemble(self.name, self.layer, self._probe, self._fits, self._pooling)

    @property
    def _has_axis(self) -> bool:
        return len(self._fits[0].share) > 1 or self.task == "multilabel"

    @property
    def _pooling(self) -> str:
        if self._reading and self._reading["pooling"] != "none":
            return self._reading["pooling"]
        return "none" if self._probe.traits.tokens else self._probe.pooling

    def _select(self, x: Scored) -> tuple[Any, np.ndarray | None]:
        if isinstance(x, Dump) and self._reading:
            inputs.warn_of_other_reading(x, self._reading, self._pooling)
        is_reordered = len(self._several) == self._depth and list(self._several) != sorted(self._several)
        if is_reordered and self._reading and not hasattr(x, "layers"):
            raise InputError(
                f"This probe was fitted on a dump of all layers in the order {list(self._several)}, and an array does "
                "not say whether it has that order. Give it a dump."
            )
        if self._several:
            return inputs.side_by_side(x, self._several, self._depth)
        return inputs.own_rows(x, self.layers[0], self.head, self._depth)
