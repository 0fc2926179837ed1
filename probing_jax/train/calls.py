"""The calls that one chunk of layers takes: their shapes, their arguments on the devices, and their results."""

from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from tqdm.auto import tqdm

from probing_jax.activations.layers import Activations, Layout, Place
from probing_jax.activations.slabs import Slab, aligned
from probing_jax.backend import devices
from probing_jax.backend.compiling import compiled
from probing_jax.backend.compute import Compute
from probing_jax.errors import InputError
from probing_jax.probes.base import Probe, Shape
from probing_jax.probes.contrast import ContrastProbe
from probing_jax.support.files import cache_root
from probing_jax.train.arguments import Arguments, centres, padded_examples, rounded
from probing_jax.train.chunks import Chunks, Machine, plan_chunks
from probing_jax.train.outcomes import LayerOutcome, Units, finish
from probing_jax.train.plan import Plan
from probing_jax.train.program import Arrays, Outcome, Program
from probing_jax.train.streaming import ticket_for

VECTORS = Layout()
_COPIES_OF_SCORES = 3  # As they are fitted, gathered by example, and measured.


class Running(NamedTuple):
    places: Sequence[Place]
    slabs: Sequence[Slab]
    futures: list[list[Future[Any]]]  # For each group of probes, and each chunk of fits.


def pooling_of(probe: Probe) -> str:
    return "none" if probe.traits.tokens else getattr(probe, "probe", probe).pooling


def cut_plan(
    plan: Plan, width: int, places: int, machine: Machine, compute: Compute, layout: Layout = VECTORS
) -> Chunks:
    """For probes that share a pooling."""
    _check_room_for_scores(plan, places if plan.keeps_scores else 1)
    groups = [[plan.probes[name] for name in names] for names in _work_groups(plan)]
    shape = _shape(plan, width, layout, machine.tpu)
    itemsize = 2 if _is_narrow(plan, layout) else 4
    return plan_chunks(groups, shape, places, len(plan.fits), machine, compute.memory_gb, itemsize)


def _check_room_for_scores(plan: Plan, places: int) -> None:
    """The held-out scores of all layers stay in the host's memory."""
    rows = len(plan.fits) * max(len(fit.test) for fit in plan.fits)
    needed = _COPIES_OF_SCORES * 4 * rows * plan.task.outputs * len(plan.probes) * places
    if needed > devices.host_memory():
        raise InputError(
            f"The held-out scores of {plan.task.outputs:,} classes or labels at {places:,} layers need about "
            f"{needed / 1e9:,.0f} GB, but this machine has {devices.host_memory() / 1e9:.3g} GB. Use fewer layers "
            "(--layers), examples (--max_examples) or classes."
        )


def _shape(plan: Plan, width: int, layout: Layout, on_tpu: bool) -> Shape:
    examples = padded_examples(plan, on_tpu)
    if layout.offsets is None or not any(probe.traits.tokens for probe in plan.probes.values()):
        longest = getattr(plan.task, "longest", 0)
        return Shape(examples, width, plan.task.outputs, longest=longest, classes=plan.task.classes)
    tokens, longest = (rounded(int(count), on_tpu) for count in (layout.offsets[-1], np.diff(layout.offsets).max()))
    return Shape(examples, width, plan.task.outputs, tokens=tokens, longest=longest)


def _is_narrow(plan: Plan, layout: Layout) -> bool:
    """A mean of tokens has more digits than they do."""
    return layout.narrow and (layout.offsets is None or "mean" not in map(pooling_of, plan.probes.values()))


def _told_sides(probe: Probe, plan: Plan) -> Probe:
    """A dataset may know whether its pairs have sides, which a contrast probe must not learn from the labels."""
    if isinstance(probe, ContrastProbe) and probe.sides is None and plan.datasets:
        return replace(probe, sides=plan.train.sides)
    return probe


def _work_groups(plan: Plan) -> list[list[str]]:
    """The names of the probes that are fitted in one call."""
    groups: dict[Hashable, list[str]] = {}
    for name, probe in plan.probes.items():
        groups.setdefault(probe.shares_work, []).append(name)
    return list(groups.values())


