from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from probing_jax.report import tables
from probing_jax.report.answer import LINEAR, WHERE, further_answers, headline
from probing_jax.report.caveats import caveats
from probing_jax.report.examples import example_tables
from probing_jax.report.summary import closing_table, summary_table
from probing_jax.report.words import excerpt, place_names
from probing_jax.scores.records import Run
from probing_jax.scores.tables import results_table
from probing_jax.stats.comparison_table import comparisons_table
from tests.report.runs import one_good_head, one_hard_slice, sparse, three_models, with_planted
from tests.scores.examples import evaluation, transfer_run, with_scores

COMPARED = "How does the mlp probe compare with the logistic probe?"


def alone(*evaluations):
    return Run(evaluations=evaluations)


def test_the_text_and_the_table_name_one_best_layer():
    e = evaluation(n=1000, layers=7, skill={"logistic": [0, 0, 1, 2, 2, 2, 1]})
    e.probes["logistic"].logits[:, 4:6] = e.probes["logistic"].logits[:, 3:4]
    e = with_scores(e, "logistic", inner_loss=abs(np.arange(7.0) - 5)[:, None, None])
    said = headline(alone(e))[WHERE]
    assert said == "Above chance from layer 2. Best: layer 5, and layers 3, 4 are not significantly worse."
    assert said in closing_table(alone(e)) and list(summary_table(alone(e))["best layer"]) == ["5"]


def test_ranges_of_layers_skip_only_those_that_were_not_probed():
    assert place_names(evaluation(layers=[9, 0, 2, 4, 6, 12]), [1, 2, 3, 0]) == "layers 0 to 4, 9"


def test_heads_are_spoken_of_as_heads():
    run = alone(one_good_head())
    said = further_answers(run)
    assert "Best: head 2 of layer 1" in headline(run)[WHERE] and "1 of 12 heads" in headline(run)[WHERE]
    assert "over heads" in said[COMPARED][0] and "layer" not in said[COMPARED][0]
    assert set(summary_table(run)["best layer"]) == {"1, head 2"}


def test_a_verdict_stands_beside_the_scores_that_it_compares():
    """The logistic probe has the best single layer, and the MLP the better mean."""
    run = alone(evaluation(n=1000, skill={"logistic": [0, 0, 3], "mlp": [2, 2, 2.8]}))
    means = results_table(run.real).groupby("probe")["auroc"].mean()
    assert summary_table(run).iloc[1, -1] == f"{means['mlp']:.3f} vs {means['logistic']:.3f}: better"
    assert f"{means['mlp']:.3f} against {means['logistic']:.3f}" in further_answers(run)[COMPARED][0]


@pytest.mark.parametrize(("mlp", "near"), [(2.1, True), (3, False)])
def test_a_verdict_on_the_margin_says_so(mlp, near):
    run = alone(evaluation(n=3000, skill={"logistic": 2, "mlp": mlp}))
    assert ("on the margin" in headline(run)[LINEAR]) == ("on the margin" in closing_table(run)) == near


def test_the_terminal_says_that_a_planted_curve_was_seen():
    assert "non-linearity? Yes: the mlp probe saw a curved concept planted in layer 1" in closing_table(with_planted(2))


def test_no_gain_is_inconclusive_where_a_planted_curve_was_missed():
    seen, missed = with_planted(2), with_planted(0)
    assert headline(seen)[LINEAR].startswith("Yes") and not caveats(seen)
    assert "cannot tell" in headline(missed)[LINEAR] and "missed a planted" in headline(missed)[LINEAR]
    assert ": inconclusive" in closing_table(missed) and "could not have seen non-linearity" in caveats(missed)[0]


def test_a_sequence_probes_gain_is_not_taken_for_non_linearity():
    e = with_scores(evaluation(skill={"logistic": 1, "multimax": 3}), "multimax", linear=False, reads_tokens=True)
    (said,) = further_answers(alone(e))["How does the multimax probe compare with the logistic probe?"]
    assert said.startswith("Better") and "does not show whether the concept is linear" in said
    assert headline(alone(e))[LINEAR].startswith("Not tested")


