"""What a program takes: memory besides its layers, and time to compile."""

from collections.abc import Sequence

from probing_jax.probes.base import Probe, Shape
from probing_jax.probes.closed_form import ClosedForm


def is_long(group: Sequence[Probe]) -> bool:
    """All but a linear head under gradient steps, which repeats two products and so repays the best code for them.

    A TPU's compiler unrolls every operation as far as its arrays allow, and a long program has hundreds.
    """
    return any(probe.traits.exact or not probe.traits.linear for probe in group)


def group_bytes(group: Sequence[Probe], shape: Shape, tpu: bool = False) -> tuple[int, int]:
    """Bytes for a layer and for each fit: what the probes declare, the layer's centred copy and the held-out rows."""
    shared, each, _ = zip(*(probe.cost(shape) for probe in group), strict=True)
    layer = (shape.examples if shape.whole else 4 * shape.block) * shape.width
    held = len(group) * shape.outputs * (shape.examples + shape.width)
    copy = 0 if group[0].centring == "own" else layer
    if isinstance(group[0], ClosedForm) and not tpu:  # Other compilers keep more stages of the standardised rows.
        copy += 5 * layer // 2
    in_place = copy and all(type(probe).apply is Probe.apply for probe in group)  # An affine map copies no rows.
    return 4 * (max(shared) + copy), 4 * (max(each) + held + layer // (16 if in_place else 4))