class Calls:
    """For probes that share a pooling. Short chunks are padded with repeats, so that shapes never change."""

    def __init__(
        self, plan: Plan, sizes: Sequence[int], width: int, places: int, compute: Compute, layout: Layout = VECTORS
    ) -> None:
        self.plan = plan
        self.compute = compute
        self.groups = _work_groups(plan)
        self.units = Units.of(plan)

        machine = devices.agreed(devices.this_machine())
        self.chunks = cut_plan(plan, width, places, machine, compute, layout)
        self.mesh = devices.make_mesh(self.chunks.mesh)
        self.shape = self.chunks.layers, self.chunks.holding.rows * self.chunks.mesh[2], width
        self.dtype = jnp.bfloat16 if _is_narrow(plan, layout) else np.float32

        precision = devices.product_precision(compute.precision)
        shape = _shape(plan, width, layout, machine.tpu)
        probes = [tuple(_told_sides(plan.probes[name], plan) for name in names) for names in self.groups]
        self.programs = [Program(each, plan.task, precision, self.chunks.holding, shape.longest) for each in probes]

        examples = shape.examples if shape.tokens else self.shape[1]
        self.shared, self.each = Arguments.of(plan, self.units, sizes, examples, machine.tpu, every=bool(shape.tokens))
        if shape.tokens and layout.offsets is not None:
            self.shared["offsets"] = np.pad(layout.offsets, (0, examples - sum(sizes)), "edge").astype(np.int32)
        self._centrings = ["own" if shape.tokens else each[0].centring for each in probes]
        self._datasets = 1 if len(sizes) == 1 else len(sizes) + -len(sizes) % 4

    def shapes(self, group: int) -> tuple[Arrays, Arrays, Arrays]:
        """The arguments of a group's program, without their values."""

        def like(shape: Sequence[int], dtype: Any, *axes: str) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self.mesh, PartitionSpec(*axes)))

        count, _, width = self.shape
        fits = self.chunks.fits[group]
        streamed = self.chunks.holding.streamed
        several = self._centrings[group] == "dataset"
        layers = {
            "x": like([count], np.int32, "layers") if streamed else like(self.shape, self.dtype, "layers", "rows"),
            "centres": like([count, self._datasets if several else 1, width], np.float32, "layers"),
            "number": like([count], np.uint32, "layers"),
        }
        return (
            layers,
            {name: like(a.shape, a.dtype) for name, a in self.shared.items()},
            {name: like((fits, *a.shape[1:]), a.dtype, "fits") for name, a in self.each.items()},
        )

    def compile(self, group: int) -> Any:
        folder = cache_root(self.compute.cache_dir) / "compiled"
        program = self.programs[group]
        # A user's function may compute something else than when it was last compiled, which only its identity shows.
        identities = tuple(probe.identity(self.shape[2], program.task) for probe in program.probes)
        return compiled(program, identities, self.mesh, self.shapes(group), folder)

    def submit(
        self, x: Activations, places: Sequence[Place], programs: list[Future[Any]], pool: Executor, bar: tqdm
    ) -> Running:
        pooling = pooling_of(self.programs[0].probes[0])
        slabs = [x.slab(*place, pooling) for place in places]
        padded = np.resize(np.arange(len(places)), self.chunks.layers)

        def read(layers: range, rows: range | None = None, _: range | None = None) -> np.ndarray:
            if rows is None:
                return np.array([ticket_for(slabs[i]) for i in padded[layers]], np.int32)
            out = aligned((len(layers), len(rows), x.width), self.dtype)
            for i, part in zip(padded[layers], out, strict=True):
                slabs[i].read(np.arange(rows.start, rows.stop), less_origin=True, out=part)
            return out

        def centred(group: int) -> jax.Array:
            how = self._centrings[group]
            like = self._shapes[group][0]["centres"]
            return devices.place(
                like, lambda layers, rows, _: np.stack([centres(slabs[i], how, len(rows)) for i in padded[layers]])
            )

        likes = self._shapes[0][0]
        shared, cuts = self._placed
        # A head's number is part of its random stream.
        numbers = np.array([layer if head is None else layer + ((head + 1) << 16) for layer, head in places], np.uint32)
        chunk = devices.place_all({"number": likes["number"]}, {"number": numbers[padded]})
        chunk["x"] = devices.place(likes["x"], read)
        chunks = [chunk | {"centres": centred(group)} for group in range(len(self.groups))]

        def call(group: int, fits: int, each: Arrays) -> list[Outcome]:
            outcomes = devices.fetch(programs[group].result()(chunks[group], shared, each))
            bar.update(len(slabs) * fits * len(outcomes))
            return outcomes

        return Running(
            places, slabs, [[pool.submit(call, group, *part) for part in cut] for group, cut in enumerate(cuts)]
        )

    def collect(self, running: Running) -> Iterator[tuple[Place, LayerOutcome]]:
        results = [[future.result() for future in group] for group in running.futures]
        plan = self.plan
        count = len(plan.fits)
        for i, (place, slab) in enumerate(zip(running.places, running.slabs, strict=True)):
            outcomes: LayerOutcome = {}
            for names, parts in zip(self.groups, results, strict=True):
                joined = jax.tree.map(lambda *arrays, i=i: np.concatenate([a[i] for a in arrays])[:count], *parts)
                outcomes.update(zip(names, joined, strict=True))
            yield (
                place,
                {name: finish(plan, p, outcomes[name], self.units, slab.origin) for name, p in plan.probes.items()},
            )

    @cached_property
    def _shapes(self) -> list[tuple[Arrays, Arrays, Arrays]]:
        return [self.shapes(group) for group in range(len(self.groups))]

    @cached_property
    def _placed(self) -> tuple[Arrays, list[list[tuple[int, Arrays]]]]:
        """What all layers share, and for each group its chunks of fits, each with the number that are not padding."""
        count = len(self.plan.fits)

        def cut(group: int, start: int, size: int) -> tuple[int, Arrays]:
            chosen = np.minimum(np.arange(start, start + size), count - 1)
            each = {name: values[chosen] for name, values in self.each.items()}
            return min(size, count - start), devices.place_all(self._shapes[group][2], each)

        cuts = [[cut(i, start, size) for start in range(0, count, size)] for i, size in enumerate(self.chunks.fits)]
        return devices.place_all(self._shapes[0][1], self.shared), cuts
