"""Moving tokens along a direction, as a model computes them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from extract.pass_tracker import PassTracker
from extract.probe_hooks import ProbeSite

STEERED: Counter[int] = Counter()  # how many blocks of steering each model is inside, by its id


@contextmanager
def shifted(
    site: ProbeSite,
    slope: Float[np.ndarray, " inputs"],
    hidden: tuple[np.ndarray, np.ndarray] | None,
    rise: float,
    positions: str,
) -> Iterator[None]:
    """Adds the shortest vector that raises a score by `rise`, going by its gradient at each token.

    The score is `slope` times the vector, or times the ReLU units that the weight and bias in `hidden` make of it.
    """
    tracker = PassTracker()
    weights = [torch.tensor(array, dtype=torch.float32) for array in (slope, *(hidden or ()))]

    def shift(_: int, x: Tensor) -> Tensor:
        weights[:] = [each.to(x.device) for each in weights]
        gradient, *layer = weights
        with torch.autocast(x.device.type, enabled=False):
            if layer:
                is_on = x.detach()[..., site.columns].float() @ layer[0].T + layer[1] > 0
                gradient = (is_on * gradient) @ layer[0]
        step = rise * gradient / gradient.square().sum(-1, keepdim=True).clamp(min=1e-30)
        if positions != "all":
            is_prompt = torch.arange(tracker.first, tracker.length, device=x.device) < tracker.prompt
            chosen = (is_prompt == (positions == "prompt")).expand(tracker.rows, -1)
            step = step * (chosen.T if site.tokens_first else chosen).reshape(*x.shape[:-1], 1)
        moved = x.clone()
        moved[..., site.columns] += step
        return moved

    STEERED[id(site.model)] += 1
    try:
        # Before other hooks, so that a monitor of the same site sees the shift.
        with nullcontext() if positions == "all" else tracker.installed(site), site.hooked(shift, first=True):
            yield
    finally:
        STEERED[id(site.model)] -= 1
