"""Scoring with the sum of a probe's fits. The built-in kinds need only NumPy, and so start no device."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from probing_jax.errors import InputError
from probing_jax.probes import inputs, sequence
from probing_jax.probes.base import Layers, Probe
from probing_jax.probes.members import Member, merged_layers, run_layers
from probing_jax.solvers.features import Dense
from probing_jax.solvers.fits import Weights
from probing_jax.solvers.ragged import Ragged

_NUMBERS_AT_ONCE = 2**25  # Of the tokens that a sequence probe scores.


@dataclass(frozen=True, eq=False)
class Ensemble:
    """Its methods take a row for each example; or a row for each token, and their `offsets`.

    `name` and `layer` are what messages call it.
    """

    name: str
    layer: int | str
    probe: Probe
    fits: Sequence[Member]
    pooling: str

    @cached_property
    def dense(self) -> Layers | None:
        """The whole probe as one stack of layers on raw activations, if it is one."""
        return merged_layers(self.probe, self.fits)

    @property
    def width(self) -> int:
        return len(self.fits[0].centre)

    def gradient(self, values: np.ndarray) -> Float[np.ndarray, "examples outputs width"]:
        if self.dense:
            (kernel, bias), *rest = self.dense
            if not rest:
                return np.broadcast_to(kernel.T, (*values.shape[:-1], *kernel.T.shape))
            return ((values @ kernel + bias > 0)[..., None, :] * rest[0][0].T) @ kernel.T
        jacobian = jax.vmap(jax.jacrev(lambda weights, row: self.probe.apply(weights, row[None])[0], 1), (None, 0))
        rows = np.atleast_2d(values)
        total = sum(f.share[:, None] * _call(jacobian, f.weights, rows - f.centre) for f in self.fits)
        return np.reshape(total, (*values.shape[:-1], -1, values.shape[-1]))

    def highest(self, values: Any, offsets: np.ndarray | None) -> np.ndarray:
        """Each text's highest score at any of its tokens, [examples, outputs]."""
        return np.array([scores.max(0) for scores in self.running(values, offsets)])

    def running(self, values: Any, offsets: np.ndarray | None, examples: Any = None) -> Iterator[np.ndarray]:
        """For each text, the score of what it has so far at each token, [tokens, outputs]."""
        if self.probe.traits.tokens and not isinstance(self.probe, sequence.SequenceProbe):
            raise InputError(f"The {self.name} probe is a network of your own, which cannot follow a growing text.")
        bounds = inputs.offsets_of(offsets)
        for i in range(len(bounds) - 1) if examples is None else examples:
            rows = inputs.checked(values[bounds[i] : bounds[i + 1]], self.layer, self.width)
            if isinstance(self.probe, sequence.SequenceProbe):
                yield self.mean(self.probe.prefix_scores, rows)
            else:
                yield self.score_rows(inputs.pooled_prefixes(rows, self.pooling))

    def vectors(self, values: Any, offsets: np.ndarray | None) -> np.ndarray:
        """One for each example. That of a sequence probe is the mean of its tokens."""
        if offsets is not None:
            values = inputs.pooled(values, offsets, "mean" if self.pooling == "none" else self.pooling)
        return inputs.checked(values, self.layer, self.width)

    def score(self, values: Any, offsets: np.ndarray | None) -> Float[np.ndarray, "examples outputs"]:
        if self.probe.traits.tokens:
            return self._score_texts(values, offsets)
        vectors = self.vectors(values, offsets)
        logits = self.score_rows(np.atleast_2d(vectors))
        return logits[0] if vectors.ndim == 1 else logits

    def score_rows(self, rows: np.ndarray) -> np.ndarray:
        if not self.dense:
            return self.mean(self.probe.apply, rows)
        if len(self.dense) == 1:
            return run_layers(self.dense, rows)
        # A fit at a time, since all their hidden units together may not fit in memory.
        return self.mean(lambda weights, x: run_layers(self.probe.as_layers(weights) or [], x), rows)

    def _score_texts(self, values: Any, offsets: np.ndarray | None) -> np.ndarray:
        if offsets is None:
            raise InputError(
                f'The {self.name} probe reads every token of a text. Give it a dump with pooling="none", or Tokens.'
            )
        firsts = np.unique(offsets[:-1] * self.width // _NUMBERS_AT_ONCE, return_index=True)[1]
        parts = []
        for first, end in itertools.pairwise([*firsts, len(offsets) - 1]):
            rows = inputs.checked(values[offsets[first] : offsets[end]], self.layer, self.width)
            bounds = (offsets[first : end + 1] - offsets[first]).astype(np.int32)
            if isinstance(self.probe, sequence.SequenceProbe):
                parts.append(self.mean(partial(self.probe.text_scores, bounds), rows))
            else:
                parts.append(self.mean(partial(self._score_ragged, bounds, int(np.diff(bounds).max())), rows))
        return np.concatenate(parts)

    @cached_property
    def _score_ragged(self) -> Callable[..., Any]:
        def score(offsets: Any, longest: int, weights: Weights, rows: Any) -> Any:
            examples = jax.numpy.arange(len(offsets) - 1)
            return self.probe.score(weights, Ragged(Dense(rows), offsets, longest), examples)

        return jax.jit(score, static_argnums=1)

    def mean(self, forward: Callable[..., Any], rows: np.ndarray) -> np.ndarray:
        return np.sum([f.share * _call(forward, f.weights, rows - f.centre) + f.offset for f in self.fits], axis=0)


def _call(forward: Callable[..., Any], weights: Weights, rows: np.ndarray) -> np.ndarray:
    with jax.default_matmul_precision("float32"), jax.enable_x64(False):
        return np.asarray(forward(weights, rows))
