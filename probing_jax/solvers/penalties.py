"""Choosing the penalty of logistic regressions from their training rows.

A search walks from strong penalties to weak ones, each from the last solution, on parts of the training rows. It then
refits the best on all of them, as the last turn of the same loop, which compiles the solver once.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from probing_jax.solvers import conjugate
from probing_jax.solvers.conjugate import MANY_CLASSES, Point, Problems, Solution
from probing_jax.solvers.features import Features, Scaling
from probing_jax.solvers.fits import Fits, row_mask
from probing_jax.solvers.losses import balanced_weights, known, mean_loss, one_hot
from probing_jax.solvers.ops import first, select
from probing_jax.solvers.preconditioner import spectrum
from probing_jax.solvers.preprocessing import preprocess

GRID = np.logspace(-4, 7, 23, dtype=np.float32)  # For features of unit variance.
# Places in the grid: C = 0.03, near which real activations do best; 0.1, which suits rare labels; 1; and 1,000.
_USUAL, _RARE, _ONE, _THOUSAND = 5, 6, 8, 14
_FOUND = -4.0  # An error of about 5%, below which little can be hidden.
_MEMORISED = 0.5  # The loss on the fitted rows, as a share of that on the others.
_SATURATED = 6  # With so many classes AUROC is near one, and favours a weaker penalty than accuracy does.
_QUICK = 40  # Steps.
_FEWEST_TO_CHOOSE = 10  # Examples of a class.
# A rougher solve would let the preconditioner, and so held-out rows, pick C.
_TOLERANCE, _SEARCH_TOLERANCE = 1e-4, 5e-3

Masks = Float[Array, "fits parts labels examples"]
ChosenPenalty = tuple[Solution, Array, Array]
"""The refitted solution, its C, and the loss at that C on rows that were held back.

