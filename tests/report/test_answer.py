import re
from dataclasses import replace

import numpy as np
import pytest

from probing_jax.report.answer import DECODABLE, WHERE, answer
from probing_jax.report.caveats import caveats
from probing_jax.report.page import page
from probing_jax.report.summary import closing_table
from probing_jax.scores.records import TASKS, Run
from probing_jax.scores.tables import results_table
from probing_jax.stats.comparison_table import comparisons_table
from tests.scores.examples import evaluation, full_run, transfer_run, with_scores

ADDS = "Does the mlp probe add anything?"
ERASURE = "Is any information left after linear erasure?"


@pytest.mark.parametrize(
    ("logistic", "mlp", "decodable", "adds"),
    [
        (2, 2, "Yes, by a linear probe.", "No"),
        (0, 2, "Yes, but no linear probe beat chance.", "Yes."),
        (2, 1, "Yes, by a linear probe.", "No: it does worse"),
        (3, [3, 4, 2.5], "Yes, by a linear probe.", "At some layers only."),
        (0, 0, "Not by these probes", ("No", "This run cannot tell")),
    ],
)
def test_the_opening_words_follow_the_truth(logistic, mlp, decodable, adds):
    said = answer(Run(evaluations=[evaluation(n=3000, skill={"logistic": logistic, "mlp": mlp})]))
    assert said[DECODABLE][0].startswith(decodable)
    assert said[ADDS][0].startswith(adds)
    assert (WHERE in said) == decodable.startswith("Yes")


def test_a_paper_recipe_is_not_taken_for_non_linearity():
    e = evaluation(skill={"logistic": 1, "mlp": 2})
    e = with_scores(e, "logistic", converged=np.array(False), fixed_steps=True, inner_loss=np.array(np.nan))
    run = Run(evaluations=[e])
    assert "need not be non-linearity" in answer(run)[ADDS][0]
    for text in (" ".join(caveats(run)), closing_table(run)):
        assert "fixed number of steps" in text and "chosen on test scores" in text


def test_erasure_counts_only_above_its_shuffled_reference():
    run = full_run()
    assert answer(run)[ERASURE][0].startswith("Yes")
    leaky = replace(run.control(run.real[0], "erased"), control="erased_shuffled")
    assert answer(replace(run, evaluations=[leaky, *run.evaluations]))[ERASURE][0].startswith("None was shown")


def test_caveats_appear_only_when_they_apply():
    assert caveats(Run(evaluations=[evaluation()])) == []
    assert not any("baseline" in text for text in caveats(full_run()))
    assert any("bag of words baseline" in text for text in caveats(full_run(words=2.5)))

    e = evaluation("multilabel", n=150, labels=2, group_size=10, notes=["Texts were cut."])
    e.labels[:, 1] = 0
    e.probes["mlp"].logits[:, 0, e.folds == 0] = np.nan
    said = " ".join(caveats(Run(evaluations=[e, replace(e, control="shuffled")])))
    for part in ("Only 150", "15 independent", "means: label1", "1 mlp fit that diverged", "were cut", "shuffled"):
        assert part in said


def test_a_study_is_summed_up_by_family():
    run = transfer_run(n=400)
    assert "better for qwen3; worse for gemma3" in answer(run)[ADDS][0]
    assert "Whole transfer, mlp vs logistic" in closing_table(run) and len(closing_table(run).splitlines()) < 30


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(16))
def test_tiny_and_broken_runs_still_get_a_page(seed):
    rng = np.random.default_rng(seed)
    task, folds = TASKS[seed % 4], int(rng.integers(1, 4))
    shape = {"n": int(rng.choice([6, 9, 30])), "labels": 3 if task == "multilabel" else 1, "folds": folds}
    evaluations = []
    for model in range(rng.integers(1, 3)):
        e = evaluation(task, layers=[5, 2, 9][: rng.integers(1, 4)], seed=seed + model, model=str(model), **shape)
        e.labels[rng.random(e.labels.shape) < rng.choice([0, 0.3, 1], p=[0.45, 0.45, 0.1])] = np.nan
        e.probes["mlp"].logits[:, rng.random(len(e.layers)) < 0.3] = np.nan
        evaluations.append(replace(e, texts=["text"] * shape["n"]))
    run = Run(evaluations=evaluations)
    table = comparisons_table(run, results_table(run.real))
    calibrated = table[table["test"] == "calibrated"]

    assert table["pvalue"].dropna().between(0, 1).all()
    assert (calibrated.loc[calibrated["pvalue"].isna(), "verdict"] == "inconclusive").all()
    assert not re.search(r"\bnan\b", page(run, table, []) + closing_table(run))
