import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest

from probing_jax.report.caveats import caveats
from probing_jax.report.page import fragment
from probing_jax.report.summary import closing_table
from probing_jax.results.result import Result
from probing_jax.scores.records import BASELINE_LAYER, Run
from probing_jax.solvers.endings import Ending
from probing_jax.support.findings import Finding
from tests.scores.examples import evaluation, full_run, with_scores

CUT = "60 of 60 texts were cut at 32 tokens."


def noise(**options):
    return evaluation(skill={"logistic": 0, "mlp": 0}, label_names=["is_test"], **options)


def test_caveats_appear_only_when_they_apply():
    assert caveats(Run(evaluations=[evaluation()])) == []
    assert "weakens" not in closing_table(Run(evaluations=[evaluation()]))
    assert not any("baseline" in text for text in caveats(full_run()))
    assert any("bag of words baseline" in text for text in caveats(full_run(words=2.5)))


def test_the_terminal_says_once_all_that_the_report_does():
    e = evaluation("multilabel", n=150, labels=2, group_size=10, notes=[CUT], skill={"logistic": 3, "mlp": 1})
    e.labels[:, 1] = 0
    e.probes["mlp"].logits[:, 0, e.folds == 0] = np.nan
    run = replace(full_run(), evaluations=[e, replace(e, control="shuffled")], notes=["Recipes differ."])
    terminal, report = closing_table(run), fragment(run)
    assert all(terminal.count(text) == 1 for text in caveats(run))
    parts = ("Only 150", "15 independent", "means: label1", "1 mlp fit that diverged", CUT, "shuffled", "Recipes")
    for part in (*parts, "needs an account", "mlp probe failed to fit"):
        assert part in terminal and part in report
    assert "no better" not in terminal and "Nothing that this run checked" not in report


def test_a_missing_score_is_put_down_to_how_the_fit_ended():
    e = evaluation(layers=1, skill={"logistic": 2})
    e.probes["logistic"].logits[:, :, e.folds == 1] = np.nan
    for ending, said in (
        (Ending.DIVERGED, "The means leave out 1 logistic fit that diverged."),
        (Ending.ONE_CLASS, "Too rare to score in some folds: label0."),
    ):
        ended = np.array([Ending.CONVERGED, ending, Ending.CONVERGED])[:, None]
        assert caveats(Run(evaluations=[with_scores(e, "logistic", ended=ended)])) == [said]


def test_at_chance_with_no_cause_in_sight_the_run_says_so_and_what_it_read():
    run = Run(evaluations=[noise(classes=["no", "yes"])], settings={"columns of data": "Texts come from 'name'."})
    (said,) = caveats(run)
    assert said.startswith("No probe clearly beats chance. The label was 'is_test' (classes 'no', 'yes')")
    assert "from 'name'" in said and "saw no likely cause" in said and said in closing_table(run)


def rare_class():
    e = noise(classes=["no", "yes"])
    return [replace(e, labels=(np.arange(300) < 12)[:, None].astype(float))]


def words_do_better():
    return [noise(), evaluation(control="baseline", layers=[BASELINE_LAYER], skill={"majority": 0, "bag_of_words": 2})]


@pytest.mark.parametrize(
    ("evaluations", "cause"),
    [
        (lambda: [noise(notes=[CUT])], CUT),
        (lambda: [noise(n=120)], "Only 120 examples"),
        (lambda: [noise(group_size=25)], "only 12 independent groups"),
        (lambda: [with_scores(noise(), "logistic", converged=np.array(False))], "9 of 9 logistic fits did not"),
        (rare_class, "fewer than 20 examples scored: 'yes'"),
        (words_do_better, "bag of words baseline does beat chance"),
    ],
)
def test_at_chance_the_likely_causes_come_first(evaluations, cause):
    run = Run(evaluations=evaluations(), notes=["Recipes differ."])
    opening, likely, other = caveats(run)
    assert opening.endswith("The likely cause follows.") and cause in likely and other == "Recipes differ."
    assert f"{opening}\n- {likely}" in closing_table(run)


def test_findings_are_values_and_stored_sentences_pass_through():
    result = Result(Run(evaluations=[evaluation(n=120, notes=[CUT, Finding("few_groups", {"count": 3})])]))
    assert [(each.kind, *each.facts.values()) for each in result.findings] == [
        ("note", CUT),
        ("few_groups", 3),
        ("few_examples", 120),
    ]
    assert result.warnings[::2] == [CUT, "Only 120 examples were scored."]


def test_no_finding_but_a_note_holds_a_sentence():
    failed = with_scores(evaluation(n=1000, skill={"logistic": 2, "mlp": [1, 2, 4]}), "mlp", converged=np.array(False))
    found = {each.kind: each.facts for each in Result(Run(evaluations=[failed, noise(model="b")])).findings}
    assert found["failed_to_fit"]["layers"] == [0] and found["at_chance"]["labels"] == ["is_test"]
    assert found["not_converged"] == {"probe": "mlp", "count": 9, "fits": 18, "fixed_steps": False}
    assert not any(" " in fact for facts in found.values() for fact in facts.values() if isinstance(fact, str))


def test_a_cause_is_tied_to_the_evaluation_that_is_at_chance():
    said = caveats(Run(evaluations=[evaluation(model="a", notes=["Other."]), noise(model="b", notes=[CUT])]))
    assert "in 1 of 2 evaluations" in said[0] and said[1:] == [f"{CUT} [“b, data”]", "Other. [“a, data”]"]


@pytest.mark.parametrize("layers", [1, 3])
def test_nothing_is_kept_of_a_finished_run(layers):
    run = full_run(layers=layers)
    scores = [weakref.ref(s.logits) for e in run.evaluations for s in e.probes.values()]
    gc.disable()
    try:
        assert caveats(run) and closing_table(run)
        del run
        assert not any(each() is not None for each in scores)
    finally:
        gc.enable()
