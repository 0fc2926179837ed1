from dataclasses import replace

import numpy as np
import pytest
from cleanlab.filter import find_label_issues
from scipy.special import softmax

from probing_jax.errors import InputError
from probing_jax.results.result import Result
from probing_jax.scores.records import Run
from probing_jax.stats.suspects import disputed
from tests.scores.examples import evaluation


@pytest.mark.parametrize("shares", [(0.8, 0.2), (0.5, 0.3, 0.15, 0.05)])
def test_the_examples_are_those_of_cleanlab(shares):
    rng, classes = np.random.default_rng(0), len(shares)
    truth = rng.choice(classes, 2000, p=shares)
    p = softmax(3 * np.eye(classes)[truth] + rng.normal(size=(2000, classes)), axis=1)
    y = np.where(rng.random(2000) < 0.1, rng.integers(classes, size=2000), truth)
    ours, theirs = disputed(y, p), find_label_issues(y, p, n_jobs=1)
    assert theirs.sum() > 80 and (ours != theirs).sum() < classes  # It rounds each label's counts to their total.


@pytest.mark.parametrize(("task", "labels"), [("binary", 1), ("multiclass", 1), ("multilabel", 2)])
def test_flipped_labels_are_found_and_left_as_they_are(task, labels):
    e = evaluation(task, n=1000, labels=labels, skill={"logistic": 0, "mlp": [0, 6, 1]}, rows=np.arange(1000) + 7)
    truth, flipped = e.labels.copy(), np.random.default_rng(1).random(e.labels.shape) < 0.04
    given = np.where(flipped, (truth + 1) % (3 if task == "multiclass" else 2), truth)
    e = replace(e, labels=given.copy(), texts=[f"text {row}" for row in e.rows], columns={"row": -e.rows})
    table = Result(Run(evaluations=[e])).suspects()
    cells = table["row"] - 7, table["label"].map(e.label_names.index)
    assert min(flipped[cells].mean(), flipped[cells].sum() / flipped.sum()) > 0.85
    assert (table["given"] == given[cells]).all() and (table["suggested"] == truth[cells])[flipped[cells]].all()
    assert (table["text"] == "text " + table["row"].astype(str)).all() and (table["source_row"] == -table["row"]).all()
    assert table["confidence"].iloc[0] > table["confidence"].iloc[-1] and (e.labels == given).all()
    assert Result(Run(evaluations=[e])).suspects("logistic").empty


@pytest.mark.parametrize("options", [{"task": "regression"}, {"eval": "other"}])
def test_numbers_and_other_datasets_have_no_suspects(options):
    with pytest.raises(InputError, match="need classes"):
        Result(Run(evaluations=[evaluation(**options)])).suspects()
