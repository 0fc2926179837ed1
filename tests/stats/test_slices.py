from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import r2_score, roc_auc_score

from probing_jax.errors import InputError
from probing_jax.results.result import Result
from probing_jax.scores.records import Run
from tests.scores.examples import evaluation


def result(*evaluations):
    return Result(Run(evaluations=evaluations))


def test_a_failed_slice_is_found_and_so_is_where_the_mlp_gains():
    e = evaluation(n=1200, layers=1)
    y, linear = e.labels[:, 0], e.probes["logistic"].logits[0, 0, :, 0]
    kind = np.array(["a", "b", "c"], object)[e.groups // 200]
    kind[(kind == "c") & (y == 1)] = "hateful"
    linear[kind == "a"] -= 1.5 * (y[kind == "a"] - 0.5)
    e = replace(e, columns={"kind": kind}, sliced=["kind"], classes=["no", "yes"])
    table = result(e).slices().set_index(["probe", "value"])
    for value in ("a", "b", "hateful"):
        row, inside = table.loc["logistic", value], kind == value
        wrong = (linear > 0) != y
        assert row["n"] == inside.sum() and row["error_rate"] == pytest.approx(wrong[inside].mean())
        assert row["low"] < row["score"] < row["high"]
        if value == "hateful":
            assert (row["metric"], row["rest"]) == ("error_rate", pytest.approx(wrong[~inside & (y == 1)].mean()))
            assert row["false_negative_rate"] == pytest.approx(row["score"]) and np.isnan(row["auroc"])
        else:
            scores = [roc_auc_score(y[rows], linear[rows]) for rows in (inside, ~inside)]
            assert (row["auroc"], row["gap"]) == pytest.approx((scores[0], scores[0] - scores[1]))
            assert row["pvalue"] == pytest.approx(min(4 * row["pvalue_uncorrected"], 1))
    assert list(table.query("verdict == 'worse'").index) == [("logistic", "a")]
    gains = table.loc["mlp"].query("gain_verdict == 'better'")
    assert list(gains.query("column == 'kind'").index) == ["a"]
    assert list(table.loc["mlp"].query("column == 'label'").index) == ["no", "yes"]


def test_small_slices_without_errors_prove_nothing():
    e = evaluation(n=400, layers=1, group_size=1, skill={"p": 2.5})
    table = result(e).slices({"kind": e.rows // 20 * 2 + e.labels[:, 0].astype(int)})
    spotless = table.query("error_rate == 0")
    assert len(spotless) > 5 and (table["pvalue"] > 0.05).all()
    np.testing.assert_allclose(spotless["high"], 1.96**2 / (spotless["n"] + 1.96**2), rtol=1e-4)


@pytest.mark.parametrize(("task", "labels"), [("multiclass", 1), ("multilabel", 3), ("regression", 2)])
def test_every_task_is_sliced_by_column_and_by_label(task, labels):
    e = evaluation(task, labels=labels, layers=1, seeds=1 + (task == "multiclass"))
    e.labels[::9, 0] = np.nan
    e.probes["mlp"].logits[:, :, e.folds == 0, 0] = np.nan
    table = result(e).slices({"odd": e.groups % 2 == 1})
    assert len(table) == 4 and table[["score", "low", "high", "gap", "pvalue"]].notna().all(axis=None)
    by_label = result(e).slices(probe="mlp")
    assert len(by_label) == (labels if labels > 1 else 3) and by_label["gain"].notna().all()
    if task != "multiclass":
        oracle = r2_score if task == "regression" else roc_auc_score
        assert by_label["score"][1] == pytest.approx(oracle(e.labels[:, 1], e.probes["mlp"].logits[0, 0, :, 1]))


def test_numbers_become_quartiles_and_missing_values_a_slice():
    r = result(evaluation(layers=1, skill={"p": 2}))
    table = r.slices(pd.DataFrame({"length": np.arange(300.0), "who": ["x", None, ""] * 100}, index=range(5, 305)))
    assert list(table["n"]) == [75, 75, 75, 75, 100, 200] and list(table["value"][4:]) == ["x", "(missing)"]


def test_a_table_may_be_of_the_scored_examples_the_dataset_or_its_file():
    positions = np.arange(0, 600, 2)
    e = evaluation(layers=1, skill={"p": 2}, rows=positions + 5, positions=positions, total=600)
    of_file = np.arange(605) < 105
    for values in (of_file, of_file[5:], of_file[e.rows]):
        assert list(result(e).slices({"early": values})["n"]) == [250, 50]
    for columns, message in [
        ({"a": of_file[:10]}, "10 values, but 300"),
        ("a", "kept no column 'a'"),
        ({}, "no column"),
    ]:
        with pytest.raises(InputError, match=message):
            result(e).slices(columns)
    with pytest.raises(InputError, match="605 values"):
        result(replace(e, rows=positions)).slices({"early": of_file})
