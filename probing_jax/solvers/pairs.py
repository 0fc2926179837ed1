"""The contrast pairs among one fit's training rows, and the leading direction of their differences."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from probing_jax.backend.linalg import eigh
from probing_jax.solvers.features import Features
from probing_jax.solvers.fits import Fits, row_mask
from probing_jax.solvers.preprocessing import preprocess
from probing_jax.solvers.streams import Key, derive, uniform

LANCZOS_STEPS = 40


class Leading(NamedTuple):
    direction: Float[Array, " width"]
    variance: Array
    converged: Array


class TrainingPairs(NamedTuple):
    """Attributes:
    side: 1 for the earlier member of a pair, -1 for the later, and 0 for a row that is in none.
    centred: 1 if each side is centred on its own mean, and 0 if the order of the members counts for nothing.
    inverses: one over each feature's scale: among all members, the earlier ones and the later ones.
    """

    x: Features
    partner: Int[Array, " examples"]
    side: Float[Array, " examples"]
    centred: Array
    inverses: Float[Array, "3 width"]

    @classmethod
    def of(cls, x: Features, fit: Fits, scaling: str) -> "TrainingPairs":
        """The pairs among the fit's training rows, without those in which a member is an outlier."""
        assert fit.partner is not None
        train = row_mask(fit.train, x.shape[0])
        rows = jnp.arange(x.shape[0], dtype=jnp.int32)
        partner = jnp.where(fit.partner < x.shape[0], fit.partner, rows)
        side = jnp.sign(partner - rows).astype(jnp.float32) * train * train[partner]
        preprocessing = preprocess(x, jnp.stack([side != 0, side > 0, side < 0]).astype(jnp.float32), scaling)
        ordinary = preprocessing.shrink[0] == 1
        return cls(x, partner, side * (ordinary & ordinary[partner]), jnp.float32(1), preprocessing.scale.inverse)

    @property
    def number(self) -> Array:
        return jnp.maximum(jnp.abs(self.side).sum() / 2, 1)

    def normalised(self, scores: Float[Array, "few examples"]) -> Float[Array, "few examples"]:
        """Linear scores as if the mean of all members, or of each side, had been taken from the rows."""
        side = self.side[None]
        mean, apart = ((scores * each).sum(1, keepdims=True) / (2 * self.number) for each in (jnp.abs(side), side))
        return (scores - mean - self.centred * side * apart) * jnp.abs(side)

    def inverse_spread(self) -> Float[Array, " width"]:
        """One over each feature's deviation from the mean of all members, or of its side."""
        inverse = jnp.where(self.centred > 0, self.inverses[1:], self.inverses[:1])
        deviation = jnp.hypot(*jnp.where(inverse == 0, 0, 1 / inverse)) / 2**0.5
        return jnp.where(deviation == 0, 0, 1 / deviation)

    def differences(self, directions: Float[Array, "few width"]) -> Float[Array, "few examples"]:
        """Each member less its partner, along these directions."""
        scores = self.normalised(self.x.project(directions))
        return scores - scores[:, self.partner]

    def spread(self, key: Key) -> Array:
        """About the variance of the differences in a random direction."""
        directions = jnp.sign(uniform(key, (16, self.x.shape[1]), 1.0)) * self.x.shape[1] ** -0.5
        return jnp.square(self.differences(directions)).sum(1).mean() / (2 * self.number)

    def leading(self, key: Key) -> Leading:
        """The unit direction in which the differences have the largest mean square, and that mean square.

        It is found by Lanczos's method from a start that `key` draws. Each step is two passes over the layer.
        """
        width = self.x.shape[1]

        def extend(i: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            basis, images, vector = state
            before = jnp.linalg.norm(vector)
            for _ in range(2):
                vector -= (basis @ vector) @ basis
            length = jnp.linalg.norm(vector)
            vector = jnp.where(length > 1e-6 * before, vector / length, 0)
            image = self.x.accumulate(self.differences(vector[None]))[0] / self.number
            return basis.at[i].set(vector), images.at[i].set(image), image / (jnp.abs(image).max() + 1e-37)

        none = jnp.zeros((min(width, LANCZOS_STEPS), width), jnp.float32)
        basis, images, _ = lax.fori_loop(0, len(none), extend, (none, none, uniform(derive(key, 0), (width,), 1.0)))
        values, vectors = eigh((basis @ images.T + images @ basis.T) / 2)
        direction, variance = vectors[:, -1] @ basis, values[-1]
        return Leading(direction, variance, jnp.linalg.norm(vectors[:, -1] @ images / variance - direction) < 1e-2)

    def without_sides(self, w: Float[Array, " width"], metric: Array) -> Float[Array, " width"]:
        """A direction that needs no centring by side, since a vector that is scored alone has none.

        It is `w`, plus as much of the gap between the sides as best restores the centred differences.
        """
        gap = self.x.accumulate(self.side[None])[0] / self.number * metric
        gap /= jnp.linalg.norm(gap) + 1e-37
        plain, along = self._replace(centred=jnp.float32(0)).differences(jnp.stack([w, gap]))
        excess = plain - self.differences(w[None])[0]
        return w - gap * (excess @ along) / (along @ along + 1e-37)
