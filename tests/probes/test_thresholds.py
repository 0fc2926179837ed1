import numpy as np
import pytest
from scipy.special import ndtr
from scipy.stats import binom

from probing_jax import InputError
from probing_jax.probes.thresholds import threshold_at


@pytest.mark.filterwarnings("error")
def test_new_negatives_exceed_it_at_the_rate_asked_for():
    """Of uniform scores, the true rate is one minus the threshold."""
    rates = [1 - threshold_at(scores, 0.05, "") for scores in np.random.default_rng(0).random((2000, 199))]
    assert np.mean(rates) == pytest.approx(0.05, abs=0.001)


def test_too_few_negatives_are_refused_or_warned_of():
    with pytest.raises(InputError, match="98 given, where it takes 99"):
        threshold_at(np.append(np.arange(98), np.nan), 0.01, "given")
    with pytest.warns(UserWarning, match="from 0.00026 to 0.037"):
        assert threshold_at(np.arange(99.0), 0.01, "given") == 98
    with pytest.raises(InputError, match="between 0 and 1"):
        threshold_at(np.arange(99.0), 1, "given")


def grouped(rng, groups, alike):
    """Standard normal scores in groups of one to seven, whose members have this correlation."""
    ids = np.repeat(np.arange(groups), rng.integers(1, 8, groups))
    return np.sqrt(alike) * rng.normal(size=groups)[ids] + np.sqrt(1 - alike) * rng.normal(size=len(ids)), ids


@pytest.mark.filterwarnings("ignore:There are too few")
@pytest.mark.parametrize("alike", [0.0, 0.5, 1.0])
def test_both_promises_hold_in_groups(alike):
    rng = np.random.default_rng(0)
    draws = [grouped(rng, 120, alike) for _ in range(500)]
    usual, bounded, blind = (
        ndtr([-threshold_at(scores, 0.05, "", confidence, ids if knows else None) for scores, ids in draws])
        for confidence, knows in [(None, True), (0.95, True), (0.95, False)]
    )
    assert 0.035 < usual.mean() < 0.052
    assert (bounded > 0.05).mean() < 0.065
    assert alike < 1 or (blind > 0.05).mean() > 0.15


def test_the_bound_is_the_binomial_order_statistic_and_says_what_it_needs():
    for count in (299, 500, 2000):
        exceeding = count - 1 - threshold_at(np.arange(count, dtype=float), 0.01, "", 0.95)
        assert binom.cdf(exceeding, count, 0.01) <= 0.05 < binom.cdf(exceeding + 1, count, 0.01)
    with pytest.raises(InputError, match="298 given, where it takes 299"):
        threshold_at(np.arange(298.0), 0.01, "given", 0.95)
    with pytest.raises(InputError, match="400 given in 100 groups, which count as 100, where it takes 299"):
        threshold_at(np.arange(400.0), 0.01, "given", 0.95, np.arange(400) // 4)
    with pytest.raises(InputError, match="confidence lies between"):
        threshold_at(np.arange(400.0), 0.01, "given", 95)
