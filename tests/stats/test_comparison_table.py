import pytest
from scipy import stats

from probing_jax.scores.records import Run
from probing_jax.scores.tables import results_table
from probing_jax.stats.comparison_table import comparisons_table
from tests.scores.examples import concepts_run, evaluation, transfer_run


def both_tables(run):
    results = results_table(run.real)
    return results, comparisons_table(run)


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
