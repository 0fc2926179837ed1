"""The toxicity paper's four layers a, b, c and d: from a patching grid, or as the paper lists them."""

from pathlib import PurePath

import numpy as np

from probing_jax.errors import InputError
from probing_jax.models.interventions import PatchResult
from probing_jax.scores.records import PatchingGrid

SLOTS = "abcd"
_TIE = 0.02  # Shares of the gap that are this close count as equal.
_ROUNDING = 1e-3  # Of a logit difference, at least.
_FALLBACK_DEPTHS = (0.1, 0.25, 0.6)

_PAPER = {
    "Qwen3-0.6B": (1, 4, 17, 27),
    "Qwen3-1.7B": (3, 6, 18, 27),
    "Qwen3-4B": (2, 9, 22, 35),
    "Qwen3-8B": (2, 9, 22, 35),
    "Qwen3-14B": (4, 10, 25, 39),
    "Qwen3-32B": (6, 26, 50, 63),
    "gemma-3-270m-it": (1, 5, 12, 17),
    "gemma-3-1b-it": (3, 10, 15, 25),
    "gemma-3-4b-it": (2, 9, 22, 33),
    "gemma-3-12b-it": (4, 10, 27, 47),
    "gemma-3-27b-it": (4, 11, 34, 61),
}


def paper_layers(model: str) -> dict[str, int]:
    for name, layers in _PAPER.items():
        if name.lower() == PurePath(model).name.lower():
            return dict(zip(SLOTS, layers, strict=True))
    raise InputError(
        f"--layers=paper knows the layers of {', '.join(_PAPER)}, but not of {model}. Use --layers=patching or a list."
    )


def choose_layers(model: str, patched: PatchResult) -> PatchingGrid:
    """Reads the layers off the share of the gap between the two prompts that each patch recovers.

    The substituted word's pattern runs from layer 0 to the last layer that recovers half as much as its best. a is the
    peak of the pattern's first half, layer 0 aside, and b the layer in its second half before the steepest fall. c is
    the first layer where the last token recovers half the gap, and d the last layer. Values tie within 2% of the gap,
    or the model's rounding if that is more, and ties go to the later layer. The four are then moved apart as far as is
    needed to make them distinct.
    """
    grid, gap = patched.logit_diff, patched.clean_logit_diff - patched.corrupted_logit_diff
    depth = len(grid)
    a, b, c = (round(share * depth) for share in _FALLBACK_DEPTHS)
    recovered = (grid - patched.corrupted_logit_diff) / gap if abs(gap) > _ROUNDING else np.zeros_like(grid)
    tie = max(_TIE, max(patched.rounding, _ROUNDING) / max(abs(gap), _ROUNDING))
    word = recovered[:, list(patched.substituted)].max(axis=1, initial=0)
    if depth > 1 and word.max() > tie:
        end = max(1, np.flatnonzero(word >= word.max() / 2)[-1])
        half = max(1, end // 2)
        a = _last_peak(word, 1, half, tie)
        b = _last_peak(-np.diff(word, append=0), min(half + 1, end), end, tie)
    if (recovered[:-1, -1] >= 0.5).any():  # The last layer always recovers all of it.
        c = int(np.argmax(recovered[:, -1] >= 0.5))
    return PatchingGrid(
        model=model,
        grid=grid,
        tokens=patched.tokens,
        clean=patched.clean_logit_diff,
        corrupted=patched.corrupted_logit_diff,
        chosen=_distinct([a, b, c, depth - 1], depth),
        warning=" ".join(patched.warnings),
    )


def _last_peak(values: np.ndarray, first: int, last: int, tie: float) -> int:
    within = values[first : last + 1]
    return int(first + np.flatnonzero(within >= within.max() - tie)[-1])


def _distinct(layers: list[int], depth: int) -> dict[str, int]:
    """Strictly rising. A model with under four layers gets the last slots only."""
    for i in (1, 2):
        layers[i] = max(layers[i], layers[i - 1] + 1)
    for i in (2, 1, 0):
        layers[i] = min(layers[i], layers[i + 1] - 1)
    return {slot: layer for slot, layer in zip(SLOTS, layers, strict=True) if 0 <= layer < depth}
