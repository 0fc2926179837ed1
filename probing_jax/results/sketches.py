"""What a checkpoint keeps of the training activations, so that a saved probe can tell when new ones are unlike them."""

from collections.abc import Callable

import numpy as np

from probing_jax.activations.layers import Activations, Place
from probing_jax.probes.shift import Sketch, sampled_rows
from probing_jax.train.outcomes import LayerOutcome
from probing_jax.train.plan import Plan


def sketcher(x: Activations, plan: Plan) -> Callable[[Place, LayerOutcome], LayerOutcome]:
    """A function that adds "sketch" to each probe's outcome at a place. A control's outcomes stay as they are."""
    if not (real := plan.with_role("real")):
        return lambda _, outcome: outcome
    trained_on = np.unique(np.concatenate([plan.fits[i].train for i in real]))
    rows = trained_on[sampled_rows(plan.train.groups[trained_on])]
    groups = np.unique(plan.train.groups[rows], return_inverse=True)[1]

    def sketch(place: Place, pooling: str) -> dict[str, np.ndarray]:
        slab = x.slab(*place, pooling)
        return Sketch.of(slab.read(rows, less_origin=True) + slab.origin, place.layer, groups)._asdict()

    def with_sketches(place: Place, outcome: LayerOutcome) -> LayerOutcome:
        sketches = {pooling: sketch(place, pooling) for pooling in {probe.pooling for probe in plan.probes.values()}}
        return {name: {**each, "sketch": sketches[plan.probes[name].pooling]} for name, each in outcome.items()}

    return with_sketches
