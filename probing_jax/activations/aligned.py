"""One dataset's activations, matched to its examples."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from probing_jax.activations.dump import Dump
from probing_jax.activations.layers import Activations
from probing_jax.data.dataset import Rows


@dataclass(frozen=True, eq=False)
class Aligned:
    """Activations, and what a dump knows about the examples behind them.

    Attributes:
        x: a row for each example that is not lost.
        lost: the examples whose span or role was cut off, and that have no row.
        same_input: for each example, an id that is shared where the model read the same tokens; None if unknown.
        dump: the dump behind `x`, if there is one.
        dump_rows: which of its rows those of `x` are.
    """

    x: Activations
    lost: Rows
    same_input: Rows | None = None
    dump: Dump | None = None
    dump_rows: Rows | None = None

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

    def tokens(self, row: int) -> list[str]:
        """The pieces of the text behind a row of `x`, where a dump keeps every token."""
        assert self.dump is not None and self.dump_rows is not None
        return self.dump.tokens(int(self.dump_rows[row]))

    @property
    def kept(self) -> Rows:
        """The example behind each row of `x`."""
        return np.delete(np.arange(self.x.examples + len(self.lost)), self.lost)