The solution's `logits` are those of a fit at that C without the inner split.
"""


class Regressions:
    """The logistic regressions of a batch, with leading axes [fits, parts of the training rows, labels].

    Each minimises `C * sum_i weight_i loss_i + |w|^2 / 2`, as scikit-learn does.

    Args:
        x: the layer, [examples, width].
        fits: their rows and labels, with a leading axis of fits.
        balanced: whether each class has the same total weight.
        max_steps: of one solve.
        scaling: the preprocessing, which all parts of a fit share.
    """

    def __init__(self, x: Features, fits: Fits, balanced: bool, max_steps: int, scaling: str) -> None:
        self.x = x
        self.fits = fits
        self.task = fits.task
        self.y = fits.y[:, None]
        self.balanced = balanced
        self.max_steps = max_steps
        self.train = self.mask(fits.train)

        # The preconditioner's rows, which end with the last labelled one, share the passes of the fits' own.
        masks = self.train if self.task.missing else self.train[:, :, :1]
        places = jnp.arange(x.shape[0])
        real = (places <= jnp.where(known(fits.y).any((0, 1)), places, 0).max()).astype(jnp.float32)
        every = preprocess(x, jnp.concatenate([real[None], masks.reshape(-1, x.shape[0])]), scaling)
        own = jax.tree.map(lambda a: a[1:].reshape(*masks.shape[:-1], *a.shape[1:]), every)
        self.shared = spectrum(x, real, first(every))
        self.scale = Scaling(own.scale.mean[..., None, :], own.scale.inverse[..., None, :])
        self.shrink = own.shrink
        self.variance = own.variance
        self.solvable = self.has_two_classes(self.train, 1)
        self.start = conjugate.intercept_only(self.task, self.y, self.weigh(self.train, self.train), x.shape[1])

    def mask(self, rows: Array) -> Masks:
        return row_mask(rows, self.x.shape[0])[:, None, None] * known(self.y)

    def has_two_classes(self, mask: Masks, examples_each: int) -> Bool[Array, "fits parts labels"]:
        return ((one_hot(self.task, self.y) * mask[..., None, :]).sum(-1) >= examples_each).sum(-1) > 1

    def weigh(self, mask: Masks, counted: Masks) -> Masks:
        return mask * balanced_weights(self.task, self.y, counted) if self.balanced else mask

    def problems(self, mask: Masks, c: Array) -> Problems:
        count = jnp.maximum(mask.sum(-1), 1)
        return Problems(self.y, self.weigh(mask, mask) / count[..., None], self.scale, self.shrink, 1 / (c * count))

    def candidate(self, place: Array) -> Array:
        """The C at this place of the grid, in the units of the features."""
        return jnp.asarray(GRID)[place] / self.variance

    def solve(
        self, mask: Masks, c: Array, start: Point, wanted: Array, last: Array | bool, rough: float = _TOLERANCE
    ) -> Solution:
        """Fits the rows under the mask, from `start`.

        Args:
            mask: [fits, parts, labels, examples].
            c: [fits, parts, labels], the inverse of each penalty.
            start: weights [fits, parts, labels, classes, width] on the preprocessed rows, and their biases.
            wanted: [fits, parts, labels]; the others stay at their start.
            last: whether this solve gives the probe, and so must be accurate.
            rough: the tolerance of any other, in logits.
        """
        return conjugate.solve(
            self.task,
            self.x,
            self.shared,
            self.problems(mask, c),
            start,
            wanted=wanted,
            tolerance=jnp.where(last, jnp.float32(_TOLERANCE), jnp.minimum(rough, 3 * c * self.variance)),
            max_steps=self.max_steps,
            # It costs ten steps, which a stage of the search seldom wins back; with many classes, under one.
            sharpen_at=3 if self.task.classes >= MANY_CLASSES else jnp.where(last, 9, 27),
        )


class _Walk(NamedTuple):
    """What a search has seen. All but `stage` are [fits, 1, labels, ...]."""

    stage: Array
    walking: Array
    best: Array  # A place in the grid.
    point: Point  # Where the refit starts.
    losses: Float[Array, "fits 1 labels grid"]
    errors: Float[Array, "fits 1 labels grid"]


def search_halves(batch: Regressions) -> ChosenPenalty:
    """Each half of the training rows is fitted, and ranks the other half. Only every second C is solved.

    The log loss alone asks for too strong a penalty, since a few confident mistakes on a new group outweigh a better
    ranking of all others. One small split is also too noisy to tell neighbouring penalties apart.

    Args:
        batch: the regressions, whose fits must name their `half`.

    Returns:
        The solution on all training rows, its C, and the halves' log loss there, with axes [fits, 1, labels].
    """
    half = batch.mask(batch.fits.half)
    parts = jnp.concatenate([half, batch.train - half], axis=1)
    held = batch.weigh(batch.train, batch.train)
    if batch.task.classes >= MANY_CLASSES:  # They share one penalty, so half the rows are evidence enough.
        parts = half
        held *= 1 - half
    possible = batch.has_two_classes(parts, 1).all(1, keepdims=True)
    enough = possible & batch.has_two_classes(batch.train, _FEWEST_TO_CHOOSE)
    places = jnp.arange(len(GRID))

    def judge(walk: _Walk, solution: Solution) -> _Walk:
        crossed = jnp.where(half[..., None, :] > 0, solution.logits[:, -1:], solution.logits[:, :1])
        loss = mean_loss(batch.task, crossed, batch.y, held)
        stage = walk.stage
        if batch.task.classes >= _SATURATED:
            error = _top_class_error(batch, crossed, held)
        else:
            error = _ranking_error(batch, crossed, held) + 0.15 * jnp.log(loss)
        # A slight pull towards the usual C settles what the evidence leaves open.
        error += 0.012 * jnp.sqrt(jnp.square(stage.astype(jnp.float32) - _USUAL) + 4)
        better = walk.walking & jnp.where(enough, error < walk.errors.min(-1), stage <= _RARE)
        losses, errors = (
            jnp.where(walk.walking[..., None] & (places == stage), new[..., None], old)
            for new, old in ((loss, walk.losses), (error, walk.errors))
        )
        point = select(better, jax.tree.map(lambda a: a.mean(1, keepdims=True), solution.point), walk.point)
        # A loss that is merely flat proves nothing: while loud directions hide the concept, it stays flat for decades.
        flat = (loss < 1.05 * losses.min(-1)) & (stage < _THOUSAND)
        # Nor does one that has risen from fitting their noise, until the half's own rows are largely memorised. That
        # is looked into for as long as the solves are quick.
        own_loss = mean_loss(batch.task, solution.logits[:, :1], batch.y, batch.weigh(half, batch.train))
        unsettled = (own_loss > _MEMORISED * loss) & (solution.steps.max(1, keepdims=True) <= _QUICK)
        hidden = (flat | unsettled) & (errors.min(-1) > _FOUND)
        hopeful = enough & (hidden | (error < walk.errors.min(-1) - 0.03)) & (stage < len(GRID) - 1)
        walking = walk.walking & (hopeful | (stage < _RARE))
        return _Walk(stage + 2, walking, jnp.where(enough, _lowest(errors), _RARE), point, losses, errors)

    solution, walk = _walk(batch, parts, possible, _RARE, judge, _SEARCH_TOLERANCE)
    near = jnp.isfinite(walk.losses) & (jnp.abs(places - walk.best[..., None]) <= 1)
    return solution, batch.candidate(walk.best), jnp.mean(walk.losses, axis=-1, where=near)


def search_split(batch: Regressions) -> ChosenPenalty:
    """Chooses C by the log loss on the inner split. It takes and returns what `search_halves` does."""
    inner = batch.mask(batch.fits.inner)
    validation = batch.mask(batch.fits.validation)
    enough = batch.has_two_classes(validation, _FEWEST_TO_CHOOSE)
    held = batch.weigh(validation, batch.train)

    def judge(walk: _Walk, solution: Solution) -> _Walk:
        loss = mean_loss(batch.task, solution.logits, batch.y, held)
        lowest = walk.losses[..., 0]
        better = walk.walking & (~enough | (loss < 0.999 * lowest))
        new = jnp.full_like(walk.best, walk.stage), solution.point, jnp.broadcast_to(loss[..., None], walk.losses.shape)
        best, point, losses = select(better, new, (walk.best, walk.point, walk.losses))
        affordable = (walk.stage < _THOUSAND) | better | (solution.steps <= _QUICK)
        hopeful = enough & (loss < 1.1 * losses[..., 0]) & affordable & (walk.stage < len(GRID) - 1)
        return _Walk(walk.stage + 1, walk.walking & (hopeful | (walk.stage < _ONE)), best, point, losses, losses)

    solution, walk = _walk(batch, inner, batch.has_two_classes(inner, 1), _ONE, judge, _TOLERANCE)
    loss = walk.losses[..., 0]
    return solution, batch.candidate(walk.best), jnp.where(jnp.isfinite(loss), loss, jnp.nan)


def _walk(
    batch: Regressions,
    parts: Masks,
    possible: Array,
    fallback: int,
    judge: Callable[[_Walk, Solution], _Walk],
    tolerance: float,
) -> tuple[Solution, _Walk]:
    count = parts.shape[1]
    inner = batch.mask(batch.fits.inner)
    # After the search come a fit without the inner split, and the refit. Two parts have room for both at once.
    finals = jnp.concatenate([batch.train, inner], axis=1)[None] if count == 2 else jnp.stack([inner, batch.train])

    def each_part(point: Point) -> Point:
        return jax.tree.map(lambda a: a.repeat(count, axis=1), point)

    def advance(state: tuple[Array, Solution, _Walk]) -> tuple[Array, Solution, _Walk]:
        done, before, walk = state
        final = ~walk.walking.any()
        solution = batch.solve(
            jnp.where(final, finals[done], parts),
            batch.candidate(jnp.where(final, walk.best, walk.stage)),
            select(final & (done == 0), each_part(walk.point), before.point),
            jnp.where(final, batch.solvable, walk.walking).repeat(count, axis=1),
            last=final & (done == len(finals) - 1),
            rough=tolerance,
        )
        kept = solution._replace(logits=jnp.where(done == 0, solution.logits, before.logits))
        return done + final, kept, judge(walk, solution)

    start = each_part(batch.start)
    zero = jnp.zeros(parts.shape[:3], jnp.int32)
    unseen = jnp.full((*possible.shape, len(GRID)), jnp.inf, jnp.float32)
    solution = Solution(start, jnp.zeros((*start.b.shape, parts.shape[-1]), jnp.float32), zero, zero)
    walk = _Walk(jnp.int32(0), possible, zero[:, :1] + fallback, batch.start, unseen, unseen)
    _, solution, walk = lax.while_loop(lambda state: state[0] < len(finals), advance, (jnp.int32(0), solution, walk))
    return jax.tree.map(lambda a: a[:, :1], solution)._replace(logits=solution.logits[:, -1:]), walk


def _ranking_error(batch: Regressions, logits: Array, weights: Masks) -> Array:
    """The logarithm of a smooth, balanced error rate that ignores the scale of the logits, as AUROC does."""
    if batch.task.kind == "multiclass":
        logits = jax.nn.log_softmax(logits, axis=-2)
    positive = one_hot(batch.task, batch.y)[..., -logits.shape[-2] :, :]
    sides = [side * weights[..., None, :] for side in (1 - positive, positive)]
    shares = [side / jnp.maximum(side.sum(-1, keepdims=True), 1e-20) for side in sides]
    low, high = ((share * logits).sum(-1, keepdims=True) for share in shares)
    both = (shares[0] + shares[1]) / 2
    spread = jnp.sqrt((both * jnp.square(logits - low - positive * (high - low))).sum(-1, keepdims=True) + 1e-20)
    wrong = jax.nn.sigmoid(3 * (1 - 2 * positive) * (logits - (low + high) / 2) / spread)
    return 1.5 * jnp.log(jnp.mean((both * wrong).sum(-1), axis=-1, where=sides[1].sum(-1) > 0) + 1e-6)


def _top_class_error(batch: Regressions, logits: Array, weights: Masks) -> Array:
    """The log odds of a smooth rate at which another class beats the true one. It ignores the scale of the logits."""
    truth = one_hot(batch.task, batch.y) > 0
    margin = jnp.where(truth, logits, 0).sum(-2) - jnp.where(truth, -jnp.inf, logits).max(-2)
    shares = weights / jnp.maximum(weights.sum(-1, keepdims=True), 1e-20)
    spread = jnp.sqrt((shares * jnp.square(margin)).sum(-1, keepdims=True) + 1e-20)
    wrong = (shares * jax.nn.sigmoid(-8 * margin / spread)).sum(-1)
    return 1.5 * jnp.log((wrong + 1e-6) / (1 - wrong + 1e-6))


def _lowest(errors: Float[Array, "*problems grid"]) -> Array:
    """The place of the least error, or the one beside it that a parabola through its neighbours points to."""
    best = errors.argmin(-1).astype(jnp.int32)
    before, at, after = (
        jnp.take_along_axis(errors, jnp.clip(best + shift, 0, len(GRID) - 1)[..., None], axis=-1)[..., 0]
        for shift in (-2, 0, 2)
    )
    lean = jnp.round((before - after) / (before + after - 2 * at))
    return best + jnp.where(jnp.isfinite(lean) & (best > 0) & (best < len(GRID) - 1), lean, 0).astype(jnp.int32)
