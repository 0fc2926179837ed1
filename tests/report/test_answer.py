import re
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit

from probing_jax.data.task_names import TASKS
from probing_jax.report.answer import DECODABLE, LINEAR, WHERE, further_answers, headline
from probing_jax.report.caveats import caveats
from probing_jax.report.page import page
from probing_jax.report.summary import closing_table
from probing_jax.scores.records import Run
from probing_jax.stats.comparison_table import comparisons_table
from tests.scores.examples import evaluation, full_run, in_units, transfer_run, with_scores

COMPARED = "How does the mlp probe compare with the logistic probe?"
ERASURE = "Is any information left after linear erasure?"


@pytest.mark.parametrize(
    ("logistic", "mlp", "decodable", "linear"),
    [
        (2, 2, "Yes. The logistic", "Yes, as far as"),
        (0, 2, "Yes. The mlp", "No: the mlp probe beats"),
        (2, 1.87, "Yes. The logistic", "Yes, as far as"),
        (2, 1, "Yes. The logistic", "This run cannot tell: the mlp probe failed to fit"),
        ([2, 2, 3], [1.7, 2, 3], "Yes. The logistic", "Yes, as far as"),
        ([2, 2, 3], [2, 2, 2.3], "Yes. The logistic", "This run cannot tell: the mlp probe failed to fit"),
        (3, [3, 4, 2.5], "Yes. The logistic", "Mixed"),
        (2, [2, 2.15, 2], "Yes. The logistic", "Not everywhere: the mlp probe is better at layer 1"),
        (0, 0, "Not by these probes", "This run cannot tell, since no probe beats chance"),
    ],
)
def test_the_three_opening_lines_follow_the_truth(logistic, mlp, decodable, linear):
    run = Run(evaluations=[evaluation(n=3000, skill={"logistic": logistic, "mlp": mlp})])
    said = headline(run)
    assert said[DECODABLE].startswith(decodable) and said[LINEAR].startswith(linear)
    assert ("Best: layer" in said[WHERE]) == decodable.startswith("Yes")
    assert closing_table(run).splitlines()[:4] == [*(f"{question} {text}" for question, text in said.items()), ""]


def test_a_paper_recipe_is_not_taken_for_non_linearity():
    e = evaluation(skill={"logistic": 1, "mlp": 2})
    e = with_scores(e, "logistic", converged=np.array(False), fixed_steps=True, inner_loss=np.array(np.nan))
    run = Run(evaluations=[e])
    assert "cannot tell: the mlp probe scores higher" in headline(run)[LINEAR]
    for text in (" ".join(caveats(run)), closing_table(run)):
        assert "fixed number of steps" in text


def test_erasure_counts_only_above_its_shuffled_reference():
    run = full_run()
    assert further_answers(run)[ERASURE][0].startswith("Yes")
    leaky = replace(run.control(run.real[0], "erased"), control="erased_shuffled")
    assert further_answers(replace(run, evaluations=[leaky, *run.evaluations]))[ERASURE][0].startswith("None was shown")


def test_examples_show_no_probability_without_logits_and_enough_digits_of_a_target():
    def shown(e):
        run = Run(evaluations=[replace(e, texts=["text"] * len(e.rows))])
        return page(run, [])

    e = evaluation(layers=2, skill={"ridge": 2})
    best = expit(e.probes["ridge"].logits[0, 0, :, 0] * (2 * e.labels[:, 0] - 1)).max()
    first = with_scores(e, "ridge", inner_loss=np.arange(2.0)[:, None, None])
    assert f"<td>{best:.3f}</td>" in shown(first) and "probability" in shown(first)
    assert "probability" not in shown(with_scores(e, "ridge", calibrated=False))

    for moved in (in_units(evaluation("regression"), 50, 1.7e9), in_units(evaluation("regression"), 1e-9)):
        cells = re.findall(r"<td>best</td><td>\d+</td><td>(.*?)</td><td>(.*?)</td>", shown(moved))
        assert len(cells) == 5 and all(len(set(column)) == 5 for column in zip(*cells, strict=True))


def test_the_papers_tests_are_shown_only_under_their_recipes():
    for recipe, shown in {"default": False, "toxicity": True}.items():
        run = Run(evaluations=[evaluation()], settings={"recipe": recipe})
        assert ("Wilcoxon" in page(run, [])) == shown


def test_a_study_is_summed_up_by_family():
    run = transfer_run(n=300)
    assert "better for qwen3; worse for gemma3" in further_answers(run)[COMPARED][0]
    assert headline(run)[LINEAR].startswith("Mixed") and len(closing_table(run).splitlines()) < 42


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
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
    table = comparisons_table(run)
    calibrated = table[table["test"] == "calibrated"]

    assert table["pvalue"].dropna().between(0, 1).all()
    assert (calibrated.loc[calibrated["pvalue"].isna(), "verdict"] == "inconclusive").all()
    assert not re.findall(r".{,60}\bnan\b", page(run, []) + closing_table(run))
