import numpy as np
import pandas as pd
import pytest
from scipy import stats

from probing_jax.errors import InputError
from probing_jax.stats import paired


@pytest.mark.parametrize(
    ("family", "n", "published"), [("", 528, 0.00355), ("Qwen", 288, 9.126e-9), ("gemma", 240, 0.995)]
)
def test_the_toxicity_papers_p_values(reference_dir, family, n, published):
    cells = pd.read_csv(reference_dir / "toxicity_accuracies.csv")
    cells = cells[cells["model"].str.startswith(family)]
    outcome = paired(cells["acc_mlp"], cells["acc_lr"], test="wilcoxon", alternative="greater")
    assert outcome.n == n
    assert outcome.pvalue == pytest.approx(published, rel=0.02)


@pytest.mark.parametrize("alternative", ["two-sided", "greater", "less"])
def test_t_test_matches_scipy_and_skips_incomplete_pairs(alternative):
    a, b = np.random.default_rng(0).normal(size=(2, 30))
    outcome = paired([*a, np.nan], [*b, 1], test="t", alternative=alternative)
    assert (outcome.statistic, outcome.pvalue) == pytest.approx(tuple(stats.ttest_rel(a, b, alternative=alternative)))
    assert (outcome.n, outcome.effect_size) == pytest.approx((30, np.mean(a - b) / np.std(a - b, ddof=1)))


@pytest.mark.parametrize(("n", "digits"), [(2, 9), (6, 0), (14, 0), (50, 9), (51, 9), (200, 1)])
def test_wilcoxon_matches_scipy_with_and_without_ties_and_zeros(n, digits):
    differences = (2 * np.random.default_rng(n).normal(0.2, size=n)).round(digits)
    for alternative in ("two-sided", "greater", "less"):
        outcome = paired(differences, np.zeros(n), alternative=alternative)
        expected = stats.wilcoxon(differences, alternative=alternative)
        assert (outcome.statistic, outcome.pvalue) == pytest.approx(tuple(expected), rel=1e-9)


@pytest.mark.parametrize("test", ["wilcoxon", "t"])
def test_identical_samples_do_not_differ(test):
    assert paired([1, 2, 3], [1, 2, 3], test=test).pvalue == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2], [1, 2, 3]), "shape"),
        (([1], [2]), "two complete pairs"),
        ((["x", "y"], [1, 2]), "numbers"),
        (([1, np.inf], [1, 2]), "infinite"),
        (([1, 2], [2, 1], "z"), "Unknown test"),
        (([1, 2], [2, 1], "t", "bigger"), "Unknown alternative"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        paired(*arguments)
