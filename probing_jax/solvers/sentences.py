"""The sentences of a layer of words, and their trees, on the device.

A tree is given as each word's offset to its head, which is zero for the root. That needs no ids: a sentence is a run of
words with one root. So it survives when a program leaves rows out, as long as it keeps sentences whole.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from probing_jax.solvers.features import Dense
from probing_jax.solvers.fits import Task
from probing_jax.solvers.parsing import WORD_SCORES
from probing_jax.solvers.ragged import Ragged


@dataclass(frozen=True)
class TreeTask(Task):
    longest: int = 0  # No sentence that is trained on has more words.

    @classmethod
    def of(cls, ids: Int[np.ndarray, " words"]) -> Self:
        return cls("tree", 1, len(WORD_SCORES), longest=32 * -(-int(ids.max()) // 32))


class Sentences(NamedTuple):
    """Attributes:
    words: each sentence's rows of the layer, as one feature. It has room for as many sentences as there are rows.
    number: each row's sentence.
    paths: as `data.trees.ancestors` gives them, by the words' positions in their sentence.
    """

    words: Ragged
    number: Int[Array, " examples"]
    paths: Bool[Array, "examples longest"]

    @classmethod
    def of(cls, offsets: Float[Array, " examples"], longest: int) -> Self:
        """The offsets must form trees, as `check_trees` ensures. A row with NaN becomes a sentence of its own."""
        count = len(offsets)
        rows = jnp.arange(count, dtype=jnp.int32)
        head = rows + jnp.nan_to_num(offsets).astype(jnp.int32)
        root = lax.fori_loop(0, longest.bit_length(), lambda _, above: above[above], head)
        number = jnp.cumsum(jnp.diff(root, prepend=root[:1]) != 0, dtype=jnp.int32)
        bounds = jnp.full(count + 1, count, jnp.int32).at[number].min(rows)

        def climb(state: tuple[Array, Array]) -> tuple[Array, Array]:
            paths, reached = state
            position = jnp.where(reached == root, longest, reached - bounds[number])
            return paths.at[rows, position].set(True, mode="drop"), head[reached]

        start = jnp.zeros((count, longest), bool), rows
        paths = lax.while_loop(lambda state: (state[1] != root).any(), climb, start)[0]
        return cls(Ragged(Dense(rows[:, None]), bounds, longest), number, paths)

    def among(self, rows: Int[Array, " rows"]) -> Int[Array, " rows"]:
        """The sentences of a padded list of rows, as another such list."""
        count = len(self.number)
        starts = (rows < count) & (self.words.offsets[self.number[rows]] == rows)
        places = jnp.where(starts, jnp.cumsum(starts, dtype=jnp.int32) - 1, len(rows))
        return jnp.full_like(rows, count).at[places].set(self.number[rows], mode="drop")
