import numpy as np
from scipy import stats

from probing_jax.solvers.streams import bits, derive, uniform

KEYS = [derive(np.array([0, seed], np.uint32), number) for seed in range(3) for number in range(4)]


def test_draws_are_uniform():
    for key in KEYS:
        assert stats.kstest(np.asarray(uniform(key, (20_000,), 0.5)) + 0.5, "uniform").pvalue > 1e-3


def test_dropout_masks_have_their_rate_and_are_independent_across_keys_rows_and_columns():
    masks = np.array([bits(key, (64, 512)) < np.uint32(0.1 * 2**32) for key in KEYS])
    np.testing.assert_allclose(masks.mean((1, 2)), 0.1, atol=0.006)
    views = [*masks.reshape(len(KEYS), -1), np.roll(masks[0], 1, 0).ravel(), np.roll(masks[0], 1, 1).ravel()]
    assert np.abs(np.corrcoef(views) - np.eye(len(views))).max() < 0.025


def test_a_draw_does_not_depend_on_how_many_follow():
    np.testing.assert_array_equal(bits(KEYS[0], (100,))[:37], bits(KEYS[0], (37,)))
