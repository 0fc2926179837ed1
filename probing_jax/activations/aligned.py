"""One dataset's activations, matched to its examples."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from probing_jax.activations.arrays import StoredActivations
from probing_jax.activations.dump import Dump
from probing_jax.activations.layers import Activations
from probing_jax.activations.scratch import assembled
from probing_jax.activations.tokens import Tokens
from probing_jax.data.dataset import Rows
from probing_jax.errors import InputError


@dataclass(frozen=True, eq=False)
class Aligned:
    """Activations, and what a dump knows about the examples behind them.

    Attributes:
        x: a row for each example that is not lost.
        lost: the examples whose span or role was cut off, and that have no row.
        same_input: for each example, an id that is shared where the model read the same tokens; None if unknown.
        dump: the dump behind `x`, if there is one.
        dump_rows: which of its rows those of `x` are.
        parts: what it was joined from. `dump` is then one of theirs, and only says how they were read.
    """

    x: Activations
    lost: Rows
    same_input: Rows | None = None
    dump: Dump | None = None
    dump_rows: Rows | None = None
    parts: tuple["Aligned", ...] = ()

    @classmethod
    def of(cls, values: Any, examples: int | None = None, chosen: Rows | None = None, **layers: Any) -> "Aligned":
        """Matches any array or dump to a number of labelled examples, which may include those that a dump lost.

        Args:
            values: what `Activations` takes for one dataset.
            examples: how many there are; by default all that the dump was asked for.
            chosen: the examples to keep; by default all.
            layers: the `layers` and `numbers` of `Activations`.
        """
        if not isinstance(values, Dump):
            return cls(Activations(values, rows=chosen, **layers), np.zeros(0, int))
        about = values.metadata
        asked = np.arange(about.examples + len(about.lost))
        has_row = ~np.isin(asked, about.lost)
        labelled = asked[has_row] if examples == about.examples else asked
        wanted = labelled if chosen is None else labelled[chosen]
        dump_rows = (np.cumsum(has_row) - 1)[wanted[has_row[wanted]]]
        ids = asked.copy()
        for members in about.same_input or ():
            ids[list(members)] = members[0]
        return cls(
            x=Activations(values, rows=None if chosen is None else dump_rows, **layers),
            lost=np.flatnonzero(~has_row[wanted]),
            same_input=None if about.same_input is None else ids[wanted],
            dump=values,
            dump_rows=dump_rows,
        )

    @classmethod
    def joined(cls, parts: Sequence["Aligned"]) -> "Aligned":
        """The examples of several datasets in turn, at the same layers. They are copied to disk, as one dataset's."""
        starts = np.cumsum([0, *(len(part.kept) + len(part.lost) for part in parts)])
        lost = np.concatenate([start + part.lost for start, part in zip(starts, parts, strict=False)])
        ids = [
            start + part.same_input for start, part in zip(starts, parts, strict=False) if part.same_input is not None
        ]
        dumps = [part.dump for part in parts if part.dump is not None]
        dump = max(dumps, key=lambda each: bool(each.metadata.truncated)) if len(dumps) == len(parts) else None
        same_input = np.concatenate(ids) if len(ids) == len(parts) else None
        return cls(_concatenated([part.x for part in parts]), lost, same_input, dump, parts=tuple(parts))

    def tokens(self, row: int) -> list[str]:
        """The pieces of the text behind a row of `x`, where a dump keeps every token."""
        for part in self.parts:
            if row < part.x.examples:
                return part.tokens(row)
            row -= part.x.examples
        assert self.dump is not None and self.dump_rows is not None
        return self.dump.tokens(int(self.dump_rows[row]))

    @property
    def kept(self) -> Rows:
        """The example behind each row of `x`."""
        return np.delete(np.arange(self.x.examples + len(self.lost)), self.lost)


def _concatenated(parts: Sequence[Activations]) -> Activations:
    first, whole = parts[0], Activations.joined(parts)
    slabs = [whole.slab(*place, "none") for place in whole.places]
    is_wide = any(x.slab(*place, "none").origin.any() for x in parts for place in x.places)
    dtype: Any = ml_dtypes.bfloat16 if whole.layout.narrow else np.float64 if is_wide else np.float32
    count, step = len(slabs[0]), max(1, 2**21 // whole.width)

    def blocks() -> Iterator[tuple[int, int, np.ndarray]]:
        for place, slab in enumerate(slabs):
            for start in range(0, count, step):
                rows = np.arange(start, min(start + step, count))
                yield place, start, slab.read(rows, out=np.empty((len(rows), whole.width), dtype))

    heads = (whole.heads,) if whole.heads else ()
    values = assembled((len(whole.layers), *heads, count, whole.width), dtype, blocks(), None)
    stored = StoredActivations(values, whole.layers) if whole.offsets is None else Tokens(values, whole.offsets)
    vars(stored)["layers"] = whole.layers  # A transfer goes by the numbers that the array itself holds.
    x = Activations(stored)
    x.depth, x.reading = first.depth, first.reading
    return x


def check_alike(found: Mapping[str, Aligned]) -> None:
    """Refuses activations that one probe cannot read."""
    (first, x), *others = ((name, each.x) for name, each in found.items())
    for name, other in others:
        if (other.layers, other.width) != (x.layers, x.width):
            raise InputError(
                f"{first} has layers {list(x.layers)} of width {x.width}, but {name} has {list(other.layers)} of width "
                f"{other.width}. A transfer or a join needs the same layers of one model for every dataset."
            )
