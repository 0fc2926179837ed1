"""The memory planner: how a layer is held, and how many layers and fits go into one call."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from probing_jax.backend.devices import Machine
from probing_jax.errors import InputError
from probing_jax.probes.base import Probe, Shape
from probing_jax.train.costs import group_bytes, is_long

_LOOKAHEAD_BYTES = 64e6
_BLOCK_BYTES = {True: 4e6, False: 128e6}  # A CPU keeps a block in its cache. An accelerator wants few calls.
_TPU_CALL_BYTES = 128e6  # Of layers, for a long program. Passes over as many outlast its small operations.
_GPU_CALL_BYTES = 256e6  # Of layers, at least, so that a call fills the card.


class Holding(NamedTuple):
    """How each device holds its share of a layer's rows."""

    rows: int  # Padded to whole blocks.
    block: int = 0  # Rows that are widened and centred at once; zero for all.
    streamed: bool = False  # Whether they stay on the host until then.


class Chunks(NamedTuple):
    mesh: tuple[int, int, int]  # Devices along the layers, the fits and the rows.
    holding: Holding
    layers: int  # In a call, over all devices.
    fits: tuple[int, ...]  # In a call, over all devices, for each group of probes.
    workers: int  # Calls that run at once.
    resident: int  # Chunks of layers in memory: those in training and the one that is loading.
    bytes: int  # Estimated peak per device.


def plan_chunks(
    groups: Sequence[Sequence[Probe]],
    shape: Shape,
    layers: int,
    fits: int,
    machine: Machine,
    budget_gb: float | None,
    itemsize: int = 4,
) -> Chunks:
    """The first way of holding a layer that is within the budget, with the widest calls that then are.

    Without `budget_gb`, the budget is half of a device's memory, or nearly all of it if nothing fits in half.
    """
    budgets = (0.5 * machine.memory, 0.9 * machine.memory) if budget_gb is None else (budget_gb * 1e9,)
    for budget in budgets:
        for mesh, holding in _ways(shape, layers, fits, machine, budget):
            for option in _calls(groups, shape, layers, fits, machine, budget, itemsize, mesh, holding):
                if option.bytes <= budget:
                    return option

    in_blocks = replace(shape, whole=False, block=holding.block)
    largest = max(groups, key=lambda group: sum(group_bytes(group, in_blocks)))[0]
    limit = f"memory_gb (--memory_gb) is {budget_gb:g}" if budget_gb else f"a device has {machine.memory / 1e9:.3g} GB"
    remedies = ["use fewer examples (--max_examples)"]
    if shape.outputs > 100:
        remedies.append(f"use fewer than {shape.outputs:,} classes or labels")
    if getattr(largest, "hidden", 0) > 1000:
        remedies.append("lower hidden (--hidden)")
    if budget_gb:
        remedies.insert(0, "raise it")
    raise InputError(
        f"One fit of the {largest.kind} probe on a layer of {shape.examples:,} x "
        f"{shape.width:,} needs about {option.bytes / 1e9:,.3g} GB even when it is read in blocks, but {limit}. "
        f"{', or '.join(remedies).capitalize()}."
    )


def _ways(
    shape: Shape, layers: int, fits: int, machine: Machine, budget: float
) -> Iterator[tuple[tuple[int, int, int], Holding]]:
    """Quickest first. Devices that the layers leave over take fits, which need no talk, unless half would idle."""
    rows = shape.tokens or shape.examples
    across = max(d for d in range(1, min(machine.devices, layers) + 1) if machine.devices % d == 0)
    left = machine.devices // across
    most = min(_BLOCK_BYTES[bool(machine.cores)], budget / 32) / (4 * shape.width)  # Rows in a block.

    def in_blocks(devices: int, streamed: bool) -> Holding:
        count = math.ceil(rows / devices / most)
        block = 8 * math.ceil(rows / devices / count / 8)
        return Holding(block * math.ceil(rows / devices / block), block, streamed)

    if left < 2 * fits:
        yield (across, left, 1), Holding(rows)
    for devices in dict.fromkeys((left, machine.devices)):
        yield (machine.devices // devices, 1, devices), Holding(math.ceil(rows / devices))
    yield (1, 1, machine.devices), in_blocks(machine.devices, streamed=False)
    yield (across, 1, left), in_blocks(left, streamed=True)


def _calls(
    groups: Sequence[Sequence[Probe]],
    shape: Shape,
    layers: int,
    fits: int,
    machine: Machine,
    budget: float,
    itemsize: int,
    mesh: tuple[int, int, int],
    holding: Holding,
) -> Iterator[Chunks]:
    """Largest first. An accelerator gets wide calls. A CPU gets one layer a call, and a call for each core."""
    layers_each, fits_each = math.ceil(layers / mesh[0]), math.ceil(fits / mesh[1])
    layer_bytes = itemsize * (holding.block if holding.streamed else holding.rows) * shape.width
    if holding.block or mesh[2] > 1:
        shape = replace(shape, whole=False, block=holding.block or holding.rows)
    costs = [group_bytes(group, shape, machine.tpu) for group in groups]
    widened = 0 if holding.block or itemsize == 4 else 2 * layer_bytes
    widest = [1 if machine.cores and group[0].cost(shape).one_per_core else fits_each for group in groups]

    # A layer of tokens is most of what an accelerator holds, and a second would double that.
    reads_ahead = shape.whole and bool(machine.cores or not shape.tokens)

    def attempt(deep: int, workers: int, cap: int) -> Chunks:
        wide = [_even(fits_each, min(cap, most)) for most in widest]
        resident = min(workers + 1, math.ceil(layers_each / deep)) if reads_ahead else 1
        call = widened + max(shared + count * each for (shared, each), count in zip(costs, wide, strict=True))
        if machine.cores:  # A few more small layers keep the other workers busy behind one that is slow to solve.
            spare = min(_LOOKAHEAD_BYTES, budget - resident * layer_bytes - workers * call) // layer_bytes
            resident = min(resident + int(np.clip(spare, 0, 4 * (workers - 1))), layers_each)
        peak = deep * (resident * layer_bytes + workers * call)
        return Chunks(mesh, holding, deep * mesh[0], tuple(n * mesh[1] for n in wide), workers, resident, peak)

    if machine.cores:
        yield from (attempt(1, n, fits_each) for n in range(machine.cores if machine.devices == 1 else 1, 0, -1))
    else:
        deepest = 1 if holding.streamed else layers_each
        if machine.tpu and any(map(is_long, groups)):
            deepest = min(deepest, max(1, int(_TPU_CALL_BYTES // layer_bytes)))
        elif reads_ahead and not machine.tpu:  # In a few calls, so that the next layers load while these train.
            deepest = min(deepest, max(math.ceil(layers_each / 4), int(_GPU_CALL_BYTES // layer_bytes)))
        yield from (attempt(_even(layers_each, deep), 1, fits_each) for deep in range(deepest, 0, -1))
    yield from (attempt(1, 1, cap) for cap in range(fits_each - 1, 0, -1))


def _even(total: int, most: int) -> int:
    """The chunk size, up to `most`, that needs the fewest chunks and the least padding."""
    return math.ceil(total / math.ceil(total / most))
