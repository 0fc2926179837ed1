import numpy as np
import pytest

from probing_jax.controls.mdl import online_blocks
from probing_jax.controls.shuffled import shuffled_within


@pytest.mark.parametrize("seed", range(10))
def test_controls_keep_groups_and_folds_whole(seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(rng.integers(20, 300), size=rng.integers(100, 2000))
    blocks = online_blocks(groups, seed)
    assert sorted(np.concatenate([blocks[0][0], *(sent for _, sent in blocks)])) == list(range(len(groups)))
    assert all(not set(groups[seen]) & set(groups[sent]) for seen, sent in blocks)
    order = shuffled_within(groups % 5, seed)
    assert sorted(order) == list(range(len(groups))) and (groups[order] % 5 == groups % 5).all()
