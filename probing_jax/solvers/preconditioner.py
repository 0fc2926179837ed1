"""An approximate inverse Hessian for every logistic problem on one layer, from one eigendecomposition.

The Hessian is the sum of `curvature_i x_i x_i'` over the rows, plus the penalty. While the curvature is spread evenly,
that is a multiple of the covariance matrix, and so diagonal in its eigenvectors. Near the optimum of an almost
separable problem it sits on a few hundred rows. `sharpen` then works out the Hessian within the leading eigenvectors
from those rows, which cuts the steps by a factor of two or more. It takes as many rows as hold nearly all of the
curvature: in a first layer, where texts with one last token are almost alike, that is thousands.

The eigenvectors see held-out rows, but a preconditioner only sets the path to the optimum, and not where that is.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from probing_jax.backend.linalg import inverse_root, top, where_wanted
from probing_jax.solvers.components import principal_components
from probing_jax.solvers.features import Dense, Features
from probing_jax.solvers.lists import listed
from probing_jax.solvers.preprocessing import Preprocessing

RANK = 192  # A full eigendecomposition saves a tenth of the steps and costs more than they do.
BLOCK = 448  # `sharpen` builds a Hessian from the heaviest rows, this many at a time,
_MOST_BLOCKS, _LEFT_OUT = 8, 0.02  # until this share of the curvature is left.
SMALL = 400_000  # With no more numbers than this in all rows, that takes longer than using them all.
SAMPLE = 4096  # Rows from which the covariances are estimated.


class Spectrum(NamedTuple):
    vectors: Array  # [rank, width]
    values: Array  # [rank + 1]; the last, one, is for the bias
    floor: Array  # Stands for every eigenvalue beyond the rank.
    whitened: Features  # [examples, rank + 1]: the rows in these coordinates, with unit variance
    leverage: Array  # [examples]: their squared lengths


def spectrum(x: Features, real: Array, preprocessing: Preprocessing) -> Spectrum:
    """The leading eigenpairs of the covariance of the preprocessed rows.

    Args:
        x: the layer, [examples, width].
        real: [examples], one up to the layer's padding, and then zero.
        preprocessing: of those rows.
    """
    examples, width = x.shape
    scale, shrink = preprocessing.scale, preprocessing.shrink
    count = jnp.minimum(real.sum(), SAMPLE)
    places = jnp.arange(min(examples, SAMPLE), dtype=jnp.float32)
    rows = (places * jnp.maximum(real.sum() / SAMPLE, 1)).astype(jnp.int32)
    sample = x if examples <= SAMPLE else listed(x, rows)
    sample = sample.mapped(lambda x, share: scale(x) * share[:, None], (places < count) * shrink[rows])
    values, vectors, scores, rest = principal_components(sample, count, min(RANK, width))
    # This keeps it positive definite in float32.
    least = 1e-5 * jnp.maximum(values[-1], preprocessing.variance)
    floor = jnp.maximum(rest / jnp.maximum(width - jnp.minimum(count, RANK), 1), least)
    values = jnp.maximum(values, floor)
    if examples <= SAMPLE:
        whitened = scores.mapped(lambda z: z * lax.rsqrt(values)[None])
    else:
        kernel, bias = scale.fold(vectors.T * lax.rsqrt(values)[None], jnp.zeros_like(values))
        whitened = x.mapped(lambda x, shrink: (Dense(x).project(kernel.T).T + bias[None]) * shrink[:, None], shrink)
    whitened = whitened.mapped(lambda z: jnp.pad(z, ((0, 0), (0, 1)), constant_values=1))
    leverage = jnp.maximum(whitened.rowwise(lambda z: jnp.square(z).sum(1)), 1)
    return Spectrum(vectors, jnp.append(values, 1), floor, whitened, leverage)


def sharpen(shared: Spectrum, curvature: Array, strength: Array, wanted: Array) -> Array:
    """Inverse Hessians [problems, rank + 1, rank + 1], within the leading eigenvectors and the bias.

    Args:
        shared: the layer's spectrum.
        curvature: [problems, examples], each row's weight times p (1 - p).
        strength: [problems], of the penalty.
        wanted: [problems]; the others may get the identity.
    """
    size = len(shared.values)
    block = min(BLOCK, len(shared.leverage))
    identity = jnp.eye(size, dtype=curvature.dtype)

    def from_all_rows(curvature: Array) -> tuple[Array, Array]:
        rows = shared.whitened.take()
        return (rows.T * curvature[None]) @ rows, jnp.float32(0)

    def from_heaviest_rows(curvature: Array) -> tuple[Array, Array]:
        """The Hessian, and the mass of the rows that it leaves out."""
        mass = curvature * shared.leverage
        heaviest = top(mass, min(_MOST_BLOCKS * block, len(mass)))
        heavy, rows = (jnp.pad(a, (0, -len(a) % block)).reshape(-1, block) for a in (mass[heaviest], heaviest))
        left = mass.sum() - jnp.cumsum(heavy.sum(1))
        blocks = 1 + (left[:-1] > _LEFT_OUT * mass.sum()).sum(dtype=jnp.int32)

        def add_block(i: Array, hessian: Array) -> Array:
            weighted = shared.whitened.take(rows[i]) * jnp.sqrt(heavy[i] / shared.leverage[rows[i]])[:, None]
            return hessian + weighted.T @ weighted

        return lax.fori_loop(0, blocks, add_block, jnp.zeros_like(identity)), left[blocks - 1]

    def one(curvature: Array, strength: Array) -> Array:
        small = shared.whitened.whole and len(curvature) * size <= SMALL
        hessian, left = (from_all_rows if small else from_heaviest_rows)(curvature)
        # The other rows count as spread evenly. A trace of that stays in any case, for the Cholesky factor's sake.
        even = jnp.maximum(left, 1e-3 * curvature @ shared.leverage) / size
        penalty = (strength / shared.values).at[-1].set(0)
        root = inverse_root(hessian + identity * (even + penalty + 1e-20)[None]) * lax.rsqrt(shared.values)[None]
        return root.T @ root

    return where_wanted(one, wanted, identity, curvature, strength)


def recentre(shared: Spectrum, curvature: Array, strength: Array) -> Array:
    """A cheap first step towards `sharpen`, for many classes. Each one's curvature lies on rows around its own mean.

    Taking them as spread evenly about that mean gives the inverse in closed form, from one product for all classes.
    The arguments and the result are those of `sharpen`.
    """
    total = jnp.maximum(curvature.sum(1, keepdims=True), 1e-20)
    mean = (shared.whitened.accumulate(curvature) / total)[:, :-1]
    inverse = 1 / (total + strength[:, None] / shared.values[None, :-1])
    edge = -inverse * mean
    top = jnp.concatenate([jax.vmap(jnp.diag)(inverse), edge[:, :, None]], axis=2)
    bottom = jnp.concatenate([edge, 1 / total - (edge * mean).sum(1, keepdims=True)], axis=1)
    unwhiten = lax.rsqrt(shared.values)
    return jnp.concatenate([top, bottom[:, None]], axis=1) * jnp.outer(unwhiten, unwhiten)[None]


def precondition(
    shared: Spectrum, w: Array, b: Array, curvature: Array, strength: Array, sharp: Array, inverses: Array
) -> tuple[Array, Array]:
    """About the inverse Hessian times a gradient, in the gradient's shapes.

    The two factors on the curvature were tuned on real activations: the even model overrates it in most leading
    directions, and what `sharpen` leaves out of the others stiffens them.

    Args:
        shared: the layer's spectrum.
        w, b: the gradient, [problems, width] and [problems].
        curvature: [problems], summed over each one's rows.
        strength: [problems], of the penalty.
        sharp: whether to use `inverses`, and not the even model.
        inverses: [problems, rank + 1, rank + 1], from `sharpen` or `recentre`.
    """
    curvature = curvature[:, None] * jnp.where(sharp, 3, 0.5)
    strength = strength[:, None]
    leading = jnp.concatenate([Dense(shared.vectors).project(w), b[:, None]], axis=1)
    penalty = strength * jnp.ones_like(shared.values).at[-1].set(0)[None]
    within = lax.cond(
        sharp,
        lambda: (inverses @ leading[..., None])[..., 0],
        lambda: leading / (curvature * shared.values[None] + penalty),
    )
    beyond = 1 / (curvature * shared.floor + strength)
    return (within - beyond * leading)[:, :-1] @ shared.vectors + beyond * w, within[:, -1]