def test_only_the_control_task_gives_selectivity():
    real = evaluation(skill={"logistic": 2})
    shuffled = alone(real, evaluation(control="shuffled", skill={"logistic": 0}, seed=1))
    assert "selectivity" not in closing_table(shuffled) and "not whether a probe memorises" in closing_table(shuffled)

    memorised = alone(real, replace(real, control="control_task"))
    assert "selectivity is 0.000" in closing_table(memorised) and "memorised" in caveats(memorised)[0]


@pytest.mark.parametrize(("skill", "opening"), [(0.5, "Yes."), (3, "No.")])
def test_the_model_is_set_against_an_untrained_one(skill, opening):
    run = alone(evaluation(skill={"logistic": 2}), evaluation(control="untrained", skill={"logistic": skill}))
    assert further_answers(run)["Does it come from the model's training?"][0].startswith(opening)
    assert any("untrained" in text for text in caveats(run)) == (opening == "No.")


def test_models_are_ranked_and_tested_in_pairs():
    run = three_models()
    (said,) = further_answers(run)["Which model shows it best?"]
    assert "large ranks first" in said and "It beats small, medium." in said
    [ranks] = tables.ranking_tables(run)
    assert list(ranks.cells["beats ranks"]) == ["2, 3", "none", "none"]


def test_a_hard_slice_is_named_with_the_probe_that_mends_it():
    run = alone(one_hard_slice())
    said = further_answers(run)
    assert "1 of 3 slices: kind = sarcasm" in said["Which examples does it fail?"][0]
    assert said["Where does the mlp probe gain?"][0].startswith("It gains on kind = sarcasm")
    assert list(next(tables.slice_tables(run)).cells.iloc[0][["value", "verdict"]]) == ["sarcasm", "worse"]


def test_flipped_labels_are_shown_with_their_texts():
    e = evaluation(skill={"logistic": 10}, texts=[f"text {i}" for i in range(300)], classes=["no", "yes"])
    e.labels[:8] = 1 - e.labels[:8]
    _, suspects = example_tables(alone(e))
    assert len(shown := set(suspects.cells["text"])) > 4 and shown <= set(e.texts[:8])
    assert f"{len(shown)} of 300 labels" in further_answers(alone(e))["Do any labels look wrong?"][0]


def test_features_are_listed_with_the_folds_that_agree():
    (table,) = tables.feature_tables(alone(sparse()))
    one, four = table.cells.iloc[:, -1]
    assert one == "7 (3)" and four.endswith("4 (2), 5 (1)")


def test_recall_is_given_only_at_rates_that_the_negatives_can_show():
    assert not list(tables.recall_tables(alone(evaluation())))
    (table,) = tables.recall_tables(alone(evaluation(n=1200, skill={"logistic": 12})))
    assert (
        list(table.cells) == ["of", "probe", "recall at 1% false positives (95%)"] and "1,000 negatives" in table.note
    )
    assert table.cells.iloc[0, 2].startswith("1.000 (")


@pytest.mark.slow
def test_the_papers_tests_go_by_the_scopes_of_their_table():
    run = Run(evaluations=transfer_run(models=1).real[:4])
    comparisons = comparisons_table(run)
    shown = tables.paper_tests(comparisons).query("test == 'wilcoxon'").set_index("scope")
    written = comparisons.query("test == 'wilcoxon' and alternative == 'two-sided'").set_index("scope")
    assert dict(shown["n"]) == {"overall": 16, "in_domain": 4, "transfer": 12}
    np.testing.assert_allclose(pd.to_numeric(shown["p, two-sided"]), written["pvalue"][shown.index], rtol=0.05)


def test_an_excerpt_keeps_the_marked_word_or_the_reply():
    assert "⟦word⟧" in excerpt("a " * 500 + "⟦word⟧" + " b" * 500, 80)
    assert excerpt("user: " + "a " * 500 + "\nassistant: No.", 80).endswith("assistant: No.")
