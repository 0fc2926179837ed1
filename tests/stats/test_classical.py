import numpy as np
import pandas as pd
import pytest
from scipy import stats

from probing_jax.errors import InputError
from probing_jax.scores.records import Run
from probing_jax.scores.tables import results_table
from probing_jax.stats import paired
from probing_jax.stats.comparison_table import comparisons_table
from tests.scores.examples import concepts_run, evaluation, transfer_run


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


@pytest.mark.parametrize(("n", "digits"), [(2, 9), (50, 9), (51, 9), (7, 0), (14, 0), (40, 1), (300, 1)])
def test_wilcoxon_matches_scipy_with_and_without_ties_and_zeros(n, digits):
    differences = np.random.default_rng(n).normal(0.3, size=n).round(digits)
    for alternative in ("two-sided", "greater", "less"):
        outcome = paired(differences, np.zeros(n), alternative=alternative)
        expected = stats.wilcoxon(differences, alternative=alternative)
        assert (outcome.statistic, outcome.pvalue) == pytest.approx(tuple(expected))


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


def both_tables(run):
    results = results_table(run.real)
    return results, comparisons_table(run, results)


def test_wilcoxon_per_family_is_over_model_layer_train_and_eval():
    results, table = both_tables(transfer_run())
    row = table.query("test == 'wilcoxon' and family == 'gemma3' and alternative == 'less'").squeeze()
    cells = results.query("family == 'gemma3'").pivot_table("accuracy", ["layer", "train", "eval"], "probe")
    a, b = cells["mlp"], cells["logistic"]
    assert row["n"] == 48
    assert row["pvalue"] == pytest.approx(stats.wilcoxon(a, b, alternative="less").pvalue)
    assert set(table.query("test == 'calibrated'")["scope"]) == {
        "overall",
        "family",
        "model",
        "evaluation",
        "best_layer",
        "layer",
    }


def test_t_tests_are_over_model_dataset_and_label():
    results, table = both_tables(concepts_run(models=4, datasets=2, transferred=0))
    tests = table.query("test == 't' and alternative == 'greater'")
    cells = results.query("eval == 'dataset1'").pivot_table("pr_auc", ["model", "label"], "probe")
    expected = stats.ttest_rel(cells["mlp"], cells["logistic"], alternative="greater").pvalue
    assert tests.query("eval == 'dataset1'")["pvalue"].item() == pytest.approx(expected)
    assert tests["scope"].value_counts().to_dict() == {"overall": 1, "family": 2, "model": 4, "dataset": 2, "label": 4}


def test_a_sweep_of_one_layer_is_tested_over_folds():
    _, table = both_tables(Run(evaluations=[evaluation(layers=1, folds=5)]))
    papers = table[table["test"] != "calibrated"]
    assert set(papers["test"]) == {"wilcoxon", "t"} and (papers["n"] == 5).all()
    assert papers["unit"].str.endswith("fold").all() and papers["verdict"].isna().all()
