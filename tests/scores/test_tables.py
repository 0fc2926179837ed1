from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, r2_score

from probing_jax.controls.mdl import description_lengths, learning_curves
from probing_jax.controls.registry import controls_table
from probing_jax.scores import tables
from probing_jax.scores.records import OnlineBlock, Run
from probing_jax.solvers.endings import Ending
from tests.scores.examples import evaluation, full_run, with_heads, with_scores


def test_each_row_scores_its_own_fit():
    e = evaluation("multilabel", layers=[7, 2], labels=2, seeds=2, n=400)
    e.labels[::7, 1] = np.nan
    steps = np.arange(24).reshape(2, 2, 3, 2)
    e = with_scores(replace(e, folds=10 * e.folds + 5, seeds=[4, 9]), "mlp", steps=steps)
    table = tables.results_table([e])

    assert len(table) == 48 and not table.duplicated(tables.FIT).any()
    for row in table[table["probe"] == "mlp"].itertuples():
        seed, layer, label = e.seeds.index(row.seed), e.layers.index(row.layer), e.label_names.index(row.label)
        held = (e.folds == row.fold) & ~np.isnan(e.labels[:, label])
        y, scores = e.labels[held, label], e.probes["mlp"].logits[seed, layer, held, label]
        assert row.average_precision == pytest.approx(average_precision_score(y, scores))
        assert (row.n, row.prevalence, row.steps) == (len(y), y.mean(), steps[seed, layer, row.fold // 10, label])


def test_each_seed_is_scored_on_its_own_folds():
    e = evaluation(seeds=2, layers=1, skill={"p": 1})
    e = replace(e, split_folds=np.stack([e.folds, e.groups // 50]))
    for row in tables.results_table([e]).itertuples():
        held = e.split_folds[row.seed] == row.fold
        expected = average_precision_score(e.labels[held], e.probes["p"].logits[row.seed, 0, held])
        assert row.average_precision == pytest.approx(expected)


def test_heads_and_variants_are_columns_only_where_they_apply():
    assert not set(tables.OPTIONAL) & set(tables.results_table([evaluation()]))
    real = [evaluation(site="mlp"), with_heads(site="heads", skill={"logistic": range(6)})]
    shuffled = [evaluation(site="mlp", control="shuffled"), with_heads(site="heads", control="control_task")]
    table = tables.results_table(real)
    assert table.groupby("site")["head"].nunique().to_dict() == {"heads": 3, "mlp": 0} and "pooling" not in table
    controls = controls_table(Run(evaluations=real + shuffled)).query("probe == 'logistic'")
    np.testing.assert_allclose(
        controls["selectivity"] + controls["accuracy"], table.query("probe == 'logistic'").accuracy
    )


def test_regression_rows_have_r2_and_no_accuracy():
    e = evaluation("regression", layers=1, folds=1)
    row = tables.results_table([e]).iloc[0]
    assert row["r2"] == pytest.approx(r2_score(e.labels, e.probes["logistic"].logits[0, 0]))
    assert np.isnan(row["accuracy"])


def test_a_missing_score_keeps_its_row_and_says_why():
    e = evaluation("multilabel", layers=1, labels=3, skill={"logistic": 2})
    e.labels[e.folds == 0, 0] = 0
    e.labels[e.folds == 1, 0] = np.nan
    e.probes["logistic"].logits[:, :, e.folds == 2, 0] = np.nan
    table = tables.results_table([e])
    rare = table[table["label"] == "label0"]

    assert rare["auroc"].isna().all()
    for note, reason in zip(rare["note"], ["one class", "no labelled example", "diverged"], strict=True):
        assert reason in note
    assert ((table["note"] == "") == table["pr_auc"].notna()).all()


def test_how_a_fit_ended_is_a_word_and_names_the_cause_of_a_missing_score():
    ended = np.array([Ending.STOPPED_EARLY, Ending.DIVERGED, Ending.ONE_CLASS])[:, None]
    e = with_scores(evaluation(layers=1, skill={"mlp": 2}), "mlp", ended=ended)
    e.probes["mlp"].logits[:, :, e.folds > 0] = np.nan
    table = tables.results_table([e])
    assert list(table["ended"]) == ["stopped_early", "diverged", "one_class"]
    assert list(table["note"]) == ["", "no scores: the fit diverged", "no scores: the label is too rare to train on"]


def test_selectivity_is_the_real_fit_minus_its_shuffled_one():
    run = full_run(layers=2)
    results = tables.results_table(run.real)
    controls = controls_table(run)
    shuffled = controls[controls["control"] == "shuffled"]
    np.testing.assert_allclose(shuffled["selectivity"], results["accuracy"].to_numpy() - shuffled["accuracy"])
    assert controls["selectivity"].count() == len(shuffled)


def blocks(*parts):
    where = {"model": "m", "train": "d", "layer": 0, "probe": "p", "label": "y", "classes": 4}
    return [OnlineBlock(**where, trained_on=n, size=size, bits=bits, accuracy=n / 100) for n, size, bits in parts]


@pytest.mark.parametrize("first", [[], [(0, 10, 20.0)]])
def test_description_length_counts_the_first_block_once(first):
    run = Run(online=blocks(*first, (10, 10, 12.0), (20, 20, 8.0)))
    row = description_lengths(run.online).iloc[0]
    assert (row["bits"], row["uniform_bits"], row["compression"]) == (40, 80, 2)


def test_a_failed_block_does_not_shorten_the_code():
    run = Run(online=blocks((10, 10, np.nan), (20, 20, 8.0)))
    assert description_lengths(run.online)["bits"].isna().all()


def test_a_learning_curve_goes_by_training_size():
    curve = learning_curves(blocks((20, 20, 1), (0, 10, 1), (10, 10, 1)))
    assert curve[["block", "trained_on", "accuracy"]].to_numpy().tolist() == [[0, 10, 0.1], [1, 20, 0.2]]


def test_records_refuse_scores_of_the_wrong_shape():
    with pytest.raises(ValueError, match="logits of logistic"):
        replace(evaluation(), layers=[0])
