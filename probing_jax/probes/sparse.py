"""A probe that reads k features, after Gurnee et al., "Finding Neurons in a Haystack"."""

from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from operator import itemgetter
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from probing_jax.backend.linalg import top
from probing_jax.errors import InputError
from probing_jax.probes.base import Cost, Probe, Shape, Traits
from probing_jax.probes.closed_form import join_labels
from probing_jax.solvers import conjugate
from probing_jax.solvers.elastic_net import MEMORY, ElasticNets
from probing_jax.solvers.features import Dense, Features
from probing_jax.solvers.fits import Fits, Fitted, row_mask
from probing_jax.solvers.losses import known, one_hot
from probing_jax.solvers.ops import add_axis, batched
from probing_jax.solvers.preprocessing import Preprocessing, preprocess

_MAX_STEPS = 5000


@dataclass(frozen=True)
class Sparse(Probe):
    """`Logistic(C)` on the `k` features whose preprocessed class means differ most on the training rows.

    That is scikit-learn's `SelectKBest(f_classif)`. Each label has features of its own, and classes share theirs.

    Attributes:
        k: the number of features.
        C, class_weight: as in `Logistic`.

    >>> import probing_jax
    >>> probes = [probing_jax.Sparse(k=k) for k in (1, 4, 16)]  # In one sweep, they share the ranking.
    """

    kind = "sparse"
    traits = Traits(sparse=True, optimal=False)
    tasks = ("binary", "multiclass")

    k: int = 16
    _: KW_ONLY
    C: float = 1.0
    class_weight: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_count("k", 1)
        self._require_between("C", 0)
        self._require_choice("class_weight", None, "balanced")

    @property
    def shares_work(self) -> Hashable:
        return replace(self, k=1)

    def cost(self, shape: Shape) -> Cost:
        examples, width, outputs = shape
        if self.k > width:
            raise InputError(f"k (--k) is {self.k}, but the activations have only {width} features. Lower it.")
        return Cost(0, outputs * (examples * (3 * self.k + 8) + 8 * width + 6 * MEMORY * self.k))

    @classmethod
    def fit_layer(cls, probes: Sequence[Self], x: Features, fits: Fits) -> list[Fitted]:
        first = probes[0]
        sizes = sorted({probe.k for probe in probes})

        def fit_label(fit: Fits) -> Fitted:
            """With a leading axis of sizes."""
            mask = row_mask(fit.train, x.shape[0]) * known(fit.y[0])
            scale, shrink, _ = preprocessing = preprocess(x, mask, first.scaling)
            chosen = top(_separation(x, fit, mask, preprocessing), sizes[-1])
            columns = x.rowwise(lambda x, shrink: scale(x)[:, chosen] * shrink[:, None], shrink)

            def fit_size(k: Array) -> Fitted:
                read = Dense(jnp.where(jnp.arange(sizes[-1])[None] < k, columns, 0))  # A constant gets no weight.
                batch = ElasticNets(read, add_axis(fit), first.class_weight == "balanced", _MAX_STEPS, "none", 0.0)
                c = jnp.full(batch.solvable.shape, first.C, jnp.float32)
                solution = batch.solve(batch.train, c, batch.start, batch.solvable, last=True)
                found = (*conjugate.unscale(solution.point, batch.scale), solution.ended, solution.steps, c)
                w, b, ended, steps, c = (a[0, 0, 0] for a in found)
                kernel = jnp.zeros((x.shape[1], len(w)), jnp.float32).at[chosen].set(w.T)
                kernel, bias = scale.fold(kernel, b)
                return Fitted({"kernel": kernel, "bias": bias}, ended, steps, c * jnp.nan, c)

            return lax.map(fit_size, jnp.array(sizes, jnp.int32))

        def fit_labels(fit: Fits) -> Fitted:
            task = replace(fit.task, labels=1)
            each = jax.vmap(lambda y: fit_label(replace(fit, y=y[None], task=task)))(fit.y)
            return jax.vmap(join_labels, in_axes=1)(each)

        fitted = batched(fit_labels, fits)
        return [jax.tree.map(itemgetter((slice(None), sizes.index(probe.k))), fitted) for probe in probes]


def _separation(x: Features, fit: Fits, mask: Array, preprocessing: Preprocessing) -> Float[Array, " width"]:
    """The variance of each preprocessed feature between the classes of one label."""
    members = one_hot(fit.task, fit.y[0]) * mask[None]
    counts = members.sum(1, keepdims=True)
    shares = members * preprocessing.shrink[None] / jnp.maximum(counts, 1)
    offsets = x.accumulate(shares) - shares.sum(1, keepdims=True) * preprocessing.scale.mean[None]
    return (counts * jnp.square(offsets * preprocessing.scale.inverse[None])).sum(0)
