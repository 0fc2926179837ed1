from dataclasses import replace

import numpy as np
import pytest

from benchmarks import calibration, nulls
from probing_jax.results.result import Result
from probing_jax.scores.records import Run
from probing_jax.stats.choice import choose
from probing_jax.stats.selection import best_layer
from tests.scores.examples import evaluation, with_scores


def without_inner_split(e):
    return with_scores(e, "p", inner_loss=np.array(np.nan))


@pytest.mark.parametrize("held_out", [False, True])
@pytest.mark.slow
def test_the_best_of_many_layers_of_noise_scores_chance(held_out):
    rng = np.random.default_rng(0)
    shape = {"depths": (30, 30), "examples": 600 if held_out else 200, "held_out": held_out}
    draws = [e for _ in range(20) for e in nulls.tied(rng, inner=False, signal=0, **shape)]
    assert np.mean([best_layer(e, "p").score for e in draws]) == pytest.approx(0.5, abs=0.025)


def test_no_held_out_example_has_a_say_in_its_own_layer():
    e = without_inner_split(evaluation(n=60, layers=20, folds=1, skill={"p": 0}))
    chosen = choose(e, "p").by_example[0]
    assert len(set(chosen)) > 1
    for group in range(30):
        own = e.groups == group
        flipped = replace(e, labels=np.where(own[:, None], 1 - e.labels, e.labels))
        np.testing.assert_array_equal(choose(flipped, "p").by_example[0, own], chosen[own])


@pytest.mark.parametrize("group_size", [1, 60])
def test_a_clearly_best_layer_keeps_its_score_even_where_a_fold_is_one_group(group_size):
    skill = 1.5 * (np.arange(30) == 7)
    e = without_inner_split(evaluation(layers=30, folds=5, group_size=group_size, skill={"p": skill}))
    result = Result(Run(evaluations=[e]))
    best = result.best_layer()
    assert (best.layer, best.by_fold, best.chosen_on) == (7, (7,) * 5, "other held-out rows")
    assert best.score == pytest.approx(result.table.query("layer == 7")["auroc"].mean())


def test_a_transfer_takes_the_layer_that_is_best_on_the_training_dataset():
    skills = {"a": [1, 3, 0], "b": [0, -3, 3]}
    views = [without_inner_split(evaluation(folds=1, train="a", eval=x, skill={"p": skills[x]})) for x in skills]
    best = Result(Run(evaluations=views)).select(eval="b").best_layer()
    assert (best.layer, best.chosen_on) == (1, "training dataset") and best.score < 0.1


@pytest.mark.slow
def test_equal_models_whose_layers_are_close_are_seldom_told_apart():
    def scenario(rng):
        return nulls.tied(rng, depths=(4, 4), inner=False, fall=0.4)

    assert calibration.rates(calibration.compared(scenario, by="model"), trials=200)["Overall"] <= 0.07


def test_only_layers_that_could_have_been_chosen_widen_the_interval():
    def widening(skill):
        e = evaluation(n=900, layers=2, skill={"p": skill})
        e.probes["p"].logits[:, 1, :, 0] = skill[1] * e.labels[:, 0] + np.random.default_rng(1).normal(size=900)
        e = with_scores(e, "p", inner_loss=np.arange(2.0)[:, None, None])
        alone = with_scores(e, "p", logits=e.probes["p"].logits[:, [0, 0]])
        return np.ptp(best_layer(e, "p").interval) / np.ptp(best_layer(alone, "p").interval)

    assert widening([2, 0]) == pytest.approx(1) and widening([2, 2]) > 1.2
