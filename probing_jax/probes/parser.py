"""A structural probe that has been fitted, ready to parse sentences."""

import dataclasses
from functools import cached_property
from typing import Any, NoReturn

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float

from probing_jax.data.dataset import Dataset
from probing_jax.data.limits import MAX_TREE_WORDS
from probing_jax.data.trees import by_length, whole_sentences
from probing_jax.errors import InputError
from probing_jax.probes.fitted import FittedProbe, Scored
from probing_jax.probes.networks import linear
from probing_jax.solvers.ops import in_float32
from probing_jax.solvers.parsing import spanning_heads, squared_distances


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Parser(FittedProbe):
    """What `load_probe` returns for `distance` and `depth`. A mean of folds is the mean of their squared distances."""

    def decision_function(self, x: Scored) -> Float[np.ndarray, "words ..."]:
        """For the words of one sentence: their predicted distances [words, words], or their depths [words]."""
        points = self._points(x)
        return squared_distances(_one_sentence(points)) if self._is_distance else np.square(points).sum(1)

    def parse(self, x: Scored, words: Dataset | None = None) -> np.ndarray:
        """Each word's head in the minimum spanning tree, counted from 1 as in CoNLL-U; or its predicted depth.

        Distances do not say which way an edge points, so the root, whose head is 0, is just the most central word.

        Args:
            x: a vector for each word of one sentence, as [words, width] or as a dump.
            words: the Dataset that `x` was read from, if it holds several sentences. What it marks as punctuation
                then hangs from the nearest word. A sentence that lost a word to truncation gets -1.
        """
        points = self._points(x)
        if not self._is_distance:
            return np.square(points).sum(1)
        if words is None:
            return spanning_heads(squared_distances(_one_sentence(points))[None], np.zeros((1, len(points)), bool))[0]
        ids = words.word_ids
        kept = np.ones(len(words), bool)
        if len(points) < len(words) and (rows := getattr(x, "kept", None)) is not None:
            kept = np.isin(np.arange(len(words)), rows)
        if ids is None or kept.sum() != len(points):
            raise InputError(f'words must be the {len(points):,} words that x was read from, loaded with task="tree".')
        whole = whole_sentences(ids, kept)
        heads, own = np.full(len(words), -1), np.flatnonzero(whole)
        punctuation = np.zeros(len(words), bool) if words.punctuation is None else words.punctuation
        for rows in by_length(ids[own]):
            distances = squared_distances(points[np.cumsum(kept)[own[rows]] - 1])
            heads[own[rows]] = spanning_heads(distances, punctuation[own[rows]])
        return heads[kept]

    def predict(self, x: Scored) -> np.ndarray:
        """`parse`, for one sentence."""
        return self.parse(x)

    @cached_property
    def module(self) -> nnx.Module:
        """The probe as a Flax module, from one sentence's [words, width] to what `decision_function` gives."""
        return TreeGeometry(self._kernel, self._fits[0].centre, self._is_distance)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(f"The {self.name} probe reads the tree of a whole sentence. Call parse or decision_function.")

    token_scores = gradient = export = evaluate = threshold = predict_proba = _refuse
    _export = property(_refuse)  # type: ignore[assignment]

    @property
    def _is_distance(self) -> bool:
        return self._probe.traits.metric == "uuas"

    @cached_property
    def _kernel(self) -> Float[np.ndarray, "width ranks"]:
        return np.hstack([np.sqrt(fit.share[0]) * fit.weights["kernel"] for fit in self._fits])

    def _points(self, x: Scored) -> Float[np.ndarray, "words ranks"]:
        """The folds' centres differ only where no distance depends on them."""
        return (np.atleast_2d(self._ensemble.vectors(*self._select(x))) - self._fits[0].centre) @ self._kernel


class TreeGeometry(nnx.Module):
    """The squared distances between a sentence's projected words, or their squared norms."""

    def __init__(self, kernel: np.ndarray, centre: np.ndarray, is_distance: bool) -> None:
        self.project = linear(kernel, -centre @ kernel)
        self.is_distance = is_distance

    @in_float32
    def __call__(self, x: Float[Array, "words width"]) -> Float[Array, "words ..."]:
        points = self.project(jnp.asarray(x, jnp.float32))
        return jnp.square(points[:, None] - points[None] if self.is_distance else points).sum(-1)


def _one_sentence(points: np.ndarray) -> np.ndarray:
    if len(points) > MAX_TREE_WORDS:
        raise InputError(
            f"These are {len(points):,} words, and the limit for one sentence is {MAX_TREE_WORDS:,}. For several "
            "sentences, call parse with their Dataset."
        )
    return points
