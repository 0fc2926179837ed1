"""Could this run have seen non-linearity? A linear and a curved concept are planted in the same activations.

Both lie along the layer's leading principal components, and have the task and the prevalence of the real labels. The
linear one is a direction. The curved one is the product of two, less a linear part. That part is needed because real
activations lie on curved surfaces, on which a product can be read linearly from other directions.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import numpy as np
from jaxtyping import Float

from probing_jax.activations.layers import Activations, Place
from probing_jax.activations.sample import Sample
from probing_jax.controls.base import Control, Job, reads_one_vector
from probing_jax.scores.records import Evaluation, Run, remembered
from probing_jax.solvers.fits import Task
from probing_jax.stats.comparison import beats_chance, compare, could_copy
from probing_jax.stats.comparison_table import probe_pairs
from probing_jax.stats.phrases import METRICS, place_name
from probing_jax.support.findings import Finding
from probing_jax.train.plan import Plan

LabelArray = Float[np.ndarray, "examples labels"]
_STEPS = 100
_MOST_COMPONENTS, _MOST_NUMBERS = 512, 25_000_000


class Planted(Control):
    name = "planted"
    roles = ("planted_linear", "planted_curved")
    question = "Could this run have seen non-linearity?"
    sentences: ClassVar = {
        "blind": (
            "Finding no gain for the {probe} probe is inconclusive, since this run could not have seen non-linearity: "
            "on a curved concept planted in the same activations, it did not clearly beat both chance and the "
            "{reference} probe. More examples would help."
        )
    }

    def obstacle(self, plan: Plan) -> str | None:
        if _on_the_mean(plan).probes:
            return None
        return "needs a probe that reads each example's one or mean vector. Add logistic and mlp."

    def run(self, job: Job) -> Run:
        # They are not saved: they are quick, and rounding on another machine could change a planted label.
        plans = planted_plans(job.plan, job.x, job.best).values()
        return Run(evaluations=[e for plan in plans for e in job.scores(plan, job.x.only(*job.best), None)])

    def count_fits(self, real: Plan, places: int) -> int:
        return 2 * len(real.with_role("real")) * len(_on_the_mean(real).probes)

    def answer_each(self, run: Run, e: Evaluation) -> Iterator[str]:
        linear, curved = (run.control(e, role) for role in self.roles)
        if not (linear and curved):
            return
        for a, b in (pair for pair in probe_pairs(curved) if could_copy(curved, *pair)):
            opening = f"Yes: the {a} probe saw" if _finds_curve(curved, a, b) else f"No: the {a} probe missed"
            c = compare([curved], a, b)
            yield (
                f"{opening} a curved concept planted in {place_name(*curved.places[0])} ({METRICS[c.metric]} "
                f"{c.scores[0]:.3f} against {c.scores[1]:.3f}). The {b} probe "
                f"{'found' if beats_chance(linear, b).any() else 'missed'} a planted linear one."
            )

    def findings(self, run: Run, e: Evaluation, probe: str) -> Iterator[Finding]:
        for a, b in probe_pairs(e):
            if self.is_blind(run, e, a, b) and compare([e], a, b).verdict != "better":
                yield Finding("blind", {"probe": a, "reference": b})

    def is_blind(self, run: Run, e: Evaluation, a: str, b: str) -> bool:
        curved = run.control(e, "planted_curved")
        if curved is None or not {a, b} <= curved.probes.keys():
            return False
        return any(could_copy(curved, *order) and not _finds_curve(curved, *order) for order in ((a, b), (b, a)))


@remembered
def _finds_curve(curved: Evaluation, a: str, b: str) -> bool:
    """A linear probe can lie below chance on a planted curve, so beating it is not enough."""
    return compare([curved], a, b).verdict == "better" and bool(beats_chance(curved, a).any())


def planted_plans(plan: Plan, x: Activations, place: Place) -> dict[str, Plan]:
    """By their roles. There are none where all examples have the same vector."""
    from sklearn.utils.extmath import randomized_svd

    rows, plan = np.arange(len(plan.train)), _on_the_mean(plan)
    sample = Sample(x, place, rows)
    if not sample.values.any() or not plan.probes:
        return {}
    # Balancing more components than a tenth of the rows would leave little of the product.
    count = min(x.width, max(2, min(len(rows) // 10, _MOST_COMPONENTS, _MOST_NUMBERS // len(rows))))
    _, sizes, axes = randomized_svd(sample.values, count, n_iter=2, random_state=0)
    kept = sizes > 1e-3 * sizes[0]
    z = sample.project(rows, axes[kept].T / sizes[kept])
    z -= z.mean(0)
    z = z @ np.linalg.inv(np.linalg.cholesky((z.T @ z).astype(float) / len(z))).T.astype(np.float32)
    labels = planted_labels(z, plan.train.targets.values, plan.task, plan.seeds[0])
    return {role: plan.refitted(role, each) for role, each in labels.items()}


def planted_labels(
    z: Float[np.ndarray, "examples components"], y: LabelArray, task: Task, seed: int
) -> dict[str, LabelArray]:
    """By the names of their controls. `z` holds principal components of unit variance, the largest first."""
    rng = np.random.default_rng([seed, 5])
    leading = np.clip(z[:, : min(task.outputs + 1, 4)], -3, 3)
    bases = np.linalg.qr(rng.normal(size=(task.outputs, leading.shape[1], 2)))[0]
    a, b = (leading @ bases[..., i].T.astype(z.dtype) for i in (0, -1))
    known = ~np.isnan(y)
    shuffled = np.stack([rng.permutation(np.resize(c[k], len(c))) for c, k in zip(y.T, known.T, strict=True)], axis=1)
    ones = np.ones((len(z), 1), z.dtype)
    found = {
        "planted_linear": _following(a, ones, shuffled, task),
        "planted_curved": _following(a * b, np.c_[ones, z], shuffled, task),
    }
    return {name: np.where(known, labels, np.nan).astype(y.dtype) for name, labels in found.items()}


def _on_the_mean(plan: Plan) -> Plan:
    """With the probes that read the vectors in which the concepts are planted."""
    probes = {name: p for name, p in plan.probes.items() if reads_one_vector(p) and p.pooling == "mean"}
    return replace(plan, probes=probes)


def _following(scores: np.ndarray, z: np.ndarray, shuffled: LabelArray, task: Task) -> LabelArray:
    """Labels that follow `scores` as far as they can while each class has the mean in `z` that it has when shuffled.

    A linear probe then has only what chance gives it (Belrose et al., "LEACE"). Means that were exactly equal would
    put it below chance, since whatever a training fold showed, the held-out one would show the opposite.
    """
    scores = scores / np.maximum(scores.std(0), 1e-12)
    if task.kind == "regression":
        spread = np.maximum(shuffled.std(0), 1e-300)
        gap = (shuffled - shuffled.mean(0)) / spread - scores
        return shuffled.mean(0) + spread * (scores + z @ (z.T @ gap) / len(z))
    classes = np.eye(task.classes, dtype=z.dtype)
    wanted = (classes[shuffled[:, 0].astype(int)] if task.kind == "multiclass" else shuffled).astype(z.dtype)
    counts = wanted.sum(0)

    def decided() -> np.ndarray:
        if task.kind == "multiclass":
            return classes[scores.argmax(1)]
        bounds = [
            np.partition(each, -int(n))[-int(n)] if n else np.inf for each, n in zip(scores.T, counts, strict=True)
        ]
        return (scores >= np.array(bounds)[None]).astype(z.dtype)

    for step in range(_STEPS):  # Subgradient descent on a linear program's dual.
        scores += z @ (z.T @ (wanted - decided())) / len(z) * 2 * (1 - step / _STEPS)
    return decided().argmax(1)[:, None] if task.kind == "multiclass" else decided()
