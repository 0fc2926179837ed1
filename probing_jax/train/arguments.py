"""A plan as a program's arguments, padded to a few sizes so that datasets and folds share a compilation."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from probing_jax.activations.slabs import Slab
from probing_jax.errors import InputError
from probing_jax.train.halves import halves
from probing_jax.train.outcomes import Units
from probing_jax.train.plan import Plan

_SHARES = 16  # A list of rows is as long as so many parts of all the rows.


def padded_examples(plan: Plan, on_tpu: bool) -> int:
    """Most rows of a transfer are only scored, which is cheap, so a small one takes the next power of four."""
    count = plan.targets.shape[1]
    return 4 ** math.ceil(math.log2(count) / 2) if len(plan.datasets) > 1 and count <= 4096 else rounded(count, on_tpu)


def rounded(count: int, on_tpu: bool) -> int:
    """The next of a few sizes in each doubling. A TPU has the fewest, since it is slow to compile."""
    sizes = 4 if on_tpu else 16 if count > 2048 else 8
    step = max(2 ** (count.bit_length() - 1) // sizes, 32)
    # Rows whose length is a multiple of a large power of two compete for a few lines of a processor's cache.
    odd = 16 if step > 64 and not on_tpu else 0
    return math.ceil((count - odd) / step) * step + odd


class Arguments(NamedTuple):
    """`shared` has the rows that the solvers see and their targets. `each` has a leading axis of fits."""

    shared: dict[str, np.ndarray]
    each: dict[str, np.ndarray]

    @classmethod
    def of(
        cls, plan: Plan, units: Units, sizes: Sequence[int], examples: int, on_tpu: bool, every: bool
    ) -> "Arguments":
        """For a layer that is padded to `examples`. With `every`, solvers also see the rows that no fit trains on."""
        real = sum(sizes)
        trained = plan.training_rows
        rows = np.arange(real) if every else trained
        count = examples if len(rows) == real else rounded(len(rows), on_tpu)
        pads = all(probe.traits.pads for probe in plan.probes.values())

        def lengthened(lists: np.ndarray, of: int, to: int, padding: int) -> np.ndarray:
            length = 8 * math.ceil(math.ceil(_SHARES * lists.shape[1] / of) * to / _SHARES / 8) if pads else 0
            return _padded(lists, max(length, lists.shape[1]), padding)

        position = np.append(np.searchsorted(rows, trained), count).astype(np.int32)
        each = plan.arrays | {"target": units.index, "half": halves(plan)}
        for name in ("train", "inner", "validation", "half"):
            each[name] = lengthened(position[each[name]], len(rows), count, count)
        spare = examples if every else 0  # Padding is scored too, and the first text may have thousands of tokens.
        test = np.stack([_padded(fit.test.astype(np.int32), each["test"].shape[1], spare) for fit in plan.fits])
        each["test"] = _padded(test, examples, spare) if len(sizes) > 1 else lengthened(test, real, examples, spare)
        shared = {"targets": _padded(units.targets[:, rows].swapaxes(1, 2), count, np.nan)}
        if len(rows) < real:
            shared["rows"] = _padded(rows.astype(np.int32), count, examples)
        if len(sizes) > 1:
            shared["dataset"] = np.resize(np.repeat(np.arange(len(sizes), dtype=np.int32), sizes), examples)
        if any(probe.traits.pairs for probe in plan.probes.values()):
            shared["partner"] = _partners(plan, rows, count)
        return cls(shared, each)


def centres(slab: Slab, centring: str, count: int) -> Float[np.ndarray, "datasets width"]:
    """What a program subtracts from a layer that was read less its origin: one row, or `count` for the datasets."""
    if centring == "typical":  # A median removes the offsets that would use up float32's digits.
        sample = slab.read(np.arange(0, slab.bounds[1], max(1, slab.bounds[1] // 15)), less_origin=True)
        return np.sort(sample, axis=0)[None, len(sample) // 2]
    if centring == "dataset":
        datasets = np.split(np.arange(len(slab)), slab.bounds[1:-1])
        sums = [sum(block.sum(0, dtype=float) for block in slab.blocks(rows, less_origin=True)) for rows in datasets]
        return np.resize(np.array(sums) / np.diff(slab.bounds)[:, None], (count, slab.width)).astype(np.float32)
    return (-slab.origin * (centring == "none"))[None].astype(np.float32)


def _partners(plan: Plan, rows: np.ndarray, count: int) -> np.ndarray:
    """A row without a partner among `rows` is its own."""
    pairs = plan.train.pairs if plan.datasets else None
    if pairs is None and plan.datasets and (np.unique(plan.train.groups, return_counts=True)[1] == 2).all():
        pairs = plan.train.groups
    if pairs is None:
        names = " and ".join(name for name, probe in plan.probes.items() if probe.traits.pairs)
        raise InputError(
            f"Contrast pairs are needed for {names}. Give pair_columns (--pair_columns), or groups of exactly two."
        )
    partner = np.arange(count, dtype=np.int32)
    order = np.argsort(pairs[rows], kind="stable")
    same = np.flatnonzero(np.diff(pairs[rows][order]) == 0)
    partner[order[same]], partner[order[same + 1]] = order[same + 1], order[same]
    return partner


def _padded(values: np.ndarray, length: int, padding: float) -> np.ndarray:
    widths = [(0, 0)] * (values.ndim - 1) + [(0, length - values.shape[-1])]
    return np.ascontiguousarray(np.pad(values, widths, constant_values=padding))
