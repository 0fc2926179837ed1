import jax
import jax.numpy as jnp
import numpy as np
import pytest

from probing_jax.solvers.features import Dense
from probing_jax.solvers.ragged import Ragged, rooms_for


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.slow
def test_packs_hold_each_token_of_the_rows_once_and_a_long_text_pads_no_other(padded):
    rooms = rooms_for(16, 25, 8000, padded)

    @jax.jit
    def run(offsets, rows):
        x = Ragged(Dense(jnp.arange(1.0, 20001)[:, None] % 97), offsets, 8000)

        def add(carry, rows, places, room):
            if padded:
                values, mask = x.padded(rows, room.tokens)
                sums = (values[..., 0] * mask).sum(1)
            else:
                texts = x.packed(rows, room.tokens)
                sums = jax.ops.segment_sum(texts.values[:, 0], texts.slot, room.slots)
            return carry[0].at[places].add(sums, mode="drop"), carry[1] + room.tokens * (room.slots if padded else 1)

        return x.over_packs(rows, rooms, add, (jnp.zeros(len(rows)), 0))

    for seed in range(20):
        rng = np.random.default_rng(seed)
        lengths = rng.permutation([*rng.integers(0, 45, 297), 8000, 129, 300])
        offsets, rows = np.cumsum([0, *lengths]), rng.permutation(330)  # From 300 on, they are padding.
        sums, cost = run(offsets, rows)
        expected = np.diff(np.cumsum(np.arange(20001) % 97)[offsets])
        np.testing.assert_array_equal(sums, np.pad(expected, (0, 30))[rows])
        assert cost < 1.5 * lengths.sum()
