from dataclasses import replace

import numpy as np
import pytest

from probing_jax.controls.control_task import selectivity
from probing_jax.controls.untrained import against_untrained
from probing_jax.results.result import Result
from probing_jax.scores.records import Run
from tests.scores.examples import evaluation, with_scores


@pytest.mark.parametrize(("linear", "mlp", "seen"), [(0, 2, True), (0, 0, False), (-1, 0, False)])
def test_no_gain_is_inconclusive_where_the_planted_curve_was_missed(linear, mlp, seen):
    e = evaluation(n=2000, layers=2)
    curved = evaluation(layers=[1], control="planted_curved", skill={"logistic": 0, "mlp": mlp})
    curved = with_scores(curved, "logistic", logits=curved.probes["logistic"].logits + linear * curved.labels)
    result = Result(Run(evaluations=[e, evaluation(layers=[1], control="planted_linear"), curved]))
    assert f"probe {'saw' if seen else 'missed'} a curved concept planted in layer 1" in repr(result)
    assert "found a planted linear one" in repr(result)
    c = result.compare("mlp", "logistic")
    verdicts = {c.verdict, *c.by_layer["verdict"], *result.comparisons["verdict"].dropna()}
    assert verdicts == {"equivalent" if seen else "inconclusive"}
    assert c.blind == ("could not have seen non-linearity" in c.note) != seen


def test_selectivity_is_taken_at_the_layer_of_the_real_task():
    e = evaluation(skill={"p": [0, 3, 1]})
    result = Result(Run(evaluations=[e, evaluation(control="control_task", seed=1, skill={"p": [3, 1, 0]})]))
    c, by_layer = selectivity(result._run, e, "p"), result.controls.groupby("layer")["selectivity"].mean()
    assert c.difference == pytest.approx(by_layer[1]) and c.interval[0] > 0


def test_the_untrained_model_gets_its_own_best_layer():
    e = evaluation(skill={"p": [0, 3, 1]})
    run = Run(evaluations=[e, evaluation(control="untrained", skill={"p": [3, 0, 0]})])
    c = against_untrained(run, e, "p")
    assert c.verdict != "better" and abs(c.difference) < 0.02


def test_features_are_listed_by_agreement():
    e = evaluation(layers=[4], skill={"sparse": 2, "logistic": 2})
    support = np.zeros((1, 1, 16), int)
    support[0, 0, [2, 9]] = 1, 3
    e = with_scores(e, "sparse", support=support)
    table = Result(Run(evaluations=[e, replace(e, control="shuffled")])).features
    assert table[["probe", "layer", "feature", "folds"]].to_numpy().tolist() == [
        ["sparse", 4, 9, 3],
        ["sparse", 4, 2, 1],
    ]
    np.testing.assert_allclose(table["weight"], e.probes["sparse"].directions[0, 0, [9, 2]])
    assert Result(Run(evaluations=[evaluation()])).features.empty
