"""The table, the verdict and the figures share one metric, and say what it shows."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from probing_jax.errors import InputError
from probing_jax.report.summary import summary_table
from probing_jax.results.result import Result
from probing_jax.scores.records import BASELINE_LAYER, ProbeScores, Run
from probing_jax.stats.estimates import chance
from tests.scores.examples import evaluation, full_run


def classes(sizes, gaps, layers=2, **fields):
    """Each probe adds its gap to the true class's logit."""
    y = np.repeat(np.arange(len(sizes)), sizes)
    rng, rows = np.random.default_rng(0), np.arange(len(y))
    layers = range(layers) if isinstance(layers, int) else layers
    noise = rng.normal(size=(1, len(layers), len(y), len(sizes)))
    probes = {p: ProbeScores(logits=noise + gap * np.eye(len(sizes))[y], linear=p != "mlp") for p, gap in gaps.items()}
    e = evaluation(n=len(y), layers=layers, group_size=1, **fields)
    return replace(e, task="multiclass", labels=y[:, None].astype(float), folds=rows % 3, probes=probes)


def metrics_shown(result):
    figure = result.plot().numbers["metric"]
    return {result.best_layer().metric, result.compare("mlp", "logistic").metric, *figure}


def test_many_classes_are_compared_on_accuracy_where_auroc_is_saturated():
    baseline = classes([15] * 100, {"bag_of_words": 3.15}, layers=[BASELINE_LAYER], control="baseline")
    result = Result(Run(evaluations=[classes([15] * 100, {"logistic": 3.5, "mlp": 3.8}), baseline]))
    assert result.compare("mlp", "logistic", metric="auroc").verdict == "equivalent"
    assert result.compare("mlp", "logistic").verdict == result.compare("logistic", "bag_of_words").verdict == "better"
    assert metrics_shown(result) == {"accuracy"} and not result.warnings


def test_noise_with_rare_positives_is_shown_at_chance():
    e = evaluation(n=2000, skill={"logistic": 0, "mlp": 0})
    e = replace(e, labels=(np.arange(2000) % 35 == 0)[:, None].astype(float))
    for scores in e.probes.values():
        scores.logits[:] -= 5
    result = Result(Run(evaluations=[e]))
    assert result.table["accuracy"].min() > 0.96 and metrics_shown(result) == {"auroc"}
    assert result.best_layer().score == pytest.approx(0.5, abs=0.08) and "0.96" not in repr(result)
    assert set(summary_table(result._run)["chance"]) == {"0.500"}


def test_many_classes_of_which_one_dominates_are_at_chance_on_noise():
    e = classes([540] + [6] * 10, {"logistic": 0, "mlp": 0})
    result = Result(Run(evaluations=[e]))
    assert metrics_shown(result) == {"average_precision"} and "No probe clearly beats chance" in result.warnings[0]
    truth, rng = np.eye(11)[e.labels[e.folds == 0, 0].astype(int)], np.random.default_rng(0)
    guesses = [average_precision_score(truth, rng.random(truth.shape)) for _ in range(40)]
    assert chance(e) == pytest.approx(np.mean(guesses), abs=0.005)


def test_baselines_stand_in_the_main_table_and_can_be_compared():
    result = Result(full_run())
    words = result.controls.query("probe == 'bag_of_words'")["auroc"].mean()
    table = summary_table(result._run).set_index("probe")
    assert table.loc["bag of words (baseline)", "AUROC (95%)"].startswith(f"{words:.3f}")
    assert set(result.table["probe"]) == {"logistic", "mlp"}
    c = result.compare("logistic", "bag_of_words")
    assert c.verdict == "better" and c.scores == pytest.approx((result.best_layer().score, words))
    assert list(c.by_layer["layer"]) == [0, 1, 2, 3] and c.by_layer["score_b"].to_numpy() == pytest.approx(words)
    assert result.compare("length", "bag_of_words").verdict == result.compare("bag_of_words", "mlp").verdict == "worse"
    with pytest.raises(InputError, match=r"no probe 'words'.*'bag_of_words'"):
        result.compare("mlp", "words")


def transfer(skills, n=2000):
    where = {"experiment": "transfer", "train": "a", "folds": 1, "n": n}
    views = [
        evaluation(eval=name, seed=seed, skill=dict(zip(("logistic", "mass_mean"), pair, strict=True)), **where)
        for seed, (name, pair) in enumerate(skills.items())
    ]
    return Result(Run(evaluations=views))


@pytest.mark.parametrize("mass_mean", [-1.5, 0])
def test_no_probe_wins_below_chance_and_the_reversal_is_the_finding(mass_mean):
    result = transfer({"a": (2, 2), "negated": (-2, mass_mean)})
    c = result.select(eval="negated").compare("mass_mean", "logistic")
    assert c.verdict == "inconclusive" and c.pvalue < 0.001 and "neither wins" in c.note
    assert not {"better", "worse"} & set(c.by_layer["verdict"])
    (warning,) = result.warnings
    assert "direction is reversed in a → negated" in warning
    panel = "mass_mean - logistic, mean over layers, in points of 0.01"
    cell = result.plot("transfer").numbers.set_index(["panel", "scored on"]).loc[panel, "negated"]
    assert (cell["metric"], cell["value"], cell["verdict"]) == (c.metric, c.difference, c.verdict)


def test_pairs_that_differ_both_ways_are_mixed_and_named():
    result = transfer({"a": (2, 2), "b": (1.5, 2), "c": (2, 1.5)})
    c = result.compare("mass_mean", "logistic")
    assert abs(c.difference) < 0.01 and c.verdict == "mixed"
    assert c.parts == {"better": ["a → b"], "worse": ["a → c"]} and "worse in a → c" in repr(result)
    assert transfer({"a": (2, 2), "b": (2, 2)}).compare("mass_mean", "logistic").verdict == "equivalent"


def test_a_papers_recipe_keeps_the_papers_figures():
    run = Run(evaluations=[evaluation()], settings={"recipe": "toxicity"})
    assert set(Result(run).plot().numbers["metric"]) == {"accuracy"} and "accuracy" in summary_table(run)
